"""Files that release 0.1.0 wrote, stored in 0.1/, remain compatible."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

RELEASE = Path(__file__).parent / "0.1"
LEDGER = RELEASE / "ledger.json"


@pytest.fixture
def call_logger(attncheck, monkeypatch):
    monkeypatch.setenv("CALL_LOG", "calls.log")
    monkeypatch.setenv("INNER_PLUGIN", str(attncheck.backends / "tiled.so"))
    return attncheck.path.parents[1] / "ci/released/call_logger.so"


def test_tokens_stage_the_same_calls(attncheck, call_logger):
    lines = (RELEASE / "calls.txt").read_text().splitlines()
    assert len(lines) > 100
    for line in lines:
        name, token, call_count, expected_hash = line.split()
        Path("calls.log").write_text("")
        attncheck("replay", f"{call_logger}:{name}", token, status=0)
        # Later releases may append calls to a property.
        calls = Path("calls.log").read_text().split()[: int(call_count)]
        assert hashlib.sha256(" ".join(calls).encode()).hexdigest()[:16] == expected_hash, token


def test_released_plugin_passes_and_receives_no_newer_argument(attncheck, call_logger):
    result = attncheck.run_check(call_logger, "--cases=10", status=0)
    newer_arguments = """backward grad_subsets dout_strides dmask dsinks dlse dropout e4m3 e5m2 int8
        mxfp8 q8_0 q4_0 mixed_formats fp8_q tensor_descale head_descale token_descale v_in_k qv
        indices large_indices block_mask tree_mask rotary_interleaved rotary_half cache_batch_idx
        num_splits tuning"""
    assert result["not_taken"] == newer_arguments.split()


def test_released_ledger_matches_its_known_failures(attncheck):
    entries = json.loads(LEDGER.read_text())["known"]
    for backend in sorted({entry["backend"] for entry in entries}):
        options = ["--cases=30", "--property=matches-oracle,no-future", "--known", LEDGER]
        failures = attncheck.run_check(backend, *options, status=0)["failures"]
        assert len(failures) == sum(entry["backend"] == backend for entry in entries)


def test_released_shard_reports_merge_to_the_same_result(attncheck):
    attncheck("merge", *RELEASE.glob("shard-*.json"), "--json=merged.json", status=2)
    merged = json.loads(Path("merged.json").read_text())

    def assert_json_contains(actual, expected):
        if isinstance(expected, dict):
            for key, value in expected.items():
                assert_json_contains(actual[key], value)
        elif isinstance(expected, list):
            for pair in zip(actual, expected, strict=True):
                assert_json_contains(*pair)
        else:
            assert actual == expected

    assert_json_contains(merged, json.loads((RELEASE / "merged.json").read_text()))
    assert [backend["verdict"] for backend in merged["backends"]] == ["pass", "fail", "incomplete"]


def test_released_corpus_loads_and_reproduces_its_finding(attncheck):
    if not (attncheck.backends.parent / "attncheck-fuzzer").exists():
        pytest.skip("fuzzing needs Clang")
    shutil.copytree(RELEASE / "corpus", "attncheck-corpus")
    (finding,) = Path("attncheck-corpus").glob("*/findings/*")
    options = ["--cases=1", "--jobs=1", "--fail-fast"]
    printed = attncheck("fuzz", "faulty:window-too-wide", *options, status=1).stdout
    assert finding.read_text().strip() in printed
    for case in Path("attncheck-corpus").glob("*/cases/*"):
        assert "bad token" not in attncheck("replay", "naive", case.read_text()).stderr
