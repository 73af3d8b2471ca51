"""Invalid input gives one error message and status 2. Equivalent spellings are accepted."""

import shutil
from pathlib import Path

import pytest

TOKEN = "ac1:no-pad:kv_len=2,pad_right=1"
HUGE = "batch=64,heads=64,q_len=65536,kv_len=65536,head_dim=512"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a command"),
        (["chekc"], "chekc"),
        (["check", "naive", "--sede", "1"], "--sede"),
        (["check", "naive", "--seed", "-1"], "--seed"),
        (["check", "naive", "--cases", "0"], "--cases"),
        (["check", "naive", "--cases", "1.5"], "whole number"),
        (["check", "naive", "--time", "nan"], "--time"),
        (["check", "naive", "--jobs"], "--jobs"),
        (["check", "naive", "--shard", "5/4"], "'5/4'"),
        (["check", "naive", "--property", "no-pads"], "no-pad"),
        (["check", "naive", "--declare", "empty_rows=maybe"], "maybe"),
        (["check", "naive", "--where", "kvlen=3"], "did you mean 'kv_len'"),
        (["check", "naive", "--where", "dtype=fp9"], "fp9"),
        (["check", "naive", "--where", "kv_len"], "kv_len"),
        (["check", "naive", "--where", "kv_len<2 kv_len>3"], "no case"),
        (["check", "naive", "--where", HUGE.replace(",", " ")], "GiB"),
        (["check", "naive", "--where", "kv_len=4,096"], "ambiguous"),
        (["check", "naive", "--where", "kv_len<=16,384"], "ambiguous"),
        (["check", "naive", "--device", "cuda"], "--device cuda is for Python"),
        (["replay", "naive", TOKEN, "--device", "cuda:1"], "--device cuda:1 is for Python"),
        (["check", "naive", "--python", "./absent"], "no interpreter"),
        (["check", "naive", "--property", "no-pad,fill-hides"], "is for a mask builder"),
        (["check", "naive", "--declare", "polarity=hidden"], "for a mask builder"),
        (["check", "niave"], "naive"),
        (["check", "faulty"], "name one of its kernels"),
        (["check", "faulty:crahs"], "did you mean 'crash'"),
        (["check", "./absent.so"], "no such file"),
        (["replay", "naive"], "TOKEN"),
        (["replay", "naive", "no-pad"], "must start with 'ac1:'"),
        (["replay", "naive", "ac9:no-pad"], "newer release"),
        (["replay", "naive", "ac1:no-pat"], "no-pat"),
        (["replay", "naive", TOKEN[:-2]], "cut short"),
        (["replay", "naive", "ac1:no-pad:kv_len=-2"], "out of range"),
        (["replay", "naive", "ac1:no-pad:kv_len=2,pad_right=3"], "contradicts"),
        (["replay", "naive", "ac1:no-pad:kv_len=2"], "no-pad needs"),
        (["replay", "naive", f"ac1:matches-oracle:{HUGE}"], "GiB"),
        (["merge"], "REPORT"),
    ],
)
def test_invalid_argument_error_names_the_cause(attncheck, arguments, cause):
    assert cause in attncheck.expect_usage_error(*arguments)


@pytest.mark.parametrize(
    ("name", "cause"), [("future", "version 2"), ("misspelt", "casual"), ("aborts", "crashed")]
)
def test_invalid_backend_descriptor_is_rejected(attncheck, name, cause):
    assert cause in attncheck.expect_usage_error("check", f"{attncheck.odd}:{name}")


def test_file_without_plugin_entry_point_is_rejected(attncheck):
    Path("notes.so").write_text("This is no library. " * 10)
    assert "invalid ELF header" in attncheck.expect_usage_error("check", "notes.so")
    mapped = Path("/proc/self/maps").read_text().split()
    shutil.copy(next(word for word in mapped if "/libm.so" in word), "other.so")
    assert "does not export attncheck_get_backend" in attncheck.expect_usage_error(
        "check", "other.so"
    )


@pytest.mark.parametrize("option", ["--json", "--junit", "--html", "--write-known", "--tensors"])
def test_unwritable_path_is_detected_before_the_run(attncheck, option):
    Path("file").touch()
    process = attncheck("check", "naive", "--time=1000", option, "file/report", status=2)
    assert process.stderr == "attncheck: cannot write file/report: Not a directory\n"
    assert process.stdout == ""


def test_report_never_overwrites_an_input_or_another_report(attncheck):
    Path("known.json").write_text('{"known": []}')
    assert "twice" in attncheck.expect_usage_error(
        "check", "--known=known.json", "--json=./known.json"
    )
    assert "twice" in attncheck.expect_usage_error("merge", "known.json", "--json=known.json")
    assert "twice" in attncheck.expect_usage_error("check", "--html=report", "--json=report")
    assert Path("known.json").read_text() == '{"known": []}'


def test_failed_report_write_does_not_block_other_reports(attncheck):
    message = attncheck.expect_usage_error(
        "replay", "naive", TOKEN, "--json=/dev/full", "--junit=r.xml"
    )
    assert "No space left" in message
    assert "<testsuites" in Path("r.xml").read_text()


@pytest.mark.parametrize(
    "pasted",
    [
        f"'{TOKEN}'",
        f'"{TOKEN}"',
        f"`{TOKEN}`",
        f"\u201c{TOKEN}\u201d",
        f"\ufeff{TOKEN}\r\n",
        f"  {TOKEN}\u00a0",
        TOKEN.upper() + ",dtype=float32,causal=False",
        f"{TOKEN[:14]}\r\n    {TOKEN[14:]}",
    ],
)
def test_token_parser_normalizes_quotes_whitespace_and_case(attncheck, pasted):
    clean = attncheck("replay", "faulty:first-pad-visible", TOKEN, status=1)
    assert attncheck("replay", "faulty:first-pad-visible", pasted, status=1).stdout == clean.stdout


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("dtype=bfloat16 causal=true", "dtype=bf16 causal=1"),
        ("dtype=fp16,BF16 Causal=False", "dtype=f16,bf16 causal=0"),
        (
            "dtype=torch.float32 head_dim=64,128 kv_len=64,256",
            "dtype=f32 head_dim=64,128 kv_len=64,256",
        ),
    ],
)
def test_constraint_aliases_are_canonicalized(attncheck, typed, canonical):
    options = ["--cases=3", "--property=matches-oracle", "--where", typed]
    assert f"where {canonical}\n" in attncheck.run_check("naive", *options, status=0)["text"]
