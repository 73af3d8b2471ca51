import os
import shlex
import subprocess
from xml.etree import ElementTree

import pytest


def run_mask_command(line):
    command = [os.environ["ATTNCHECK"], "mask", *shlex.split(line)]
    return subprocess.run(command, capture_output=True, text=True)


def parse_grid(output):
    return [line.split()[1:] for line in output.splitlines() if line[:2] in ("q0", "q1", "q2")]


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("decoder --ids '1 2 3 0' --pad-id 0", "1000 1100 1110 1110"),
        ("decoder --ids '1 2 3 0' --pad-id 0 --query-pads", "1000 1100 1110 0000"),
        ("past --length 3 --past 2", "11100 11110 11111"),
        ("prefix-lm --length 5 --prefix 3", "11100 11100 11100 11110 11111"),
        ("window --length 5 --window 1", "11000 11100 01110 00111 00011"),
        ("cross --length 3 --source-ids '5 6 0'", "110 110 110"),
        ("encoder --ids '[[7, 0, 4], [0, 1, 7]]' --pad-id 7", "011 011 011\n110 110 110"),
        ("encoder --lengths 1,2 --length 3", "100 100 100\n110 110 110"),
        ("decoder --length 4 --window 1", "1000 1100 0110 0011"),
        ("decoder --ids 4,0 --past 1", "110 110"),
        ("ac1:no-future:q_len=2,kv_len=3,causal=1,align=bottom_right", "110 111"),
        ("'q_len=4 kv_len=4 chunk=2'", "1100 1100 0011 0011"),
    ],
)
def test_mask_matches_expected_rows(line, rows):
    assert run_mask_command(line + " --spelling rows").stdout == rows + "\n"


@pytest.mark.parametrize(
    ("spelling", "visible", "hidden"),
    [
        ("numbers", "1", "0"),
        ("bool", "True", "False"),
        ("blocked", "False", "True"),
        ("additive", "0", "-inf"),
        ("fill", "0", "-1e9"),
        ("lowest --dtype f16", "0", "-65504"),
    ],
)
def test_each_encoding_prints_its_visible_and_hidden_values(spelling, visible, hidden):
    output = run_mask_command(f"decoder --length 2 --spelling {spelling}").stdout
    assert parse_grid(output) == [[visible, hidden], [visible, visible]]


def test_flags_encoding_prints_call_arguments():
    lines = run_mask_command("decoder --ids 0,3,0,4,0 --query-pads --spelling flags").stdout.split()
    assert {"causal=1", "kv_begin=1", "kv_end=4", "kv_hole[0,2]=1", "q_end=4"} <= set(lines)


def test_weights_are_the_softmax_of_the_visible_scores():
    rows = parse_grid(run_mask_command("decoder --length 3 --scores --seed 4").stdout)
    assert len(rows) == 3
    for i, row in enumerate(rows):
        powers = [2.71828 ** float(score) * (j <= i) for j, score in enumerate(row[:3])]
        softmax = [power / sum(powers) for power in powers]
        assert [float(weight) for weight in row[-3:]] == pytest.approx(softmax, abs=0.011)


def test_svg_has_a_cell_for_each_pair_and_labelled_axes(tmp_path):
    assert run_mask_command(f"decoder --ids 1,2,3,0 --svg {tmp_path}/m.svg").returncode == 0
    svg = ElementTree.parse(tmp_path / "m.svg")
    fills = [rect.get("fill") for rect in svg.findall("{*}rect")[1:]]
    assert "".join(str(int(fill == fills[0])) for fill in fills) == "1000110011101110"
    assert {"queries", "keys"} <= {text.text for text in svg.findall("{*}text")}


def test_large_mask_output_reports_cropping():
    output = run_mask_command("decoder --length 500 --corner 498,497 --spelling rows").stdout
    assert output.startswith("110 111\nShown: queries 498 to 499 and keys 497 to 499")


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("decodr --length 3", "choose from"),
        ("decoder", "give --length"),
        ("decoder --ids 1,x", "'x' is not a whole number"),
        ("decoder --ids 1,2 --length 1", "less than the longest"),
        ("cross --length 2", "--source-length"),
        ("decoder --length 2 --source-length 2", "only cross"),
        ("prefix-lm --length 2", "--prefix"),
        ("window --length 2 --window 1,2,3", "LEFT,RIGHT"),
        ("decoder --length 2 --spelling fill --dtype f16", "overflows"),
        ("decoder --length 2 --corner 2,0", "--corner"),
        ("decoder --length 9000 --scores", "--scores"),
        ("decoder --length 2 --svg /no/such/folder/m.svg", "/no/such/folder"),
    ],
)
def test_invalid_input_prints_one_error(line, expected_error):
    result = run_mask_command(line)
    assert (result.returncode, result.stdout) == (2, "")
    assert expected_error in result.stderr
