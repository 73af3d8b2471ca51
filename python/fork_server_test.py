import os
import subprocess
import sys

import pytest

from attncheck import fork_server, preloading

KERNEL = """
{header}
import os, sys, threading, time

with open("loads.txt", "a") as log:
    print("load", file=log)
{footer}

def attend(q, k, v):
    if k.shape[2] == 5:
        print("five keys", flush=True)
        os.abort()
    return __import__('attncheck').reference(q, k, v).out.astype(q.dtype)
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('"""Doc."""\nimport math\nfrom torch import nn', True),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch", False),
        ("import my_settings\nimport torch", False),
        ("import numpy", False),
        ("import torch(", False),
    ],
)
def test_torch_is_preloaded_only_if_no_code_could_configure_it(tmp_path, source, expected):
    (tmp_path / "kernel.py").write_text(source)
    assert preloading.imports_torch_first(f"{tmp_path}/kernel.py:attend") == expected


def count_imports(directory, header="", footer=""):
    """Runs several workers, and returns how often the kernel's file was imported."""
    (directory / "kernel.py").write_text(KERNEL.format(header=header, footer=footer))
    command = [os.environ["ATTNCHECK"], "check", "py:kernel.py:attend", "--fail-fast", "--jobs=1"]
    command += ["--where=kv_len=5", "--property=matches-oracle", "--python", sys.executable]
    run = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert run.returncode == 1
    assert "signal 6" in run.stdout and "five keys" in run.stdout
    return (directory / "loads.txt").read_text().count("load")


@pytest.mark.parametrize("header", ["SETTING = 1", "import torch"])
def test_workers_share_one_import_and_their_crashes_are_reported(tmp_path, header):
    assert count_imports(tmp_path, header) == 1


@pytest.mark.parametrize(
    "footer",
    [
        "threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
        "source = open(__file__)",
    ],
)
def test_each_worker_repeats_an_import_whose_resources_a_fork_would_break(tmp_path, footer):
    assert count_imports(tmp_path, footer=footer) > 2


def test_forking_leaves_no_openmp_file():
    script = """
import os, pathlib, torch
from attncheck import fork_server

forked, real_fork = [], os.fork
os.fork = lambda: forked.append(real_fork()) or forked[-1]
supervisor = os.getpid()
fork_server.set_process_option(fork_server.PR_SET_CHILD_SUBREAPER, 1)
pid = fork_server.fork_orphan(supervisor)
if pid == 0:
    os._exit(0)
os.waitpid(pid, 0)
fork_server.remove_openmp_registration(pid)
assert not list(pathlib.Path("/dev/shm").glob(f"__KMP_*_{forked[0]}_*"))
"""
    package_directory = os.path.dirname(os.path.dirname(fork_server.__file__))
    subprocess.run([sys.executable, "-c", script], cwd=package_directory, check=True)
