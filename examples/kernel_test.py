"""Builds examples/kernel as an external project against a relocated installation."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent
BUILD = Path(os.environ["ATTNCHECK"]).parent.parent


def run_command(*arguments, cwd=None, **environment):
    return subprocess.run(
        arguments,
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def run_successfully(*arguments, **options):
    process = run_command(*arguments, **options)
    assert process.returncode == 0, process.stdout
    return process.stdout


class Project:
    def __init__(self, directory):
        self.prefix = directory / "moved here"
        self.source = directory / "source"
        self.build = directory / "build"
        run_successfully("cmake", "--install", BUILD, "--prefix", directory / "installed")
        (directory / "installed").rename(self.prefix)
        shutil.copytree(SOURCE / "examples" / "kernel", self.source)
        run_successfully(
            *("cmake", "-GNinja", "-S", self.source, "-B", self.build),
            f"-DCMAKE_PREFIX_PATH={self.prefix}",
            "-DCMAKE_CXX_FLAGS=-O1 -Wall -Wextra -Werror",
            "-DCMAKE_CXX_SCAN_FOR_MODULES=OFF",
        )

    def build_kernel(self, old_text="", new_text="", faulty_file="attention.cc"):
        for name in ["attention.cc", "training/backward.cc"]:
            kernel = (SOURCE / "examples" / "kernel" / name).read_text()
            if name == faulty_file:
                assert old_text in kernel
                kernel = kernel.replace(old_text, new_text)
            if (self.source / name).read_text() != kernel:
                (self.source / name).write_text(kernel)
        run_successfully("cmake", "--build", self.build, "-j1")

    def run_gtest(self, pattern, parameters, program="attention_test"):
        return run_command(self.build / program, f"--gtest_filter={pattern}", RC_PARAMS=parameters)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("kernel"))


def test_adapter_has_at_most_20_lines():
    assert len((SOURCE / "examples/kernel/adapter.cc").read_text().splitlines()) <= 20


def test_example_kernel_passes_ctest(project):
    project.build_kernel()
    ctest = ("ctest", "-V", "-E", "attncheck.my_training")  # training_test is its quicker form.
    output = run_successfully(*ctest, cwd=project.build, RC_PARAMS="seed=1 max_success=30")
    assert "100% tests passed" in output
    assert "[       OK ] MyAttention.no_future" in output
    # The kernel does not support padding, so no_pad must be skipped rather than passed.
    assert "[  SKIPPED ] MyAttention.no_pad" in output
    # Only training_test has a backward pass.
    assert "[  SKIPPED ] MyAttention.gradients_match" in output
    assert "[       OK ] MyAttention.gradients_match" in output


@pytest.mark.skipif("clang" not in os.environ["CXX"], reason="libFuzzer needs Clang")
def test_example_is_fuzzed_with_coverage(project):
    project.build_kernel()
    fuzz = (project.prefix / "bin/attncheck", "fuzz", "my_attention.so", "--cases", "100")
    assert "under ASan and UBSan" in run_successfully(*fuzz, "--jobs", "1", cwd=project.build)


def test_fault_fails_ctest_with_a_reproducing_replay_command(project):
    project.build_kernel("i + 1", "i + 2")
    ctest = ("ctest", "--output-on-failure", "-R", "attncheck.my_attention")
    process = run_command(*ctest, cwd=project.build)
    assert process.returncode != 0
    line = re.search(r"^  replay +(.*)$", process.stdout, re.MULTILINE)[1]
    replay_process = run_command("sh", "-c", line)
    assert replay_process.returncode == 1
    assert "1 query x 2 keys" in replay_process.stdout


def test_fault_fails_googletest_with_rapidcheck_reproduction_parameters(project):
    project.build_kernel("i + 1", "i + 2")
    process = project.run_gtest("*.matches_oracle", "seed=7")
    assert process.returncode == 1
    assert "seed=7" in process.stdout
    assert "Running 1 test" in process.stdout
    token = re.search(r"token: (\S+)", process.stdout)[1]
    assert token.startswith("ac1:matches-oracle:kv_len=2,")

    reproduce = re.search(r'RC_PARAMS="(reproduce=\S+)"', process.stdout)[1]
    assert token in project.run_gtest("*.matches_oracle", reproduce).stdout
    replay = (project.prefix / "bin/attncheck", "replay", project.build / "my_attention.so", token)
    assert run_command(*replay).returncode == 1


def test_backward_fault_fails_googletest_and_its_tensors_are_saved(project, tmp_path):
    project.build_kernel("i + 1", "i + 2", "training/backward.cc")
    process = project.run_gtest("*.matches_oracle:*.gradients_match", "seed=7", "training_test")
    assert "[       OK ] MyAttention.matches_oracle" in process.stdout
    token = re.search(r"token: (ac1:gradients-match:\S+)", process.stdout)[1]
    assert "causal=1" in token
    assert (
        token
        in project.run_gtest("*.gradients_match", f"reproduce={token}", "training_test").stdout
    )

    replay = (project.prefix / "bin/attncheck", "replay", project.build / "my_training.so", token)
    assert run_command(*replay, "--tensors", tmp_path).returncode == 1
    assert b'"expected_dq"' in max(tmp_path.glob("*/call-*")).read_bytes()


@pytest.mark.skipif("clang" not in os.environ["CXX"], reason="libFuzzer needs Clang")
def test_fuzzer_finds_a_backward_fault_at_one_size(project):
    faulty_size = "(keys == 37 ? keys - 1 : keys) * dim"
    project.build_kernel("dk, keys * dim", f"dk, {faulty_size}", "training/backward.cc")
    fuzz = (project.prefix / "bin/attncheck", "fuzz", "my_training.so", "--jobs", "1")
    options = ("--where", "backward=1 kv_len<=64 q_len<=8", "--cases", "20000", "--fail-fast")
    process = run_command(*fuzz, *options, cwd=project.build)
    assert process.returncode == 1
    assert re.search(r"replay .*kv_len=37\b.*backward=1", process.stdout)


def test_fetchcontent_adds_the_sources_as_a_subdirectory(tmp_path):
    """Runs only the configure step, for speed. ci/debian covers building and running."""
    run_successfully("cmake", "-GNinja", "-S", SOURCE / "examples/kernel", "-B", tmp_path)
    steps = run_successfully("ninja", "-C", tmp_path, "-t", "commands")
    assert "attncheck-worker" in steps
    assert "faulty" not in steps
