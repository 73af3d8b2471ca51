"""Tests of the worker's side of contracts."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import attncheck
from attncheck import oracle, worker
from attncheck.adapter import LoadError
from attncheck.binding.settings import VALUE_PATTERNS
from attncheck.contract import Contract, parse_contract
from conftest import COMMAND

CANDIDATES = textwrap.dedent(
    """
    import attncheck
    import numpy as np

    calls = []

    def baseline(q, k, v, causal=False):
        calls.append(q.shape)
        scores = np.einsum("bqhd,bkhd->bhqk", q, k, dtype="f8") / np.sqrt(q.shape[3])
        if causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(3, keepdims=True))
        weights /= weights.sum(3, keepdims=True)
        return np.einsum("bhqk,bkhd->bqhd", weights, v).astype(q.dtype)

    def renamed(query, key, value, *, IS_CAUSAL):
        return baseline(query, key, value, IS_CAUSAL)

    def lacks_flag(q, k, v):
        return baseline(q, k, v)

    @attncheck.backend(supports="causal=0", declares="empty_rows=any")
    def narrows(q, k, v, causal=False):
        return baseline(q, k, v)

    def refuses(q, k, v, causal=False):
        assert not causal
        return baseline(q, k, v)

    def calls_reference(q, k, v, causal=False):
        inputs = (x.swapaxes(1, 2) for x in (q, k, v))
        return attncheck.reference(*inputs, causal=causal).out.swapaxes(1, 2).astype(q.dtype)

    def unknown_name(q, k, v, flag):
        return baseline(q, k, v, flag)
    """
)


@pytest.fixture
def candidates(tmp_path, monkeypatch):
    monkeypatch.setattr(oracle, "is_disabled", False)  # restored after load_backend() sets it
    monkeypatch.setattr(worker.monitor, "install_hooks", lambda: None)
    monkeypatch.delitem(sys.modules, "candidates", raising=False)
    path = tmp_path / "candidates.py"
    path.write_text(CANDIDATES)
    return path


def load_backend(path, name, contract, kind="auto"):
    return worker.load_backend(kind, f"{path}:{name}", "cpu", False, contract)


def test_one_contract_judges_many_candidates(candidates, check):
    contract = candidates.with_name("attncheck.toml")
    options = ("--python", sys.executable, "--jobs", "1", "--cases", "12", "-o", contract)
    subprocess.run([COMMAND, "init", f"{candidates}:baseline", *options], check=True)
    verdicts = dict.fromkeys(("baseline", "renamed"), "PASS")
    verdicts |= dict.fromkeys(("lacks_flag", "narrows", "refuses", "calls_reference"), "FAIL")
    targets = [f"{candidates}:{name}" for name in verdicts]
    run = check(*targets, "--contract", contract, "--cases", "12", "--no-shrink")
    for name, verdict in verdicts.items():
        assert f"{verdict} {candidates}:{name}:" in run.text


@pytest.mark.parametrize("kind", ["auto", "py"])
def test_contract_replaces_the_decorator_and_the_probes(candidates, kind):
    backend = load_backend(candidates, "narrows", Contract("causal top_left", "dtype=f32"), kind)
    assert (backend.takes, backend.supports) == (b"causal top_left", b"dtype=f32")
    assert not backend.declares and not sys.modules["candidates"].calls
    with pytest.raises(RuntimeError, match="under a contract"):
        attncheck.reference(*np.ones((3, 2, 2)))


def test_contract_assigns_a_role_to_an_unknown_name(candidates):
    contract = Contract("causal top_left", interface={"causal_parameter": "flag"})
    assert not load_backend(candidates, "unknown_name", contract).unpassed_parameters


@pytest.mark.parametrize(
    ("interface", "message"),
    [
        ({"layuot": "blhd"}, "unknown key 'layuot'"),
        ({"layout": "bshd"}, "layout is 'bshd'"),
        ({"layout": "bl3hd"}, "does not fit the inputs"),
        ({"mask_polarity": "true"}, "expected one of true_visible"),
        ({"align": "bottom_right"}, "takes has top_left"),
    ],
)
def test_invalid_interface_is_rejected_by_name(candidates, interface, message):
    with pytest.raises(LoadError, match=message):
        load_backend(candidates, "baseline", Contract("causal top_left", interface=interface))


def test_unknown_contract_member_is_rejected():
    with pytest.raises(LoadError, match="limits"):
        parse_contract('{"limits": ""}')


def test_manual_lists_every_interface_key(request):
    manual = (request.path.parents[1] / "docs/python.md").read_text()
    patterned = ("_parameter", "key_padding_mask_", "bias_")
    keys = [key for key in VALUE_PATTERNS if not any(text in key for text in patterned)]
    assert [key for key in keys if f"`{key}`" not in manual] == []
