"""A tiled Triton kernel with an online softmax. Without a GPU it runs in Triton's interpreter.

TRITON_INTERPRET=1 attncheck check py:examples/python/triton_attention.py:attention
attncheck check py:examples/python/triton_attention.py:attention --device cuda
"""

# Triton interprets a kernel's annotations as its own types, so the kernel has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

import attncheck

TILE = 32


@triton.jit
def compute_attention_tile(
    q, k, v, out, q_strides, k_strides, v_strides, out_strides, kv_ends, scale, group, q_len,
    head_dim, CAUSAL: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first, h, b = (
        tl.program_id(0) * TILE,
        tl.program_id(1).to(tl.int64),
        tl.program_id(2).to(tl.int64),
    )
    i = first + tl.arange(0, TILE).to(tl.int64)[:, None]
    d = tl.arange(0, WIDTH)[None, :]
    q += b * q_strides[0] + h * q_strides[1] + d
    k += b * k_strides[0] + h // group * k_strides[1] + d
    v += b * v_strides[0] + h // group * v_strides[1] + d
    out += b * out_strides[0] + h * out_strides[1] + d
    real_queries = (i < q_len) & (d < head_dim)
    queries = tl.load(q + i * q_strides[2], real_queries, 0)
    end = tl.load(kv_ends + b)
    position = i + end - q_len
    if CAUSAL:
        end = tl.minimum(end, first + TILE + end - q_len)

    row_max = tl.full((TILE, 1), -float("inf"), tl.float32)
    row_sum = tl.zeros((TILE, 1), tl.float32)
    accumulator = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, end, TILE):
        j = start + tl.arange(0, TILE).to(tl.int64)
        real_keys = (j[:, None] < end) & (d < head_dim)
        keys = tl.load(k + j[:, None] * k_strides[2], real_keys, 0)
        values = tl.load(v + j[:, None] * v_strides[2], real_keys, 0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        visible = j[None, :] < end
        if CAUSAL:
            visible = visible & (j[None, :] <= position)
        scores = tl.where(visible, scores, -float("inf"))
        new_row_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
        # Avoid -inf - -inf in a row with no visible key so far.
        shift = tl.where(new_row_max == -float("inf"), 0.0, new_row_max)
        weights, rescale = tl.exp(scores - shift), tl.exp(row_max - shift)
        row_sum = row_sum * rescale + tl.sum(weights, 1, keep_dims=True)
        accumulator = tl.dot(
            weights.to(values.dtype), values, accumulator * rescale, input_precision="ieee"
        )
        row_max = new_row_max
    tl.store(
        out + i * out_strides[2], accumulator / tl.where(row_sum == 0, 1.0, row_sum), real_queries
    )


@attncheck.backend(
    takes="groups bottom_right -top_left -inner_strides -v_dim",
    # The interpreter computes with NumPy, which has no bfloat16, and takes a millisecond a tile.
    supports="dtype=f32,f16 head_dim<=128 batch<=8 heads<=8 q_len<=200 kv_len<=600",
    version=f"Triton {triton.__version__}",
    effort=0.02,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    scale: float,
    causal: bool = False,
    kv_end: Tensor | None = None,
) -> None:
    batch, heads, q_len, head_dim = q.shape
    if kv_end is None:
        kv_end = torch.full((batch,), k.shape[2], dtype=torch.int32, device=q.device)
    tensors = (q, k, v, out)
    compute_attention_tile[triton.cdiv(q_len, TILE), heads, batch](
        *tensors,
        *(x.stride() for x in tensors),
        kv_end,
        scale,
        heads // k.shape[1],
        q_len,
        head_dim,
        CAUSAL=causal,
        TILE=TILE,
        WIDTH=max(16, triton.next_power_of_2(head_dim)),
    )
