"""Common parameters are passed as each kernel interprets them, so only faulty kernels fail."""

import pytest

OPTIONS = ("--property", "matches-oracle", "--cases", "80", "--fail-fast")


@pytest.mark.parametrize(
    ("name", "where", "interpretation"),
    [
        ("attend_with_positional_arguments", "", ""),
        ("attend_with_non_neutral_defaults", "", "`logit_cap` is off at None"),
        ("attend_with_dividing_scale", "", "`scale_factor` divides"),
        ("attend_with_mistral_window", "with_window=1", "own key and those to the left"),
        ("attend_with_symmetric_window", "with_window=1", "counts keys on each side, from 1"),
        ("attend_with_causal_window", "", "and hides later keys"),
        ("attend_with_total_width_window", "", "total width"),
        ("attend_with_pair_window", "with_window=1", "pair, unbounded at None"),
        ("attend_with_inverted_mask", "spelling=bool", "is boolean with True hidden, broadcast"),
        ("attend_with_additive_mask", "spelling=additive", "`attention_mask` is additive"),
        ("attend_with_required_key_mask", "", "True visible, as [batch,kv_len]"),
        (
            "attend_with_two_masks",
            "spelling!=flags",
            "`key_padding_mask` is boolean with True hidden",
        ),
        ("attend_with_restricted_shapes", "with_window=1", "own key and those to the left"),
        ("rejects_tuning_values", "num_splits>0 tuning>0", "default tuning, after a refusal"),
        ("wraps_required_parameters", "causal=1 with_scale=1", ""),
    ],
)
def test_correct_kernel_passes_under_its_interpretation(check, name, where, interpretation):
    run = check(f"py:named_kernels.py:{name}", *OPTIONS, *(["--where", where] if where else []))
    assert (
        run.status == 0 and run.count_cases("passed") > 60 and run.count_cases("unsupported") == 0
    )
    assert interpretation in run.text and "assumed" not in run.text


@pytest.mark.parametrize(
    ("backend", "expected_field"),
    [
        ("sdpa:ignores_causal", "causal=1"),
        ("py:ignores_camel_case_flag", "causal=1"),
        ("py:ignores_scale", "scale="),
        ("py:ignores_window", "window_"),
        ("py:ignores_mask", "spelling="),
        ("py:ignores_additive_mask", "spelling=additive"),
        ("py:ignores_softcap", "softcap="),
        ("py:widens_long_windows", "window_left=4"),
        ("py:wraps_ignored_flag", "causal=1"),
        ("py:misinterprets_causal_flag", "causal=1"),
        ("py:forces_discarded_flag", "causal=1"),
        ("flash:drops_split_tail", "num_splits="),
        ("py:fails_on_empty_split", "num_splits="),
        ("py:miscomputes_small_tiles", "tuning="),
        ("py:miscomputes_deterministic_mode", "tuning="),
        ("sdpa:declares_float32_masks", "mask_dtype=f32"),
    ],
)
def test_faulty_kernel_fails_on_the_argument(check, backend, expected_field):
    run = check(backend.replace(":", ":named_kernels.py:"), *OPTIONS[:2], "--fail-fast")
    assert run.status == 1 and expected_field in run.report["failures"][0]["token"]


def test_discarded_keywords_are_reported_as_unpassed(check):
    run = check("sdpa:named_kernels.py:discards_keywords", *OPTIONS)
    assert run.status == 0 and "does not take: mixed_dtypes causal" in run.text
    assert run.report["unpassed_parameters"] == [
        "tensor_layout",
        "**kwargs(attn_mask,dropout_p,is_causal,enable_gqa)",
    ]


def test_sdpa_passes_only_documented_mask_dtypes(check):
    where = "dtype=f16,bf16,f64 spelling=additive"
    run = check("sdpa:named_kernels.py:accepts_documented_mask_dtypes", *OPTIONS, "--where", where)
    assert run.status == 0 and run.count_cases("passed") > 60


def test_flash_supports_the_signatures_of_release_4(check):
    run = check("flash:flash_release_4.py", *OPTIONS, "--where", "lse=1 with_window=1")
    assert run.status == 0 and run.count_cases("passed") > 60
    assert "flash_attn_varlen_func" in run.text


def test_flash_finds_the_keywords_of_wrapped_entry_points(check):
    run = check("flash:wrapped_flash.py", *OPTIONS, "--where", "page_size=16,256 causal=1")
    assert run.status == 0 and run.count_cases("passed") > 10
    assert "multiple of 256" in run.text and run.count_cases("unsupported") > 0


def test_exception_shows_the_tuning_values(check, tmp_path):
    (tmp_path / "tiled.py").write_text("def f(q, k, v, block_m=2): return v[0] / (1 // block_m)")
    run = check(f"py:{tmp_path}/tiled.py:f", *OPTIONS, "--where", "tuning=2")
    assert run.status == 1 and "called with block_m=4" in run.text
