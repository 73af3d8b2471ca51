"""Every counted call of a function under torch.compile runs compiled code."""

import ctypes

import torch

from attncheck import abi, compilation, worker

OPTIONS = ("--property", "matches-oracle", "--fail-fast")


def test_compiled_code_runs_past_the_recompile_limit(check):
    run = check(
        "sdpa:compiled_kernels.py:miscompiles_after_recompile_limit",
        *OPTIONS,
        "--cases",
        "3",
        "--where",
        "batch=1 heads=1 head_dim=1 v_dim=1 q_len=1 kv_len=1",
    )
    assert run.status == 1


def test_suppressed_compiler_error_is_not_a_pass(check, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_SUPPRESS_ERRORS", "1")
    run = check("sdpa:compiled_kernels.py:suppresses_errors", *OPTIONS, "--cases", "4")
    assert run.status == 2 and run.count_cases("passed") == 0 and "uncompiled" in run.text


def test_plain_kernel_does_not_import_dynamo(check):
    run = check("sdpa:compiled_kernels.py:never_imports_dynamo", *OPTIONS, "--cases", "20")
    assert run.status == 0 and run.count_cases("passed") > 10


def test_compile_time_is_reported_and_caches_are_reset(monkeypatch):
    monkeypatch.setattr(compilation, "COMPILATIONS_BEFORE_RESET", 3)
    compilation.monitor.install_hooks()
    double = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)

    def measure_compile_seconds(size):
        call, reply = abi.Call(), abi.Reply(size=ctypes.sizeof(abi.Reply))
        run = worker.make_run_callback(
            worker.Adapter(lambda _: str(double(torch.ones(size))), ""), None
        )
        assert run(0, ctypes.addressof(call), ctypes.addressof(reply)) == abi.OK
        return reply.compile_seconds

    compiles = [measure_compile_seconds(size) > 0 for size in (2, 2, 3, 2, 4, 2, 2)]
    assert compiles == [True, False, True, False, True, True, False]
