import json
import subprocess
from pathlib import Path

import pytest

QUICK = ["--cases=40", "--property=matches-oracle,no-future,empty-rows"]
CONTRACT = 'takes = "causal top_left window"\nsupports = "dtype=f32 head_dim=8,16"\n'


@pytest.fixture
def contract():
    Path("contract.toml").write_text(CONTRACT)
    return "--contract=contract.toml"


def test_init_declares_a_convention_and_its_contract_passes(attncheck):
    target = "faulty:empty-row-nan"
    attncheck("check", target, *QUICK, status=1)
    Path("nested").mkdir()
    printed = attncheck("init", target, *QUICK, "-o", "nested/a.toml", status=0).stdout
    assert "empty_rows=nan" in Path("nested/a.toml").read_text()
    assert printed.endswith("check --contract nested/a.toml\n")
    attncheck("check", "--contract=nested/a.toml", *QUICK, status=0)


def test_init_does_not_declare_a_fault_or_overwrite_a_file(attncheck):
    attncheck("init", "faulty:scale-missing", *QUICK, status=1)
    contents = Path("attncheck.toml").read_text()
    assert 'declares = ""' in contents
    assert "exists" in attncheck("init", "naive", status=2).stderr
    assert Path("attncheck.toml").read_text() == contents


def test_a_refusal_inside_a_contract_is_a_failure_that_replays(attncheck, contract):
    result = attncheck.run_check(
        f"{attncheck.misbehaving}:refuses-long-rows", contract, *QUICK, status=1
    )
    failure = result["failures"][0]
    assert "contract requires" in failure["message"]
    attncheck(*failure["replay"].split()[1:], status=1)


def test_no_shrink_gives_each_target_a_verdict(attncheck, contract):
    targets = ["faulty:window-too-wide", "tiled", "faulty:scale-missing"]
    attncheck("check", *targets, contract, "--no-shrink", "--json=r.json", *QUICK, status=1)
    backends = json.loads(Path("r.json").read_text())["backends"]
    assert [backend["verdict"] for backend in backends] == ["fail", "pass", "fail"]
    (failure,) = backends[0]["failures"]
    assert failure["token"] == failure["first_token"]


def test_a_contract_may_have_a_byte_order_mark_crlf_comments_and_arrays(attncheck):
    text = "\ufeff# comment\r\nTakes = ['causal', 'top_left']\r\ntarget = 'tiled'  # ours\r\n"
    text += "supports = \u201cdtype=f32\u00a0batch=1\u201d\r"
    Path("c.toml").write_bytes(text.encode())
    attncheck("check", "--contract=c.toml", "--json=r.json", *QUICK, status=0)
    (backend,) = json.loads(Path("r.json").read_text())["backends"]
    assert "window" in backend["not_taken"] and "causal" not in backend["not_taken"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "needs `takes`"),
        ('take = ""', "unknown key 'take'"),
        ('takes = "casual"', "causal"),
        ('takes = ""\nsupports = "kvlen=1"', "kv_len"),
        ('takes = ""\nformat = 2', "reads only 1"),
        ('takes = ""', "no `target`"),
        ('takes = "causal"\ntakes = "window"', "`takes` is set twice"),
        ('takes = ""\ntakes = "window"', "`takes` is set twice"),
    ],
)
def test_an_invalid_contract_is_refused_with_its_cause(attncheck, contents, message):
    Path("c.toml").write_text(contents)
    assert message in attncheck("check", "--contract=c.toml", status=2).stderr


def test_a_finding_is_printed_when_confirmed_and_only_once_in_a_merged_stream(attncheck):
    arguments = ["check", "faulty:window-too-wide", *QUICK]
    separate = attncheck(*arguments, status=1)
    merged = subprocess.run(
        [attncheck.path, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    for text in (separate.stdout, separate.stderr, merged):
        assert text.count("one too wide") == text.count("  weights ") == 1
    assert merged.index("one too wide") < merged.index("== faulty")
    attncheck(*merged.splitlines()[-1].split()[1:], status=1)


def test_the_closing_step_after_a_convention_passes(attncheck):
    printed = attncheck("check", "faulty:empty-row-nan", *QUICK, status=1).stdout
    assert "CONVENTION empty_rows=nan" in printed and "FAILED" not in printed
    attncheck(*printed.splitlines()[-1].split()[1:], status=0)
