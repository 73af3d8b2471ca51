import functools
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attncheck
from attncheck import command
from attncheck.arrays import DeviceArrays
from attncheck.library import get_install_prefix
from attncheck.oracle import OracleCall


def generate_inputs(dtype=torch.float32, kv_len=40):
    generator = torch.Generator().manual_seed(0)
    shapes = ((2, 4, 9, 16), (2, 2, kv_len, 16), (2, 2, kv_len, 8))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_assert_close_accepts_pytorch_and_rejects_one_wrong_key(dtype):
    q, k, v = generate_inputs(dtype)
    out = sdpa(q, k, v, is_causal=True, enable_gqa=True)
    attncheck.assert_close(out, q, k, v, is_causal=True, enable_gqa=True)
    with pytest.raises(AssertionError, match=r"out\[b=.* but should be"):
        attncheck.assert_close(out, q, k, v, window_right=1)


def test_reference_returns_the_array_type_of_its_inputs():
    q, k, v = generate_inputs()
    mask = torch.arange(40) % 3 > 0
    out, bound = attncheck.reference(q, k, v, mask, scale=0.5)
    expected = sdpa(q.double(), k.double(), v.double(), mask[None], scale=0.5, enable_gqa=True)
    torch.testing.assert_close(out, expected, atol=1e-13, rtol=0)
    assert 0 < bound.min() <= bound.max() < 1e-3
    reversed_inputs = [x.numpy()[::-1] for x in (q, k, v)]
    reversed_out = attncheck.reference(*reversed_inputs, mask=mask.numpy(), scale=0.5).out
    np.testing.assert_allclose(reversed_out[::-1], out.numpy(), atol=1e-13)


def test_mask_and_bias_combine_and_a_finite_fill_masks_keys():
    q, k, v = generate_inputs()
    mask, bias = torch.arange(40) < 30, torch.arange(9.0)[:, None] * torch.arange(40) / 99
    filled = bias.masked_fill(~mask, torch.finfo(torch.float32).min)
    out = sdpa(q, k, v, filled, enable_gqa=True)
    attncheck.assert_close(out, q, k, v, mask=mask, bias=bias)
    attncheck.assert_close(out, q, k, v, filled)


def test_failure_message_suggests_a_matching_declaration():
    q, k, v = generate_inputs()
    out = attncheck.reference(q, k, v, kv_end=[0, 40]).out.float()
    out[0] = torch.nan
    with pytest.raises(AssertionError, match='declares="empty_rows=nan"'):
        attncheck.assert_close(out, q, k, v, kv_end=[0, 40])
    attncheck.assert_close(out, q, k, v, kv_end=[0, 40], declares="empty_rows=nan")


def test_vacuous_comparison_raises():
    q, k, v = generate_inputs(torch.bfloat16)
    out = sdpa(q * 99, k * 99, v, enable_gqa=True)
    with pytest.raises(AssertionError, match="nothing was shown"):
        attncheck.assert_close(out, q * 99, k * 99, v, declares="precision=rounded_scores")


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"kv_end": [41, 1]}, "past the end"),
        ({"kv_begin": [-1, 1]}, "outside"),
        ({"kv_end": [1]}, "1 elements; expected 2"),
        ({"bias": torch.zeros(3, 40)}, "does not broadcast"),
        ({"mask": torch.zeros(9, 40)}, "mask must be boolean"),
        ({"bias": torch.full((1,), torch.nan)}, "not finite"),
        ({"dropout_p": 0.1}, "dropout_p"),
        ({"declares": "precision=low"}, "precision class"),
    ],
)
def test_invalid_argument_error_names_the_cause(options, expected_error):
    with pytest.raises((TypeError, ValueError), match=expected_error):
        attncheck.reference(*generate_inputs(), **options)


def test_check_raises_with_the_report_even_from_an_unguarded_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import attncheck\n"
        "def good(q, k, v): return attncheck.reference(q, k, v).out.astype(q.dtype)\n"
        "def bad(q, k, v): return 2 * good(q, k, v)\n"
        "print(attncheck.check(good, property='matches-oracle', cases=5, jobs=1))\n"
        "attncheck.check(bad, fail_fast=True, jobs=1)\n"
    )
    environment = {"PYTHONPATH": str(get_install_prefix() / "lib/attncheck/python")}
    process = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "PASS py:script.py:good" in process.stdout
    assert "CheckFailed" in process.stderr and "replay py:script.py:bad ac1:" in process.stderr


causal_sdpa = functools.partial(sdpa, is_causal=True)


def test_check_resolves_the_import_path_of_its_target():
    this_module = sys.modules[__name__]
    assert (
        command.find_specifier(sdpa, this_module)
        == "torch.nn.functional:scaled_dot_product_attention"
    )
    assert command.find_specifier(causal_sdpa, this_module).endswith("api_test.py:causal_sdpa")
    assert command.infer_kind(sdpa) == "sdpa"
    lock = threading.Lock()
    with pytest.raises(TypeError, match="must be picklable"):
        attncheck.check(lambda q, k, v: lock and v)
    with pytest.raises(attncheck.CheckError, match="--cases"):
        attncheck.check("naive", cases=0)


def test_check_takes_a_closure_and_a_partial(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def make_kernel(factor):
        def attend(q, k, v, depth=1):
            if depth > 0:
                return attend(q, k, v, depth - 1)
            return (factor * attncheck.reference(q, k, v).out).astype(q.dtype)

        return attend

    options = {"kind": "py", "property": "matches-oracle", "cases": 5, "jobs": 1}
    assert "PASS" in attncheck.check(functools.partial(make_kernel(1), depth=2), **options)
    assert not list(tmp_path.iterdir())
    with pytest.raises(attncheck.CheckFailed) as failure:
        attncheck.check(make_kernel(2), fail_fast=True, **options)
    assert subprocess.run(str(failure.value).splitlines()[-1].split()).returncode == 1


def describe_view(array, storage):
    tensor = OracleCall(*generate_inputs(), {}).make_tensor(array, "")
    tensor.storage, tensor.storage_bytes = storage.data_ptr(), storage.nbytes
    return tensor


def test_device_copy_preserves_strides_and_out_of_bounds_writes():
    storage = torch.arange(99.0)
    view = storage[3:].as_strided((1, 2, 3, 4), (0, 40, 2, 9))
    arrays = DeviceArrays("cpu")
    copy = arrays.make_view(describe_view(view, storage))
    assert torch.equal(copy, view) and copy.stride() == view.stride()
    copy.as_strided((1,), (1,), copy.storage_offset() - 1)[0] = -1
    assert storage[2] == 2
    arrays.end_call()
    assert storage[2] == -1
