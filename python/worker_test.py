import shlex
import subprocess
from pathlib import Path

import pytest

SHORT_RUN = ("--property", "matches-oracle", "--cases", "20")


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("py:missing.py:f", "file not found: missing.py"),
        ("py:missing:f", "No module named 'missing'"),
        ("py:numpy_kernels.py:missing", "numpy_kernels.py has no attribute 'missing'"),
        ("py:numpy_kernels.py", "add :NAME"),
        ("py:", "expected KIND:FILE.py:NAME"),
        ("numpy_kernels.py", "add :NAME"),
        ("py:numpy_kernels.py:accepts_two_arguments", "the target's signature is (q, k)"),
        (
            "sdpa:numpy_kernels.py:requires_unknown_argument",
            "unrecognized required parameter 'temperature'",
        ),
        ("py:numpy_kernels.py:omits_kv_document", "kv_document"),
        ("py:numpy_kernels.py:np.pi", "the target is a float"),
        ("flash:numpy_kernels.py", "none of flash_attn_func"),
    ],
)
def test_load_error_reports_its_cause(check, backend, cause):
    run = check(backend)
    assert run.status == 2 and cause in run.text


def test_import_error_reports_its_line_number(check, tmp_path):
    (tmp_path / "my kernel.py").write_bytes(b"\xef\xbb\xbfx = 1\r\nx / 0\r\n")
    run = check(f"py:{tmp_path}/my kernel.py:f")
    assert run.status == 2 and "ZeroDivisionError" in run.text and "line 2" in run.text


def test_invalid_device_is_rejected(check):
    run = check("py:numpy_kernels.py:floods_output", "--device", "tpu")
    assert run.status == 2 and "expected cpu, cuda" in run.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("returns_wrong_shape", "the output has the wrong shape"),
        ("returns_wrong_dtype", "the output has the wrong dtype"),
        ("returns_none", "the output is a NoneType"),
        ("calls_sys_exit", "SystemExit: gave up"),
        ("modifies_q", "the backend wrote to q"),
        ("writes_past_out", "wrote outside the elements of out"),
    ],
)
def test_invalid_output_fails_with_a_specific_message(check, name, message):
    run = check(f"py:numpy_kernels.py:{name}", *SHORT_RUN, "--fail-fast")
    assert run.status == 1 and message in run.text


def test_kernel_output_does_not_affect_the_report(check):
    run = check("py:numpy_kernels.py:floods_output", *SHORT_RUN)
    assert run.status == 0 and "xxx" not in run.text


def test_not_implemented_error_counts_as_unsupported(check):
    run = check("py:numpy_kernels.py:supports_only_float32", *SHORT_RUN)
    assert run.status == 0 and run.count_cases("unsupported") > 0 and "float32 only" in run.text


@pytest.mark.parametrize("name", ["raises_when_causal", "requires_contiguous_inputs"])
def test_exception_is_deduplicated_with_traceback_and_workaround(check, name):
    backend = f"py:numpy_kernels.py:{name}"
    run = check(backend, *SHORT_RUN)
    [failure] = run.report["failures"]
    assert run.count_cases("failed") > 1
    assert f"in {name}" in failure["message"] and "worker.py" not in failure["message"]
    assert check(backend, *SHORT_RUN, "--where", failure["avoid"]).status == 0


def test_crash_is_shrunk_in_few_processes_and_shows_its_cause(check, monkeypatch, tmp_path):
    monkeypatch.setenv("CALL_LOG", str(tmp_path / "log"))
    run = check("py:numpy_kernels.py:aborts_when_causal", *SHORT_RUN, "--fail-fast", "--jobs", "1")
    [failure] = run.report["failures"]
    assert failure["token"] == "ac1:matches-oracle:causal=1"
    assert "Check failed: !causal" in failure["message"]
    # One process each for detection, shrinking and confirmation.
    assert len((tmp_path / "log").read_text().split()) == 3


def test_interrupted_minimization_leaves_the_failure_unconfirmed(check, monkeypatch, tmp_path):
    monkeypatch.setenv("CALL_LOG", str(tmp_path / "log"))
    run = check("py:numpy_kernels.py:aborts_then_interrupts_parent", *SHORT_RUN)
    [failure] = run.report["failures"]
    assert run.status == 130 and failure["unfinished"] and not failure["confirmed"]
    assert "the run ended before this was shrunk" in run.text


def test_interrupted_run_reports_a_detected_hang(check, monkeypatch, tmp_path):
    monkeypatch.setenv("CALL_LOG", str(tmp_path / "log"))
    run = check("py:numpy_kernels.py:hangs_then_interrupts_parent", *SHORT_RUN, "--timeout", "0.2")
    [failure] = run.report["failures"]
    assert run.status == 130 and failure["kind"] == "hang" and failure["unfinished"]
    assert "INTERRUPTED" in run.text


def test_replay_command_reproduces_the_failure(check):
    run = check("py:numpy_kernels.py:attends_to_next_key", "--shapes", "1", "--fail-fast")
    line = shlex.split(run.report["failures"][0]["replay"])
    assert {"--python", "--shapes"} <= set(line)
    test_directory = Path(__file__).parent
    environment = {"PYTHONPATH": str(test_directory.parent / "examples/python")}
    assert (
        subprocess.run(line, cwd=test_directory / "test_kernels", env=environment).returncode == 1
    )


def collect_logged_calls(check, monkeypatch, log, *options):
    monkeypatch.setenv("CALL_LOG", str(log))
    assert check("py:numpy_kernels.py:logs_calls", *options).status == 0
    calls = [line.split("|") for line in log.read_text().splitlines()]
    return [set(column) for column in zip(*calls, strict=True)]


def test_shape_pool_limits_shapes_but_varies_values_and_masks(check, monkeypatch, tmp_path):
    options = ("--shapes", "3", "--cases", "60", "--property", "matches-oracle,no-pad")
    shapes, values, masks = collect_logged_calls(check, monkeypatch, tmp_path / "log", *options)
    assert len(shapes) == 3 and len(values) > 60 and len(masks) > 20


def test_derived_calls_add_few_shapes_to_a_pool(check, monkeypatch, tmp_path):
    options = ("--shapes", "2", "--cases", "15")
    shapes, _, _ = collect_logged_calls(check, monkeypatch, tmp_path / "log", *options)
    assert len(shapes) <= 2 + 10


def test_workaround_for_float32_arithmetic_excludes_float64(check):
    run = check("py:numpy_kernels.py:computes_in_float32", *SHORT_RUN, "--where", "dtype=f32,f64")
    assert [failure["avoid"] for failure in run.report["failures"]] == ["dtype!=f64"]


def test_failures_are_grouped_across_mask_rules(check):
    where = "dense=none holes=0 q_len=1"
    run = check(
        "py:numpy_kernels.py:requires_visible_first_tile",
        "--property",
        "matches-oracle",
        "--cases",
        "300",
        "--where",
        where,
    )
    failures = run.report["failures"]
    assert len({failure["group"] for failure in failures}) < len(failures)
