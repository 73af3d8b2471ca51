"""The kernel of triton_attention.py with a backward pass, as a torch.autograd.Function.

TRITON_INTERPRET=1 attncheck check examples/python/triton_training.py:attention
"""

# Triton interprets a kernel's annotations as its own types, so the kernel has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc, no-untyped-call"

import torch
import triton
import triton.language as tl
import triton_attention
from torch import Tensor
from triton_attention import TILE

import attncheck


@triton.jit
def compute_scores(queries, keys, i, j, q_len, kv_len, scale, CAUSAL: tl.constexpr):
    visible = (j[None, :] < kv_len) & (i[:, None] < q_len)
    if CAUSAL:
        visible = visible & (j[None, :] <= i[:, None] + kv_len - q_len)
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def compute_gradient_tile(
    q, k, v, out, dout, dq, dk, dv, scale, group, q_len, kv_len, head_dim,
    CAUSAL: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Handles one tile of queries. Tensors are contiguous, and gradients start as float32 zeros."""
    head = tl.program_id(1).to(tl.int64)
    i, d = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    rows, real_rows = (
        (head * q_len + i[:, None]) * head_dim + d,
        (i[:, None] < q_len) & (d < head_dim),
    )
    queries, gradients = tl.load(q + rows, real_rows, 0), tl.load(dout + rows, real_rows, 0)
    outputs = tl.load(out + rows, real_rows, 0).to(tl.float32)
    delta = tl.sum(outputs * gradients.to(tl.float32), 1, keep_dims=True)

    # The forward pass saves no statistics, so the first loop recomputes them.
    row_max = tl.full((TILE, 1), -3e38, tl.float32)
    row_sum = tl.zeros((TILE, 1), tl.float32)
    for start in range(0, kv_len, TILE):
        j = start + tl.arange(0, TILE)
        slots = (head // group * kv_len + j[:, None]) * head_dim + d
        keys = tl.load(k + slots, (j[:, None] < kv_len) & (d < head_dim), 0)
        scores = compute_scores(queries, keys, i, j, q_len, kv_len, scale, CAUSAL)
        new_row_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
        row_sum *= tl.exp(row_max - new_row_max)
        row_sum += tl.sum(tl.exp(scores - new_row_max), 1, keep_dims=True)
        row_max = new_row_max

    accumulator = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, kv_len, TILE):
        j = start + tl.arange(0, TILE)
        slots = (head // group * kv_len + j[:, None]) * head_dim + d
        real_slots = (j[:, None] < kv_len) & (d < head_dim)
        keys, values = tl.load(k + slots, real_slots, 0), tl.load(v + slots, real_slots, 0)
        scores = compute_scores(queries, keys, i, j, q_len, kv_len, scale, CAUSAL)
        weights = tl.exp(scores - row_max) / tl.where(row_sum == 0, 1.0, row_sum)
        weight_gradients = tl.dot(gradients, tl.trans(values), input_precision="ieee")
        score_gradients = (weights * (weight_gradients - delta)).to(keys.dtype)
        accumulator = tl.dot(score_gradients, keys, accumulator, input_precision="ieee")
        key_gradients = tl.dot(tl.trans(score_gradients), queries, input_precision="ieee")
        value_gradients = tl.dot(
            tl.trans(weights.to(keys.dtype)), gradients, input_precision="ieee"
        )
        tl.atomic_add(dk + slots, key_gradients * scale, real_slots)
        tl.atomic_add(dv + slots, value_gradients, real_slots)
    tl.store(dq + rows, accumulator * scale, real_rows)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, scale):
        q, k, v = (x.contiguous() for x in (q, k, v))
        out = torch.empty_like(q)
        triton_attention.attention(q, k, v, out=out, scale=scale, causal=causal)
        ctx.save_for_backward(q, k, v, out)
        ctx.causal, ctx.scale = causal, scale
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, out = ctx.saved_tensors
        batch, heads, q_len, head_dim = q.shape
        gradients = [torch.zeros(x.shape, device=x.device) for x in (q, k, v)]
        compute_gradient_tile[triton.cdiv(q_len, TILE), batch * heads](
            q, k, v, out, dout.contiguous(), *gradients, ctx.scale, heads // k.shape[1], q_len,
            k.shape[2], head_dim, ctx.causal, TILE, max(16, triton.next_power_of_2(head_dim)),
        )  # fmt: skip
        return *(gradient.to(q.dtype) for gradient in gradients), None, None


@attncheck.backend(
    # The interpreter computes with NumPy, which has no bfloat16, and takes a millisecond a tile.
    supports="dtype=f32,f16 head_dim<=128 v_dim=head_dim batch<=2 heads<=4 q_len<=70 kv_len<=130",
    declares="unrepeatable=dk,dv",
    effort=0.02,
)
def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, sm_scale: float) -> Tensor:
    out: Tensor = Attention.apply(q, k, v, causal, sm_scale)
    return out
