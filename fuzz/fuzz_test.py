"""End-to-end tests of `attncheck fuzz` and the libFuzzer target."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

ATTNCHECK = Path(os.environ["ATTNCHECK"])
LIBRARY = ATTNCHECK.parent.parent / "lib" / "attncheck"
NEEDLES = os.environ["ATTNCHECK_NEEDLES"]
SMALL = "kv_len<=40 q_len<=30 head_dim<=8 v_dim<=8"


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(*arguments, **environment):
    return subprocess.run(
        arguments, capture_output=True, text=True, env=os.environ | environment, check=False
    )


def run_fuzzer(backend, *options):
    process = run_command(
        ATTNCHECK, "fuzz", backend, "--jobs", "1", "--json", "report.json", *options
    )
    assert process.returncode in (0, 1), process.stderr
    return process, json.loads(Path("report.json").read_text())["backends"][0]


def run_replay_command(output):
    return run_command("sh", "-c", re.search(r"^  replay +(.*)$", output, re.MULTILINE)[1])


def read_corpus_tokens(kind):
    return {path.read_text().strip() for path in Path().glob(f"attncheck-corpus/*/{kind}/*")}


def count_passed_cases(report):
    return sum(p["passed"] for p in report["properties"])


def test_fault_at_one_window_size_is_found_and_stored():
    backend = f"{NEEDLES}:window"
    process, report = run_fuzzer(backend, "--cases", "200000", "--fail-fast")
    assert process.returncode == 1
    # `repeatable` can also trigger the fault, through a neighbor case with that window.
    direct = [f for f in report["failures"] if f["property"] != "repeatable"]
    assert {f["case"]["window_left"] for f in direct} == {333}
    assert "--sanitize" not in process.stdout
    assert run_replay_command(process.stdout).returncode == 1

    shutil.rmtree("attncheck-corpus/needles-window/cases")
    assert run_fuzzer(backend, "--cases", "1", "--fail-fast")[0].returncode == 1


def test_silent_out_of_bounds_read_is_detected_shrunk_and_excluded():
    backend = f"{NEEDLES}:scratch"
    options = ["--where", SMALL, "--property", "matches-oracle", "--cases"]
    assert run_command(ATTNCHECK, "check", backend, "--jobs", "1", *options, "1000").returncode == 0
    assert run_fuzzer(backend, *options, "50000", "--fail-fast")[0].returncode == 1
    process, report = run_fuzzer(backend, *options, "1000")
    assert [f["token"] for f in report["failures"]] == ["ac1:matches-oracle:q_len=24"]
    assert read_corpus_tokens("findings") == {"ac1:matches-oracle:q_len=24"}
    assert count_passed_cases(report) > 700
    replay_process = run_replay_command(process.stdout)
    assert replay_process.returncode == 1
    assert "heap-buffer-overflow" in replay_process.stdout


def test_nonreproducible_hang_is_an_unconfirmed_failure():
    odd = ATTNCHECK.parents[1] / "impl/test_kernels/odd.so"
    _, report = run_fuzzer(f"{odd}:stalls-once", "--cases", "1", "--timeout", "0.2")
    assert [(f["kind"], f["confirmed"]) for f in report["failures"]] == [("hang", False)]


def test_fuzzing_a_backend_that_refuses_most_cases_is_incomplete():
    backend = f"{ATTNCHECK.parents[1]}/impl/test_kernels/misbehaving.so:refuses-most"
    process = run_command(ATTNCHECK, "fuzz", backend, "--cases", "200", "--jobs", "1")
    assert process.returncode == 2 and "INCOMPLETE" in process.stdout


def test_known_failure_is_excluded_from_fuzzing():
    token = "ac1:matches-oracle:kv_len=335,window_left=333,align=bottom_right"
    entry = {"backend": "*", "property": "*", "constraint": "window_left=333", "reason": "known"}
    Path("known.json").write_text(json.dumps({"known": [entry | {"token": token}]}))
    process, report = run_fuzzer(f"{NEEDLES}:window", "--known", "known.json", "--cases", "300")
    assert process.returncode == 0
    assert [f["known"] for f in report["failures"]] == [True]
    assert count_passed_cases(report) > 200


def test_uninstrumented_backend_is_fuzzed_with_a_warning():
    shutil.copy(NEEDLES, "plain.so")
    process, _ = run_fuzzer("plain.so:window", "--where", "window_left=333", "--fail-fast")
    assert process.returncode == 1
    assert "no kernel coverage" in process.stdout


def test_corpus_satisfies_constraints_and_minimization_preserves_coverage():
    def parse_edge_count(process):
        return int(re.search(r"reaching (\d+) of", process.stdout)[1])

    where = ["--where", f"{SMALL} dtype=bf16"]
    process, report = run_fuzzer("naive", *where, "--cases", "800")
    assert process.returncode == 0
    assert not any(p["unsupported"] for p in report["properties"])
    before = read_corpus_tokens("cases")
    assert all(re.search(r"[:,]dtype=bf16", token) for token in before)

    unusable_tokens = {"ac9:from-a-later-release", "ac1:matches-oracle:dtype=f16"}
    for number, token in enumerate(unusable_tokens):
        Path(f"attncheck-corpus/naive/cases/foreign{number}").write_text(token)
    run_fuzzer("naive", *where, "--minimize")
    assert unusable_tokens < read_corpus_tokens("cases") < before | unusable_tokens
    assert (
        parse_edge_count(run_fuzzer("naive", *where, "--minimize")[0])
        >= parse_edge_count(process)
        > 100
    )


def test_sigkill_preserves_the_corpus_and_unshrunk_failures():
    backend = f"{NEEDLES}:scratch"
    options = ["--where", SMALL, "--property", "memory"]
    with subprocess.Popen([ATTNCHECK, "fuzz", backend, "--jobs", "1", *options]) as fuzzing:
        while not list(Path().glob("attncheck-corpus/*/findings/memory-*")):
            assert fuzzing.poll() is None
            time.sleep(0.01)
        fuzzing.kill()
    cases = read_corpus_tokens("cases")
    assert cases
    process, report = run_fuzzer(backend, *options, "--cases", "1", "--fail-fast")
    assert process.returncode == 1
    assert report["failures"][0]["token"] == "ac1:memory:q_len=24"
    assert read_corpus_tokens("cases") >= cases


def test_target_is_a_plain_libfuzzer_binary():
    shutil.copy(LIBRARY / "attncheck-fuzzer", "kernel_fuzzer")
    assert "set ATTNCHECK_PLUGIN" in run_command("./kernel_fuzzer").stderr
    shutil.copy(Path(NEEDLES).parent / "instrumented" / "needles.so", "kernel_fuzzer.so")
    settings = {"ATTNCHECK_KERNEL": "window", "ATTNCHECK_WHERE": "window_left=333"}
    assert run_command("./kernel_fuzzer", "-seed=1", "-runs=20000", **settings).returncode != 0
    [crash] = Path().glob("crash-*")
    assert run_command("./kernel_fuzzer", crash, **settings).returncode != 0
    assert run_command(ATTNCHECK, "replay", f"{NEEDLES}:window", crash.read_text()).returncode == 1


def test_corpus_creation_failure_prints_one_error():
    Path("file").touch()
    process = run_command(ATTNCHECK, "fuzz", "naive", "--corpus", "file")
    assert process.returncode == 2
    assert process.stderr == "attncheck: naive: cannot make file/naive/cases: Not a directory\n"
