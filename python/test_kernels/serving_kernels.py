"""Hand-written kernels for serving. ATTNCHECK_TEST_FAULT injects a fault."""

import os

import torch
from styled_kernels import attend, repeat_heads

import attncheck

FAULT = os.environ.get("ATTNCHECK_TEST_FAULT", "")
FLOAT32 = attncheck.backend(supports="dtype!=f64")


def attend_grouped(q, k, v, hidden=None):
    k, v = (repeat_heads(x, q.shape[1], 1) for x in (k, v))
    return attend(q, k, v, hidden=hidden)[0]


@FLOAT32
def scales_for_tensor(q, k, v, k_scale=1.0, v_scale=1.0):
    k_scale = k_scale * k_scale if FAULT == "descale" else k_scale
    return attend_grouped(q, k.float() * k_scale, v.float() * v_scale).to(q.dtype)


@FLOAT32
def int8_scales_for_token(q, k_cache, v_cache, k_scales, v_scales):
    """The inputs are [batch, length, heads, size], and the scales [batch, length, heads]."""
    assert k_cache.dtype == torch.int8
    v_scales = v_scales[:, :1] if FAULT == "descale" else v_scales
    k, v = k_cache * k_scales[..., None], v_cache * v_scales[..., None]
    return attend_grouped(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).to(q.dtype)


@FLOAT32
def full_fp8(q, k, v, q_descale=None, k_descale=None, v_descale=None):
    if q.dtype != torch.float8_e4m3fn:
        assert k.dtype == q.dtype and q.dtype.itemsize > 1
        return attend_grouped(q, k, v).to(q.dtype)
    k_descale = k_descale.flip(1) if FAULT == "descale" else k_descale
    descales = repeat_heads(q_descale, q.shape[1], 1), k_descale, v_descale
    inputs = (x.float() * d[:, :, None, None] for x, d in zip((q, k, v), descales, strict=True))
    return attend_grouped(*inputs).bfloat16()


@FLOAT32
def top_k(q, k, v, indices):
    """`indices` is [batch, kv_heads, q_len, top_k]."""
    kv_len = k.shape[2]
    indices = indices.long().where(indices >= 0, 0 if FAULT == "indices" else kv_len)
    hidden = torch.ones(*indices.shape[:3], kv_len + 1, dtype=torch.bool).scatter(3, indices, False)
    return attend_grouped(q, k, v, repeat_heads(hidden[..., :-1], q.shape[1], 1)).to(q.dtype)


@FLOAT32
def unused_parameters(q, k, v, sm_scale=None, qv=None, k_descale=None, v_descale=None):
    return attend(q, k, v, sm_scale)[0].to(q.dtype)


@attncheck.backend(arrays="torch", supports="dtype=f32", takes="mixed_formats")
def spec_arguments(
    q, k, v, *, scale, k_descale=None, v_descale=None, qv=None, block_mask=None, q_block=0,
    kv_block=0,
):  # fmt: skip
    k, v = (x.float() * (1 if d is None else d) for x, d in ((k, k_descale), (v, v_descale)))
    bias = None if qv is None else qv @ v.mT * scale
    hidden = None
    if block_mask is not None:
        rows, columns = torch.arange(q.shape[2]) // q_block, torch.arange(k.shape[2]) // kv_block
        hidden = ~block_mask[:, :, rows[:, None], columns]
    return attend(q, k, v, scale, hidden, bias)[0]
