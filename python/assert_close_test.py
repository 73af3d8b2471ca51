"""Vacuous-row detection and declaration suggestions in assert_close."""

import math
import re

import pytest
import torch

import attncheck

ROUNDED_SCORES = "precision=rounded_scores"


def generate_inputs(dtype, q_len=9, kv_len=9, v_dim=64, head_dim=64):
    generator = torch.Generator().manual_seed(0)
    shapes = ((1, 1, q_len, head_dim), (1, 1, kv_len, head_dim), (1, 1, kv_len, v_dim))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def compute_exact_output(q, k, v, **options):
    return attncheck.reference(q, k, v, **options).out.to(q.dtype)


def get_suggestion(out, *inputs, **options):
    with pytest.raises(AssertionError, match="but should be") as failure:
        attncheck.assert_close(out, *inputs, **options)
    match = re.search('declares="(.*)"', str(failure.value))
    return match and match[1]


def attend_with_rounded_scores(q, k, v):
    scores = (q.float() @ k.float().mT / math.sqrt(q.shape[-1])).to(q.dtype)
    return (scores.float().softmax(-1) @ v.float()).to(q.dtype)


def test_vacuous_rows_raise_despite_pad_rows():
    q, k, v = generate_inputs(torch.bfloat16)
    with pytest.raises(AssertionError, match=r"nothing was shown.* 4 of 9 rows"):
        attncheck.assert_close(0 * q, q * 200, k * 200, v, q_end=[4], declares=ROUNDED_SCORES)


def test_one_vacuous_row_raises_despite_informative_rows():
    q, k, v = generate_inputs(torch.bfloat16)
    q[0, 0, 7] *= 200
    out = compute_exact_output(q, k, v)
    out[0, 0, 7] = 0
    with pytest.raises(AssertionError, match=r"nothing was shown.* 1 of 9 rows.*q=7"):
        attncheck.assert_close(out, q, k, v, declares=ROUNDED_SCORES)


def test_call_with_only_empty_rows_is_checked():
    q, k, v = generate_inputs(torch.bfloat16)
    attncheck.assert_close(0 * q, q, k, v, kv_end=[0])
    assert get_suggestion(q, q, k, v, kv_end=[0]) is None


def test_row_whose_values_cancel_is_not_vacuous():
    q, k, v = generate_inputs(torch.bfloat16, q_len=500, kv_len=40, v_dim=1)
    exact, bound = attncheck.reference(q, k, v)
    assert (exact.abs() < bound).any()
    attncheck.assert_close(exact.bfloat16(), q, k, v)


def test_row_fully_masked_by_a_finite_fill_is_not_compared():
    q, k, v = generate_inputs(torch.float32)
    bias = torch.zeros(9, 9)
    bias[:2] = torch.finfo(torch.float32).min
    attncheck.assert_close((q @ k.mT / 8 + bias).softmax(-1) @ v, q, k, v, bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kv_len", [16, 300, 4096])
@pytest.mark.parametrize("q_scale", [1, 3])
def test_no_precision_class_is_suggested_for_an_incorrect_output(dtype, kv_len, q_scale):
    q, k, v = generate_inputs(dtype, kv_len=kv_len)
    q *= q_scale
    error = 0.05 if dtype == torch.bfloat16 else 0.01
    assert get_suggestion(compute_exact_output(q, k, v) * (1 - 2 * error), q, k, v) is None
    assert get_suggestion(compute_exact_output(q, k, v, scale=(1 + error) / 8), q, k, v) is None


def test_tf32_is_suggested_for_float32_inputs():
    q, k, v = generate_inputs(torch.float32)
    out = compute_exact_output(*(x.half().float() for x in (q, k, v)))
    assert get_suggestion(out, q, k, v) == "precision=tf32"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_suggestion_keeps_the_earlier_declarations_and_passes(dtype):
    q, k, v = generate_inputs(dtype, q_len=64, kv_len=16, head_dim=2)
    q, k = q / 8 + 3, k / 4 + 2
    out = attend_with_rounded_scores(q, k, v)
    out[0, 0, 0] = math.nan
    mask = (torch.arange(64) > 0)[:, None]
    suggestion = get_suggestion(out, q, k, v, mask, declares="empty_rows=nan")
    assert suggestion in ("empty_rows=nan precision=rounded_q", f"empty_rows=nan {ROUNDED_SCORES}")
    attncheck.assert_close(out, q, k, v, mask, declares=suggestion)


def test_suggested_class_is_added_to_the_declared_classes():
    q, k, v = generate_inputs(torch.float16)
    bias = 30 + q[0, 0, :, :9].float() / 7
    out = (bias.half().float().softmax(-1) @ v.float()).half()
    suggestion = get_suggestion(out, 0 * q, k, v, bias, declares="precision=rounded_q")
    assert suggestion == "precision=rounded_q,rounded_scores"
    attncheck.assert_close(out, 0 * q, k, v, bias, declares=suggestion)


def get_message(out, *inputs, **options):
    with pytest.raises(AssertionError) as failure:
        attncheck.assert_close(out, *inputs, **options)
    return str(failure.value)


def test_failure_has_a_cause_and_the_weights():
    q, k, v = generate_inputs(torch.bfloat16, q_len=300, kv_len=300)
    message = get_message(compute_exact_output(q, k, v, window_right=1), q, k, v, is_causal=True)
    assert "cause: the causal mask is off by one: a query sees the next key" in message
    assert re.search(r"\nq0 +1\.0000 +\. .*\| +0\.\d+\* +0\.\d+\*", message)


def test_one_wrong_weight_is_located_without_a_known_cause():
    q, k, v = generate_inputs(torch.float32, q_len=40, kv_len=200)
    mask = torch.ones(40, 200, dtype=torch.bool)
    mask[17, 93] = False
    message = get_message(compute_exact_output(q, k, v, mask=mask), q, k, v)
    assert "1 of 40 rows" in message and "cause" not in message
    assert re.search(r"k93 .*\nq17 ", message)


def test_nan_in_an_empty_row_is_explained():
    q, k, v = generate_inputs(torch.float32)
    mask = (torch.arange(9) != 4)[:, None]
    out = (q @ k.mT / 8).masked_fill(~mask, -math.inf).softmax(-1) @ v
    assert "cause: query 4 of sequence 0 sees no key" in get_message(out, q, k, v, mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_judged(dtype):
    q, k, v = (x.requires_grad_() for x in generate_inputs(dtype, q_len=30, kv_len=30))
    dout = generate_inputs(dtype, q_len=31)[0][:, :, 1:]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    attncheck.assert_close(out, q, k, v, is_causal=True, dout=dout)
    assert q.grad is None
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout)
    attncheck.assert_close(out, q, k, v, is_causal=True, dout=dout, dk=dk)
    message = get_message(out, q, k, v, is_causal=True, dout=dout, dq=dq, dk=0 * dk, dv=dv)
    assert message.startswith("dk[")
    with pytest.raises(ValueError, match="dq needs dout"):
        attncheck.assert_close(out, q, k, v, is_causal=True, dq=dq)


def test_gradient_of_a_broadcast_bias_is_judged():
    q, k, v = (x.expand(2, 3, -1, -1) for x in generate_inputs(torch.float32))
    bias = q[0, 0, :, :9].clone().requires_grad_()
    out = (q @ k.mT / 8 + bias).softmax(-1) @ v
    attncheck.assert_close(out, q, k, v, bias, dout=v)
    (dmask,) = torch.autograd.grad(out, bias, v)
    assert get_message(out, q, k, v, bias, dout=v, dmask=dmask / 6).startswith("dmask[")


def test_gradient_failure_has_a_cause():
    q, k, v = (x.requires_grad_() for x in generate_inputs(torch.float32, q_len=30, kv_len=30))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    (dq,) = torch.autograd.grad(out, q, v)
    assert re.search(r"cause: .*\(dq\).*scale", get_message(out, q, k, v, dout=v, dq=8 * dq))
