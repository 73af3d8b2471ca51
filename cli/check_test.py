"""Failure detection, shrinking and replay, and termination of a run."""

import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest


def assert_minimized_and_reproducible(attncheck, failure):
    assert failure["case"]["q_len"] <= 4 and failure["case"]["kv_len"] <= 4
    attncheck(*shlex.split(failure["replay"])[1:], "--json", "again.json", status=1)
    (replayed_failure,) = json.loads(Path("again.json").read_text())["backends"][0]["failures"]
    assert (replayed_failure["token"], replayed_failure["message"]) == (
        failure["token"],
        failure["message"],
    )
    attncheck("replay", "naive", failure["token"], status=0)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("matches-oracle", "scale-missing"),
        ("no-pad", "first-pad-visible"),
        ("no-future", "next-key-visible"),
        ("rows-normalized", "phantom-key"),
        ("cache-equals-full", "top-left"),
    ],
)
def test_each_core_property_detects_and_shrinks_a_fault(attncheck, name, kernel):
    result = attncheck.run_check(f"faulty:{kernel}", "--property", name, "--fail-fast", status=1)
    (failure,) = result["failures"]
    assert failure["property"] == name
    assert failure["replay"] in result["text"]
    assert_minimized_and_reproducible(attncheck, failure)


@pytest.mark.parametrize("kind", ["crash", "hang"])
def test_crash_or_hang_is_shrunk_and_the_run_completes(attncheck, kind):
    options = ["--property=matches-oracle", "--cases=60", "--timeout=0.1"]
    small = "--where=q_len<=12 kv_len<=12 head_dim<=8 v_dim<=8 batch<=2 heads<=2"
    result = attncheck.run_check(f"faulty:{kind}", *options, small, status=1)
    (counts,) = result["properties"]
    assert counts["passed"] > 0
    assert counts["passed"] + counts["failed"] + counts["vacuous"] + counts["skipped"] == 60
    assert result["failures"][0]["kind"] == kind
    assert_minimized_and_reproducible(attncheck, result["failures"][0])


@pytest.mark.parametrize("backend", ["naive", "faulty:window-too-wide", "faulty:crash"])
def test_results_are_independent_of_job_count(attncheck, backend):
    def run_with_jobs(jobs, seed):
        properties = "--property=matches-oracle,no-leak"
        result = attncheck.run_check(
            backend, properties, "--cases=70", "--seed", seed, "--jobs", jobs
        )
        return result | {"seconds": 0, "text": ""}

    assert run_with_jobs(1, seed=5) == run_with_jobs(2, seed=5) != run_with_jobs(2, seed=6)


def test_stateful_failure_token_includes_the_preceding_call(attncheck):
    backend = "faulty:scale-cached"
    one_shape = "--where=batch=1 heads=1 q_len=2 kv_len=2 head_dim=2 v_dim=2 dtype=f32"
    options = ["--property=matches-oracle", one_shape, "--fail-fast"]
    (failure,) = attncheck.run_check(backend, *options, status=1)["failures"]
    _, last = failure["token"].split("/")
    assert_minimized_and_reproducible(attncheck, failure)
    attncheck("replay", backend, "ac1:" + last, status=0)


def test_backend_that_supports_no_case_does_not_pass(attncheck):
    message = attncheck.expect_usage_error("check", f"{attncheck.odd}:declines", "--cases=2")
    assert "no case was judged" in message


def test_load_error_does_not_stop_other_backends(attncheck):
    assert "PASS naive" in attncheck("check", "./absent.so", "naive", "--cases=4", status=2).stdout


def list_child_pids(pid):
    """Scans /proc/*/stat for processes whose parent is `pid`."""
    child_pids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(path.read_text().rpartition(")")[2].split()[1]) == pid:
                child_pids.append(int(path.parent.name))
        except OSError:
            continue
    return child_pids


def is_process_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_workers_generate_the_same_cases_as_the_supervisor(attncheck):
    def run_with_jobs(job_count):
        arguments = ["--seed=1", "--cases=1200", "--property=matches-oracle,no-future"]
        where = "--where=kv_len<=40 q_len<=40"
        backend = attncheck.run_check("tiled", *arguments, where, "--jobs", job_count, status=0)
        return backend["properties"], backend["coverage"]

    assert run_with_jobs(1) == run_with_jobs(3)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_terminates_workers_and_writes_reports(attncheck, number):
    arguments = [
        "check",
        "faulty:hang",
        "--timeout=600",
        "--jobs=2",
        "--json=r.json",
        "--junit=r.xml",
    ]
    with subprocess.Popen([attncheck.path, *arguments], stdout=subprocess.PIPE, text=True) as run:
        try:
            wait_until(lambda: len(list_child_pids(run.pid)) == 2)
            workers = list_child_pids(run.pid)
            os.kill(run.pid, number)
            printed = run.communicate(timeout=60)[0]
        finally:
            run.kill()
    wait_until(lambda: not any(map(is_process_running, workers)))
    if number != signal.SIGKILL:
        assert run.returncode == 128 + number
        assert "INTERRUPTED" in printed and "PASS" not in printed
        assert json.loads(Path("r.json").read_text())["interrupted"]
        assert '<error message="interrupted"' in Path("r.xml").read_text()
