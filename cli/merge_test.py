"""Sharded runs, and merging their reports."""

import json
from pathlib import Path

import pytest

RUN = ["--cases=30", "--jobs=1", "--property=matches-oracle,no-pad,no-future,key-weights"]


def load_report(path):
    report = json.loads(Path(path).read_text())
    for backend in report["backends"]:
        backend["seconds"] = 0
    return report


def run_shard(attncheck, name, *arguments):
    attncheck("check", "--cases=4", "--property=no-pad", *arguments, "--json", name)


def test_merged_shards_equal_the_unsharded_run(attncheck):
    attncheck("check", "faulty:top-left", *RUN, "--write-known=known.json", status=0)
    backends = ["naive", "faulty:mask-inverted", "faulty:scale-missing", "faulty:top-left"]
    run = ["check", *backends, *RUN, "--known=known.json"]
    attncheck(*run, "--json=whole.json", status=1)
    for index in [1, 2, 3]:
        attncheck(*run, f"--shard={index}/3", f"--json={index}.json")
    attncheck("merge", "3.json", "1.json", "2.json", "--json=merged.json", status=1)
    assert load_report("merged.json") == load_report("whole.json") != load_report("1.json")


def test_shards_that_find_the_same_convention_report_it_once(attncheck):
    for index in [1, 2]:
        shard = [f"--shard={index}/2", f"--json={index}.json"]
        attncheck("check", "faulty:empty-row-nan", *RUN, *shard, status=1)
    printed = attncheck("merge", "1.json", "2.json", status=1).stdout
    assert printed.count("CONVENTION empty_rows=nan") == 1 and "FAILED" not in printed


def test_one_report_converts_to_every_format(attncheck):
    formats = ["json", "junit", "html"]
    direct = [f"--{name}=direct.{name}" for name in formats]
    first = attncheck("check", "faulty:empty-row-nan", *RUN, *direct, status=1)
    assert '"nan"' in Path("direct.json").read_text()
    again = attncheck("merge", "direct.json", *[f"--{n}=again.{n}" for n in formats], status=1)
    # Only `check` ends with a next step, of two lines.
    assert again.stdout.splitlines() == first.stdout.splitlines()[:-2]
    for name in formats:
        assert Path(f"again.{name}").read_text() == Path(f"direct.{name}").read_text()


def test_shard_without_cases_merges_successfully(attncheck):
    for index in range(6):
        run_shard(attncheck, f"{index}.json", "naive", f"--shard={index}/6")
    assert "4 cases passed" in attncheck("merge", *Path().glob("*.json"), status=0).stdout


def test_missing_or_duplicate_shard_is_reported(attncheck):
    run_shard(attncheck, "a.json", "naive", "--shard=2/3")
    run_shard(attncheck, "b.json", "naive", "--shard=2/3")
    assert "2 shards are missing: 1/3, 3/3" in attncheck.expect_usage_error("merge", "a.json")
    assert "2/3 is repeated: a.json and b.json" in attncheck.expect_usage_error(
        "merge", "a.json", "b.json"
    )


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("--seed=2", "--seed"),
        ("--cases=5", "--cases"),
        ("--where=dtype=f32", "--where"),
        ("--shapes=2", "--shapes"),
        ("--shard=2/3", "number of shards"),
        ("--property=no-future", "properties"),
        ("--declare=pad_rows=any", "declarations"),
        ("--known=other.json", "ledger"),
        ("faulty:top-left", "backends"),
    ],
)
def test_shard_with_different_configuration_is_rejected(attncheck, other, cause):
    entry = {
        "backend": "x",
        "property": "*",
        "constraint": "",
        "reason": "r",
        "token": "ac1:matches-oracle",
    }
    Path("other.json").write_text(json.dumps({"known": [entry]}))
    run_shard(attncheck, "a.json", "naive", "--shard=1/2")
    run_shard(attncheck, "b.json", "naive", "--shard=2/2", other)
    assert cause in attncheck.expect_usage_error("merge", "a.json", "b.json")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"interrupted": false', '"interrupted": true', "interrupted"),
        ('"version": "0', '"version": "9', "release"),
        ('"shard"', '"other"', "not written by"),
        ('"passed"', '"other"', "passed"),
        ('"index": 1', '"index": 7', "no shard 7/1"),
        ('"pairs": [\n', '"pairs": ["1",', "sizes"),
        ("\n}", "", "end of input"),
    ],
)
def test_corrupt_report_is_rejected(attncheck, old, new, cause):
    run_shard(attncheck, "a.json", "naive")
    Path("a.json").write_text(Path("a.json").read_text().replace(old, new))
    message = attncheck.expect_usage_error("merge", "a.json")
    assert "a.json" in message and cause in message
