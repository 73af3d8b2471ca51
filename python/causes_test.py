"""The report names the cause of common mistakes in hand-written kernels."""

import pytest


def find_cause(check, kernel):
    run = check(f"py:mistaken_kernels.py:{kernel}", "--property=matches-oracle", "--fail-fast")
    assert run.status == 1, run.text
    return run.report["failures"][0]["cause"]


@pytest.mark.parametrize(
    ("kernel", "expected_cause"),
    [
        ("reads_length_before_heads", "the layout: the kernel reads [batch, length, heads, dim]"),
        ("reshapes_output", "the layout: the output is stored"),
        ("keeps_stale_sum", "the running sum is not rescaled"),
        ("keeps_stale_accumulator_in_reverse", "the accumulator is not rescaled"),
        ("stores_unnormalized_sum", "a float16 overflow in the weighted sum"),
    ],
)
def test_cause_is_named(check, kernel, expected_cause):
    assert find_cause(check, kernel).startswith(expected_cause)


def test_a_dropped_tile_is_not_a_missing_rescale(check):
    assert "rescale" not in find_cause(check, "drops_partial_tile")
