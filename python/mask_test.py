import ast
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples" / "masks"
CAUSES = {
    "omit_padding": "padding is forgotten",
    "apply_only_causality": "padding is forgotten",
    "omit_causality": "causality is forgotten",
    "and_for_or": "AND and OR are swapped",
    "expose_next_token": "off by one: each query sees the next key",
    "hide_own_token": "off by one: no query sees itself",
    "ignore_past_length": "the past length is ignored",
    "omit_past_columns": "the past length is ignored",
    "broadcast_batch_along_heads": "broadcasts over the wrong axis",
    "mask_pads_along_queries": "broadcasts over the wrong axis",
    "ignore_pad_id": "the pad id is taken to be 0",
    "fill_visible_keys": "the polarity is inverted",
    "use_weak_fill": "the fill is too weak",
    "overflow_fill": "the fill overflows",
    "add_two_fills": "their sum overflows",
    "apply_causality_within_blocks": "",
    "multiply_by_infinite_fill": "the fill makes NaN",
    "count_query_in_window": "the window is off by one",
    "build_cross_mask_from_target": "made from the target",
}


def list_example_builders(file):
    tree = ast.parse((EXAMPLES / file).read_text())
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    return [
        pytest.param(f"{EXAMPLES / file}:{f.name}", ast.get_docstring(f), id=f.name)
        for f in functions
        if ast.get_docstring(f)
    ]


@pytest.fixture
def check(tmp_path):
    def run_check(target, *options):
        report = tmp_path / "report.json"
        command = [os.environ["ATTNCHECK"], "check", f"mask:{target}", *options, "--jobs", "1"]
        command += ["--cases", "60", "--fail-fast", "--python", sys.executable, "--json", report]
        status = subprocess.run(command, capture_output=True).returncode
        return status, json.loads(report.read_text())["backends"][0]

    return run_check


@pytest.mark.parametrize(
    ("target", "expect"), list_example_builders("builders.py") + list_example_builders("pytorch.py")
)
def test_correct_builders_pass(check, target, expect):
    status, report = check(target, "--expect", expect)
    assert (status, report["failures"]) == (0, [])
    assert report["properties"][0]["passed"] >= 55


@pytest.mark.parametrize(("target", "expect"), list_example_builders("mistakes.py"))
def test_each_builder_bug_is_diagnosed(check, target, expect):
    status, report = check(target, "--expect", expect)
    assert status == 1
    assert CAUSES[target.rpartition(":")[2]] in report["failures"][0]["cause"]


def test_token_replays_without_expect_and_marks_the_mismatched_cell(check):
    _, report = check(EXAMPLES / "mistakes.py:expose_next_token", "--expect", "decoder")
    line = shlex.split(report["failures"][0]["replay"])
    replay = subprocess.run(line, capture_output=True, text=True)
    assert "--expect" not in line
    assert replay.returncode == 1
    assert "q0  1  0    q0  1  1*" in replay.stdout


def test_polarity_is_reported_and_checked_against_its_declaration(check):
    arguments = (EXAMPLES / "builders.py:make_key_padding_mask", "--expect", "encoder", "--declare")
    status, report = check(*arguments, "polarity=hidden")
    assert (status, list(report["paths"])) == (0, ["[batch,keys], True is hidden"])
    status, report = check(*arguments, "polarity=visible")
    assert (status, report["failures"][0]["kind"]) == (1, "polarity")


def test_rank_3_mask_fails_if_declared_to_broadcast_directly(check):
    target = EXAMPLES / "builders.py:make_source_and_target_masks"
    status, report = check(target, "--expect", "encoder", "--declare", "mask_3d=broadcast")
    assert status == 1
    assert "[B,1,L]" in report["failures"][0]["cause"]


def test_only_rules_in_expect_are_checked(check):
    status, report = check(EXAMPLES / "mistakes.py:apply_only_causality", "--expect", "decoder")
    assert status == 0
    assert "pads are not masked" in next(iter(report["paths"]))
    status, report = check(
        EXAMPLES / "builders.py:make_decoder_mask", "--expect", "decoder,query-pads"
    )
    assert status == 1
    assert "query padding is forgotten" in report["failures"][0]["cause"]


@pytest.mark.parametrize(
    ("function", "status"),
    [
        ("lambda lengths: [[j < n for j in range(max(lengths))] for n in lengths]", 0),
        ("lambda words, pad: words != pad", 0),
        ("lambda a, b: a != b", 2),
    ],
)
def test_nonstandard_signature_is_inferred_or_rejected(check, tmp_path, function, status):
    (tmp_path / "own.py").write_text(f"f = {function}")
    assert check(tmp_path / "own.py:f", "--expect", "encoder")[0] == status


@pytest.mark.parametrize(
    ("name", "expect", "expected_error"),
    [
        ("make_decoder_mask", "", "--expect: name one mask"),
        ("make_decoder_mask", "decodr", "choose from"),
        ("make_decoder_mask", "window", "window=N"),
        ("make_decoder_mask", "past", "takes no past length"),
        ("PAD_ID", "decoder", "expected a function"),
    ],
)
def test_invalid_usage_reports_the_cause(check, name, expect, expected_error):
    status, report = check(EXAMPLES / f"builders.py:{name}", "--expect", expect)
    assert status == 2
    assert expected_error in report["error"]


@pytest.mark.parametrize(
    "body",
    [
        "return BUFFER[:size, :size]",
        "return BUFFER[np.arange(size)][:, np.arange(size)]",
    ],
)
def test_precomputed_mask_limits_the_length(check, tmp_path, body):
    source = f"import numpy as np\nBUFFER = np.tri(40, dtype=bool)\ndef f(size, fill=0): {body}"
    (tmp_path / "own.py").write_text(source)
    status, report = check(tmp_path / "own.py:f", "--expect", "causal")
    assert status == 0 and "kv_len<=40" in report["supports"]
    assert "fill" in report["unpassed_parameters"]
