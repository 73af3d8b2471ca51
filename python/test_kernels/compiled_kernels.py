"""sdpa: backends that call torch.compile. None imports dynamo before its first call."""

import functools
import sys

import torch

MISCOMPILED_AFTER = 10  # graph count; exceeds the default recompile limit of 8
compiled_graphs = []


def run_attention(query, key, value):
    scores = query.double() @ key.double().mT * query.shape[3] ** -0.5
    return (scores.softmax(-1) @ value.double()).to(query.dtype)


def miscompile_late_graphs(graph, example_inputs):
    compiled_graphs.append(graph)
    factor = 1 if len(compiled_graphs) <= MISCOMPILED_AFTER else 2
    return lambda *inputs: [factor * output for output in graph(*inputs)]


def fail_to_compile(graph, example_inputs):
    raise RuntimeError("no compiler")


@functools.cache
def compile_attention(backend):
    return torch.compile(run_attention, backend=backend, dynamic=False)


def miscompiles_after_recompile_limit(query, key, value, **kwargs):
    """Takes **kwargs to trigger probing, after which compilation must be re-enabled."""
    compiled = compile_attention(miscompile_late_graphs)
    with torch._dynamo.config.patch(cache_size_limit=4):
        for length in range(len(compiled_graphs), MISCOMPILED_AFTER):
            compiled(*[torch.ones(1, 1, 100 + length, 1)] * 3)
        return compiled(query, key, value)


def suppresses_errors(query, key, value):
    return compile_attention(fail_to_compile)(query, key, value)


def never_imports_dynamo(query, key, value):
    assert "torch._dynamo" not in sys.modules
    return run_attention(query, key, value)
