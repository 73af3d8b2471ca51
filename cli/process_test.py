"""Hung and killed workers, and cleanup of their processes and files."""

from pathlib import Path

import pytest

SHORT_RUN = ["--property=matches-oracle", "--cases=20", "--timeout=0.05"]
SMALL_CASES = "--where=q_len<=8 kv_len<=8 batch<=2 heads<=2"


@pytest.mark.parametrize(
    ("kernel", "state"), [("blocks-once", "every thread blocked"), ("spins-once", "processor time")]
)
def test_nonreproducible_hang_is_an_unconfirmed_failure(attncheck, kernel, state):
    backend = f"{attncheck.misbehaving}:{kernel}"
    (failure,) = attncheck.run_check(backend, *SHORT_RUN, SMALL_CASES, status=1)["failures"]
    assert (failure["kind"], failure["confirmed"]) == ("hang", False)
    assert state in failure["message"]


def test_compilation_time_is_not_reported_as_a_hang(attncheck):
    backend = f"{attncheck.misbehaving}:compiles-once"
    (counts,) = attncheck.run_check(backend, *SHORT_RUN, SMALL_CASES, status=0)["properties"]
    assert counts["passed"] + counts["vacuous"] == 20


def test_killed_worker_is_retried_and_not_reported_as_a_race(attncheck):
    result = attncheck.run_check(f"{attncheck.misbehaving}:killed-once", *SHORT_RUN, status=0)
    assert "out of memory" in result["text"] and "race" not in result["text"]


def test_worker_that_is_always_killed_fails_only_on_a_small_case(attncheck):
    run = [f"{attncheck.misbehaving}:killed-always", "--property=matches-oracle", "--cases=1"]
    (failure,) = attncheck.run_check(*run, SMALL_CASES, status=1)["failures"]
    assert failure["confirmed"] and "out of memory" in failure["message"]
    large_cases = "--where=q_len=4096 kv_len=4096 head_dim=1 spelling=flags"
    result = attncheck.run_check(*run, large_cases, status=2)
    assert result["verdict"] == "incomplete" and "out of memory" in result["verdict_reason"]


def test_large_deterministic_failure_is_confirmed(attncheck):
    run = [f"{attncheck.misbehaving}:fails-when-large", "--property=matches-oracle", "--cases=1"]
    result = attncheck.run_check(*run, "--where=spelling=flags", status=1)
    assert result["failures"][0]["confirmed"] and "race" not in result["text"]


def test_daemon_started_by_kernel_is_terminated(attncheck):
    attncheck.run_check(f"{attncheck.misbehaving}:starts-daemon", *SHORT_RUN, status=0)
    assert not Path("/proc", Path("daemon.pid").read_text()).exists()


def test_worker_leaves_no_openmp_file_in_shared_memory(attncheck):
    attncheck.run_check(f"{attncheck.misbehaving}:registers-openmp", *SHORT_RUN, status=0)
    assert not Path(Path("registration").read_text()).exists()


def test_kernel_output_is_truncated_and_workflow_commands_are_escaped(attncheck):
    backend = f"{attncheck.misbehaving}:floods-output"
    printed = attncheck("replay", backend, "ac1:matches-oracle", status=1).stdout
    assert printed.count("injected") == 3 and "##[" not in printed
    assert not any(line.lstrip().startswith("::") for line in printed.splitlines())
    assert len(printed) < 10000
