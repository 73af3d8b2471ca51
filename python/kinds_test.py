import os
import subprocess
import sys
from pathlib import Path

import pytest

ONLY_ORACLE = ("--property", "matches-oracle")


def test_numpy_example_passes(check):
    run = check("py:numpy_attention:attention", "--cases", "10")
    assert run.status == 0 and run.count_cases("passed") > 100


def test_py_passes_every_argument(check):
    run = check("py:numpy_kernels.py:accepts_every_argument", *ONLY_ORACLE, "--cases", "600")
    assert run.status == 0 and run.count_cases("passed") > 500
    assert "does not take: lse backward" in run.text


def test_py_supports_the_log_sum_exp_output(check):
    run = check(
        "py:numpy_kernels.py:returns_lse", *ONLY_ORACLE, "--where", "lse=1", "--cases", "10"
    )
    assert run.status == 0 and run.count_cases("passed") > 5


@pytest.mark.parametrize(
    ("name", "where", "cause"),
    [
        ("is_always_causal", "dtype=f32", "always causal, aligned top-left"),
        ("adds_bool_masks", "spelling=bool empty_rows=0 mask_rank=4", "boolean mask is added"),
        ("computes_in_float32", "dtype=f64 scores=normal values=normal", "float32 arithmetic"),
    ],
)
def test_usual_causes_are_named(check, name, where, cause):
    run = check(f"sdpa:torch_kernels.py:{name}", *ONLY_ORACLE, "--where", where, "--fail-fast")
    assert cause in run.report["failures"][0]["cause"]


def test_sdpa_omits_arguments_with_default_values(check):
    run = check("sdpa:torch_kernels.py:rejects_default_arguments", "--cases", "12")
    assert run.status == 0 and run.count_cases("passed") > 150


def test_sdpa_respects_the_signature_and_detects_a_mask_fault(check):
    run = check("sdpa:torch_kernels.py:ignores_bool_masks", *ONLY_ORACLE, "--fail-fast")
    [failure] = run.report["failures"]
    assert "spelling=bool" in failure["token"]
    assert "does not take: groups scale mixed_dtypes causal" in run.text


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("reuses_output_buffer", "aliases the previous call's output"),
        ("ignores_storage_offsets", "unaligned=1"),
        ("caches_keys", "ac1:repeatable"),
    ],
)
def test_sdpa_detects_aliasing_offset_and_caching_faults(check, name, expected_message):
    options = ("--property", "repeatable", "--cases", "100", "--fail-fast")
    run = check(f"sdpa:torch_kernels.py:{name}", *options)
    assert run.status == 1 and expected_message in run.text


@pytest.mark.parametrize("name", ["caches_keys_by_version", "returns_view_of_value"])
def test_sdpa_accepts_versioned_caches_and_input_views(check, name):
    run = check(
        f"sdpa:torch_kernels.py:{name}",
        "--where",
        "kv_len=1",
        "--property",
        "repeatable",
        "--cases",
        "40",
    )
    assert run.status == 0 and run.count_cases("passed") > 30


def test_flash_calls_all_three_entry_points(check):
    run = check("flash:flash_cpu", "--cases", "20")
    assert run.status == 0 and run.count_cases("passed") > 200
    for name in ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"):
        assert name in run.text


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("variant=0", "out["),
        ("variant=1 page_size>0", "out["),
        ("variant=2 page_size>0", "after the call, v["),
    ],
)
def test_flash_finds_a_fault_in_each_entry_point(check, where, message):
    run = check(
        "flash:faulty_flash.py:flash_attn_func", *ONLY_ORACLE, "--fail-fast", "--where", where
    )
    assert run.status == 1 and run.report["failures"][0]["message"].startswith(message)


def test_a_mistyped_kind_is_named(check):
    run = check("spda:torch_kernels.py:is_always_causal")
    assert run.status == 2 and "unknown kind 'spda'" in run.text


@pytest.mark.parametrize(
    ("name", "status"), [("computes_in_float32", 0), ("doubles_float64_outputs", 1)]
)
def test_init_excludes_float64_only_for_float32_arithmetic(tmp_path, name, status):
    kernels = Path(__file__).parent / "test_kernels/torch_kernels.py"
    command = [os.environ["ATTNCHECK"], "init", f"sdpa:{kernels}:{name}", *ONLY_ORACLE]
    command += ["--cases=60", "--jobs=1", "--python", sys.executable]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == status
    assert ("dtype!=f64" in (tmp_path / "attncheck.toml").read_text()) == (status == 0)
