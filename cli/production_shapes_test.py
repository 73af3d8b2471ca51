"""Tests the selection of production shapes through the command."""


def count_passes(result):
    return {p["name"]: p["passed"] for p in result["properties"] if p["passed"]}


def test_shape_beyond_the_memory_of_other_properties_is_checked_by_symmetry(attncheck):
    # A float64 copy of the output, and the oracle's arrays of that size, would exceed 8 GiB.
    where = "batch=64 heads=64 q_len=256 kv_len=1 head_dim=1 v_dim=192 dtype=bf16 backward=0"
    result = attncheck.run_check("tiled", "--where", where, "--cases=1", status=0)
    assert count_passes(result) == {"production-shapes": 1}
    assert "too much memory" in result["properties"][0]["not_checked"]


def test_case_count_is_reduced_unless_the_property_is_named(attncheck):
    where = "--where=q_len<=2 kv_len<=8 batch<=2 heads<=2"
    result = attncheck.run_check("naive", "--cases=42", where, status=0)
    assert count_passes(result)["production-shapes"] == 2
    assert sum(result["shape_coverage"]["cases"]) > 0
    result = attncheck.run_check("naive", "--cases=5", "--property=production-shapes", status=0)
    assert count_passes(result) == {"production-shapes": 5}
