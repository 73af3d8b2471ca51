"""Shared benchmark helpers: timed subprocesses, kernel catalogs and Markdown output."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

BUILD = Path(__file__).resolve().parents[2] / "build"
ATTNCHECK = BUILD / "bin/attncheck"
PROGRAMS = BUILD / "ci/bench"
CORES = sorted(os.sched_getaffinity(0))

Task = TypeVar("Task")
Result = TypeVar("Result")


class BenchmarkError(Exception):
    """A benchmark failed to produce a measurement."""


@dataclass(frozen=True)
class ProcessResult:
    status: int  # The exit status, or the negated signal number.
    output: str
    seconds: float
    cpu_seconds: float  # Includes worker processes.
    peak_bytes: int  # The maximum resident set size of any one process.


def run_timed(
    *arguments: object, is_status_allowed: Callable[[int], bool] = lambda status: status == 0
) -> ProcessResult:
    command = [str(word) for word in arguments]
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            assert process.stdout
            output = process.stdout.read()
            _, wait_status, usage = os.wait4(process.pid, 0)
            status = process.returncode = os.waitstatus_to_exitcode(wait_status)
        seconds = time.perf_counter() - start
        if not is_status_allowed(status):
            errors.seek(0)
            combined_output = output + errors.read()
            raise BenchmarkError(
                f"{' '.join(command)} exited with status {status}:\n{combined_output}"
            )
    return ProcessResult(
        status, output, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10
    )


def run_with_report(*arguments: object, max_status: int = 1) -> tuple[ProcessResult, Any]:
    """Runs attncheck and parses its JSON report. An exit status up to `max_status` is valid."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory) / "report.json"
        process_result = run_timed(
            ATTNCHECK,
            *arguments,
            "--json",
            report,
            is_status_allowed=lambda s: 0 <= s <= max_status,
        )
        return process_result, json.loads(report.read_text())


@dataclass(frozen=True)
class CheckResult:
    """One run of `attncheck check` on one backend."""

    backend: str
    seed: int
    process: ProcessResult
    report: Any

    @property
    def failures(self) -> Any:
        return self.report["failures"]

    def count_cases(self, status: str) -> int:
        return sum(counts[status] for counts in self.report["properties"])

    @property
    def cases(self) -> int:
        """The number of completed cases, excluding skipped and unsupported ones."""
        return self.count_cases("passed") + self.count_cases("failed") + self.count_cases("vacuous")


def run_check(
    backend: str, *options: object, seed: int = 1, jobs: int = 1, max_status: int = 1
) -> CheckResult:
    process_result, report = run_with_report(
        "check", backend, "--seed", seed, "--jobs", jobs, *options, max_status=max_status
    )
    return CheckResult(backend, seed, process_result, report["backends"][0])


def get_plugin_path(name: str) -> Path:
    return BUILD / f"lib/attncheck/backends/{name}.so"


def list_kernels(only: re.Pattern[str], *, faulty: bool, correct: bool) -> dict[str, str]:
    """Maps the name of each backend that matches `only` to its catalog note."""
    listing = run_with_report("list")[1]
    notes = {"naive": "", "tiled": ""} if correct else {}
    for catalog in ["variant"] * correct + ["faulty"] * faulty:
        notes |= {f"{catalog}:{entry['name']}": entry["note"] for entry in listing[catalog]}
    selected = {name: note for name, note in notes.items() if only.search(name)}
    if not selected:
        raise BenchmarkError(f"no kernel's name matches '{only.pattern}'")
    return selected


def map_across_cores(
    function: Callable[[Task], Result], tasks: Iterable[Task], cores: int
) -> list[Result]:
    """Maps `function` over `tasks` lazily, with each thread and its children pinned to a core."""
    pending_tasks: Iterator[tuple[int, Task]] = enumerate(tasks)
    results: dict[int, Result] = {}
    lock = threading.Lock()
    stopped = threading.Event()

    def run_tasks(core: int) -> None:
        os.sched_setaffinity(0, {core})
        try:
            while not stopped.is_set():
                with lock:
                    indexed_task = next(pending_tasks, None)
                if indexed_task is None:
                    return
                results[indexed_task[0]] = function(indexed_task[1])
                if sys.stderr.isatty():
                    print(f"{len(results)} runs", end="\r", file=sys.stderr)
        finally:
            stopped.set()

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(run_tasks, CORES[:cores]))
    return [results[index] for index in sorted(results)]


def describe_hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = model[1] if model else platform.machine()
    return f"{len(CORES)} cores of {name}, at a load average of {os.getloadavg()[0]:.1f} beforehand"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [headings, ["---"] * len(headings), *rows]:
        print("| " + " | ".join(str(cell) for cell in row) + " |")
    print()


def print_list(heading: str, items: Sequence[str]) -> None:
    if items:
        print(f"{heading}:\n\n" + "".join(f"- {item}\n" for item in items))
