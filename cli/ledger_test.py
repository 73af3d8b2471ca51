"""Reading and writing the ledger of known failures (--known, --write-known)."""

import json
import shutil
from pathlib import Path

import pytest

FAULTY = "faulty:window-too-wide"
ENTRY = {
    "backend": FAULTY,
    "property": "*",
    "constraint": "window_left>=0",
    "reason": "The window is one key too wide.",
    "token": "ac1:matches-oracle:q_len=2,kv_len=2,window_left=0",
}
RUN = ["--cases=30", "--property=matches-oracle,no-leak,key-weights"]
KNOWN = "--known=known.json"


def format_ledger(**changes):
    return json.dumps({"format": 1, "known": [ENTRY | changes]}, indent=2)


def write_ledger(**changes):
    Path("known.json").write_text(format_ledger(**changes))


def test_known_failure_is_excluded_from_generation(attncheck):
    attncheck.run_check(FAULTY, *RUN, status=1)
    write_ledger()
    result = attncheck.run_check(FAULTY, *RUN, KNOWN, status=0)
    assert [(f["known"], f["token"]) for f in result["failures"]] == [(True, ENTRY["token"])]
    assert ENTRY["reason"] in result["text"]
    assert all(p["passed"] + p["vacuous"] == 30 for p in result["properties"])
    assert ENTRY["reason"] in attncheck("replay", FAULTY, ENTRY["token"], KNOWN, status=1).stdout


@pytest.mark.parametrize(
    "narrower",
    [{"constraint": "window_left=0"}, {"property": "matches-oracle"}, {"backend": "naive"}],
)
def test_failure_outside_the_entry_is_reported_as_new(attncheck, narrower):
    write_ledger(**narrower)
    attncheck.run_check(FAULTY, *RUN, KNOWN, "--fail-fast", status=1)


def test_entry_that_no_longer_fails_is_reported(attncheck):
    write_ledger(backend="naive")
    result = attncheck.run_check("naive", *RUN, KNOWN, status=0)
    assert [entry["token"] for entry in result["fixed"]] == [ENTRY["token"]]
    assert "no longer fails" in result["text"]


@pytest.mark.parametrize(
    "entry",
    [
        {"constraint": ""},
        {"constraint": "", "property": "matches-oracle"},
        {"constraint": "batch>=1"},
        {"constraint": "window_left>=0|causal=1"},
    ],
)
def test_run_is_incomplete_if_ledger_excludes_all_cases_of_a_core_property(attncheck, entry):
    write_ledger(**entry)
    options = ["--cases=5", "--property=matches-oracle,no-future", "--junit=r.xml"]
    result = attncheck.run_check(FAULTY, *options, "--where=window_left=-1", KNOWN, status=2)
    assert "the ledger covers every case" in result["verdict_reason"]
    assert '<skipped message="the ledger covers every case"' in Path("r.xml").read_text()


TAIL_RUN = ["--cases=2000", "--property=matches-oracle", "--where=spelling=flags padded=0"]
# An entry in the format of release 0.1.
TAIL_ENTRY = {
    "backend": "*",
    "constraint": "dtype=f16 kv_len>=65",
    "reason": "the last key is dropped",
    "token": "ac1:matches-oracle:kv_len=65,dtype=f16,scores=rising",
}


@pytest.mark.parametrize("is_written", [False, True])
def test_entry_does_not_suppress_other_failures(attncheck, monkeypatch, is_written):
    run = [f"{attncheck.misbehaving}:drops-tail", *TAIL_RUN]
    if is_written:
        attncheck.run_check(*run, "--write-known=known.json", status=0)
        assert "kv_len%64!=0" in Path("known.json").read_text()
    else:
        write_ledger(**TAIL_ENTRY)
    assert attncheck.run_check(*run, KNOWN, status=0)["cases_inside_ledger"] > 100
    # Only a generated entry constrains kv_len%64, so only it excludes failures on whole tiles.
    for revision in ["zeros", "zeros-when-long", "crash", *["whole-tiles"] * is_written]:
        monkeypatch.setenv("REVISION", revision)
        assert attncheck.run_check(*run, KNOWN, "--fail-fast")["verdict"] == "fail", revision


def test_failure_is_new_unless_its_kind_matches_the_entry(attncheck):
    entry = {"backend": "*", "constraint": "q_len>1 kv_len>2"}
    entry["token"] = "ac1:matches-oracle:q_len=2,kv_len=3"
    run = ["faulty:crash", "--cases=5", "--property=matches-oracle", "--where=padded=0", KNOWN]
    write_ledger(**entry)
    assert 'add "crash"' in attncheck.run_check(*run, "--fail-fast", status=1)["text"]
    for statement in [{"kind": "Crash"}, {"reason": "It segfaults on a short tail."}]:
        write_ledger(**entry | statement)
        attncheck.run_check(*run, status=0)


def test_ledger_accepts_entries_up_to_the_limit(attncheck):
    def write_entries(count):
        entries = [
            ENTRY | {"constraint": f"window_left>=0 seed=0,{10000 + i}"} for i in range(count - 1)
        ]
        Path("known.json").write_text(json.dumps({"known": [*entries, ENTRY]}))

    run = [FAULTY, "--cases=3", "--property=matches-oracle", KNOWN]
    write_entries(2000)
    assert len(attncheck.run_check(*run, status=0)["failures"]) == 2000
    write_entries(2001)
    assert "the limit is 2000" in attncheck.expect_usage_error("check", *run)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "not JSON"),
        (format_ledger()[:-9], "line 10"),
        ("[]", '"known"'),
        ('{"format": 2, "known": []}', "format 1"),
        ('{"known": [{"backend": "naive"}]}', "entry 1: it needs"),
        (format_ledger(resaon="x"), "resaon"),
        (format_ledger(reason=" "), "must not be empty"),
        (format_ledger(property="no-pat"), "no-pat"),
        (format_ledger(property="no-pad"), "another property"),
        (format_ledger(constraint="windowleft=0"), "window_left"),
        (format_ledger(constraint="dtype=f16"), "outside its constraint"),
        (format_ledger(token="ac1:"), "bad token"),
        (format_ledger(kind="wrong"), "unknown kind"),
        pytest.param(
            '{"known": [], "format": ' + "[" * 10**5 + "]" * 10**5 + "}", "nested", id="deep"
        ),
    ],
)
@pytest.mark.parametrize("option", ["--known", "--write-known"])
def test_invalid_ledger_is_rejected_and_unmodified(attncheck, option, contents, cause):
    contents = contents or "known: []"
    Path("known.json").write_text(contents)
    message = attncheck.expect_usage_error("check", "naive", option, "known.json")
    assert "bad ledger known.json" in message and cause in message
    assert Path("known.json").read_text() == contents


@pytest.mark.parametrize("trailing_comment", ["", " // see [1]"])
def test_write_known_preserves_bom_comments_and_formatting(attncheck, trailing_comment):
    start = "\ufeff// Faults [ours]\n" + format_ledger().removesuffix("\n  ]\n}") + trailing_comment
    Path("known.json").write_text(start + "\n  ]\n} // end]\n", newline="\r\n")
    attncheck.run_check("faulty:mask-inverted", *RUN, "--write-known=known.json", status=0)
    assert Path("known.json").read_text().startswith(start)
    attncheck("check", FAULTY, "faulty:mask-inverted", *RUN, KNOWN, "--jobs=1", status=0)


@pytest.mark.parametrize("kernel", ["next-key-visible", "crash", "scale-cached"])
def test_generated_ledger_makes_a_failing_run_pass(attncheck, kernel):
    run = [f"faulty:{kernel}", "--cases=15", "--property=matches-oracle,no-future,repeatable"]
    written = attncheck.run_check(*run, "--write-known=known.json", status=0)
    before = Path("known.json").read_text()
    result = attncheck.run_check(*run, KNOWN, status=0)
    assert result["properties"] == written["properties"]
    assert len(result["failures"]) == len(json.loads(before)["known"]) > 0
    attncheck.run_check(*run, "--write-known=known.json", status=0)
    assert Path("known.json").read_text() == before


def test_generated_entry_lists_only_the_failed_properties(attncheck):
    run = ["--cases=30", "--property=matches-oracle,nan-propagates", "--write-known=known.json"]
    result = attncheck.run_check("faulty:nan-row-zeroed", *run, status=0)
    assert {e["property"] for e in json.loads(Path("known.json").read_text())["known"]} == {
        "nan-propagates"
    }
    assert result["properties"][0]["passed"] > 20


def test_generated_entry_matches_a_plugin_in_another_directory(attncheck):
    for directory in ["a", "b"]:
        Path(directory).mkdir()
        shutil.copy(attncheck.backends / "faulty.so", f"{directory}/mine.so")
    attncheck.run_check("a/mine.so:mask-inverted", *RUN, "--write-known=known.json", status=0)
    result = attncheck.run_check("b/mine.so:mask-inverted", *RUN, KNOWN, status=0)
    assert all(counts["passed"] > 0 for counts in result["properties"])
