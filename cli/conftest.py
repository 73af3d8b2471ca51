"""Runs the command as a subprocess. ATTNCHECK is its path in a build directory."""

import json
import os
import subprocess
from pathlib import Path

import pytest


class Command:
    def __init__(self):
        self.path = Path(os.environ["ATTNCHECK"]).resolve()
        self.backends = self.path.parents[1] / "lib/attncheck/backends"
        self.odd = self.path.parents[1] / "impl/test_kernels/odd.so"
        self.misbehaving = self.path.parents[1] / "impl/test_kernels/misbehaving.so"

    def __call__(self, *arguments, status=None):
        arguments = [self.path, *map(str, arguments)]
        process = subprocess.run(arguments, capture_output=True, encoding="utf-8", timeout=100)
        assert status in (None, process.returncode), process.stdout + process.stderr
        return process

    def run_check(self, backend, *arguments, status=None):
        """Returns the backend's part of the JSON report, with the printed report as `text`."""
        jobs = [] if "--jobs" in arguments else ["--jobs", 1]
        process = self("check", backend, *arguments, *jobs, "--json", "report.json", status=status)
        return json.loads(Path("report.json").read_text())["backends"][0] | {"text": process.stdout}

    def expect_usage_error(self, *arguments):
        """Asserts exit status 2 and exactly one line on stderr, and returns that line."""
        lines = self(*arguments, status=2).stderr.splitlines()
        assert len(lines) == 1 and lines[0].startswith("attncheck: "), lines
        return lines[0]


@pytest.fixture
def attncheck(tmp_path, monkeypatch):
    command = Command()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    return command
