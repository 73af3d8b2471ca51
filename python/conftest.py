"""The tests run the built command, named by ATTNCHECK, and import the built package."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

COMMAND = Path(os.environ["ATTNCHECK"])
TEST_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(COMMAND.parents[1] / "lib/attncheck/python"))

import attncheck  # noqa: E402, F401  (before pytest prepends the source directory to sys.path)


@dataclass
class CheckResult:
    status: int
    text: str
    report: dict
    reports: dict  # of every target, by name

    def count_cases(self, status):
        return sum(p[status] for p in self.report["properties"])


@pytest.fixture
def check(tmp_path):
    def run_check(backend, *options):
        report = tmp_path / "report.json"
        process = subprocess.run(
            [
                COMMAND,
                "check",
                backend,
                "--python",
                sys.executable,
                "--jobs",
                "1",
                "--json",
                report,
                *options,
            ],
            cwd=TEST_DIRECTORY / "test_kernels",
            env={**os.environ, "PYTHONPATH": str(TEST_DIRECTORY.parent / "examples/python")},
            capture_output=True,
            text=True,
        )
        backends = json.loads(report.read_text())["backends"] if report.exists() else [{}]
        return CheckResult(
            process.returncode,
            " ".join((process.stdout + process.stderr).split()),
            backends[0],
            {entry.get("name"): entry for entry in backends},
        )

    return run_check
