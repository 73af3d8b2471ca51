"""Runs clang-tidy once on each of the project's files in a build directory: ci/tidy.py BUILD."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def main(build: Path) -> int:
    # Deduplicate by file, and skip nvcc commands, which clang-tidy cannot parse.
    entries = {
        entry["file"]: entry
        for entry in reversed(json.loads((build / "compile_commands.json").read_text()))
        if "nvcc" not in entry["command"].split()[0] and build not in Path(entry["file"]).parents
    }
    # clang-tidy is one release older than the compiler, so it cannot read precompiled headers.
    for entry in entries.values():
        entry["command"] = re.sub(r"-Xclang -include(-pch)? -Xclang \S+", "", entry["command"])
    # The clang-tidy package has no built-in headers, so use the compiler's.
    headers = subprocess.check_output(["clang++", "-print-resource-dir"], text=True).strip()
    # Two of those headers use builtins unknown to clang-tidy; defining their guards skips them.
    flags = [f"-resource-dir={headers}", "-D_AVX512BMMINTRIN_H", "-D__BMMVLINTRIN_H"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "compile_commands.json").write_text(json.dumps(list(entries.values())))
        options = ["-quiet", "-hide-progress", *(f"-extra-arg={flag}" for flag in flags)]
        return subprocess.call(["run-clang-tidy", "-p", directory, *options, *sys.argv[2:]])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
