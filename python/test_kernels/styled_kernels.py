"""Correct kernels in common styles. Setting FAULT, or ATTNCHECK_TEST_FAULT, injects a fault."""

import math
import os

import numpy as np
import torch

FAULT = os.environ.get("ATTNCHECK_TEST_FAULT", "")


def widen(x):
    return x if x.dtype == torch.float64 else x.float()


def attend(q, k, v, scale=None, hidden=None, bias=None):
    """Returns (out, lse, weights) over the last two axes, in float32 or float64."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = widen(q) @ widen(k).transpose(-1, -2) * (1 if FAULT == "scale" else scale)
    if bias is not None and FAULT != "mask":
        scores = scores + bias
    if hidden is not None and FAULT != "mask":
        scores = scores.masked_fill(hidden, -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)  # Otherwise an empty row's gradients are NaN.
    weights = scores.softmax(-1).masked_fill(is_empty, 0)
    return (
        weights @ widen(v),
        scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf),
        weights,
    )


def make_causal_mask(q_len, kv_len, offset=0):
    return torch.ones(q_len, kv_len, dtype=torch.bool).triu(offset + 1 + (FAULT == "diagonal"))


def repeat_heads(x, heads, axis):
    count = heads // x.shape[axis]
    if FAULT == "groups":
        return torch.cat([x] * count, axis)
    return x.repeat_interleave(count, axis)


def position_major(q, k, v, causal=False, sm_scale=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (repeat_heads(x, q.shape[1], 1) for x in (k, v))
    q_len, kv_len = q.shape[2], k.shape[2]
    hidden = make_causal_mask(q_len, kv_len, kv_len - q_len) if causal else None
    return attend(q, k, v, sm_scale, hidden)[0].transpose(1, 2).to(q.dtype)


def tiled(q, k, v, causal, sm_scale, BLOCK_N=64):
    """Online softmax with stated limits. Also returns a base-2 log-sum-exp."""
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[-1] in (16, 32, 64, 128)
    assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
    batch, heads, q_len, _ = q.shape
    kv_len = k.shape[2]
    maximum = torch.full((batch, heads, q_len, 1), -math.inf)
    total = torch.zeros_like(maximum)
    accumulator = torch.zeros(q.shape)
    end = max(BLOCK_N, kv_len - kv_len % BLOCK_N) if FAULT == "tail" else kv_len
    for start in range(0, end, BLOCK_N):
        keys = slice(start, start + BLOCK_N)
        scores = q.float() @ k[:, :, keys].float().transpose(2, 3) * sm_scale
        if causal:
            scores.masked_fill_(make_causal_mask(q_len, scores.shape[3], -start), -math.inf)
        new_maximum = torch.maximum(maximum, scores.amax(3, keepdim=True))
        correction = 1 if FAULT == "rescale" else (maximum - new_maximum).exp()
        weights = (scores - new_maximum).exp()
        total = total * correction + weights.sum(3, keepdim=True)
        accumulator = accumulator * correction + weights @ v[:, :, keys].float()
        maximum = new_maximum
    lse = (maximum.double() + total.double().log()).squeeze(3) / math.log(2)
    return (accumulator / total).to(q.dtype), lse.float()


class SelfAttention(torch.nn.Module):
    """Always causal, with a square mask."""

    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout(0.1)

    def forward(self, q, k, v):
        _, _, length, _ = q.shape
        return self.dropout(attend(q, k, v, hidden=make_causal_mask(length, length))[0]).to(q.dtype)


def single_head_numpy(Q, K, V, mask=None):
    dtype = np.promote_types(Q.dtype, np.float32)
    scores = np.dot(Q.astype(dtype), K.astype(dtype).T)
    scores = scores / (1 if FAULT == "scale" else np.sqrt(Q.shape[1]))
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    maximum = scores.max(axis=1, keepdims=True)
    weights = np.exp(scores - np.where(maximum == -np.inf, 0, maximum))
    total = weights.sum(axis=1, keepdims=True)
    return weights / np.where(total == 0, 1, total) @ V.astype(dtype)


def batched_with_weights(query, key, value, mask=None):
    """[batch, length, size], with True for a hidden key."""
    assert query.dim() == 3
    out, _, weights = attend(query, key, value, hidden=mask)
    return out.to(query.dtype), weights.to(query.dtype)


def merged_heads(q, k, v, num_heads, key_padding_mask=None):
    batch, q_len, _ = q.shape
    q, k, v = (x.reshape(batch, x.shape[1], num_heads, -1).transpose(1, 2) for x in (q, k, v))
    hidden = None if key_padding_mask is None else key_padding_mask[:, None, None, :]
    return attend(q, k, v, hidden=hidden)[0].transpose(1, 2).reshape(batch, q_len, -1).to(q.dtype)


def packed_qkv(qkv, causal=False, softmax_scale=None):
    return position_major(*qkv.unbind(2), causal, softmax_scale)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False):
    out = q.new_empty(*q.shape[:2], v.shape[2])
    for b in range(len(cu_seqlens_q) - 1):
        queries = slice(*cu_seqlens_q[b : b + 2].tolist())
        keys = slice(*cu_seqlens_k[b : b + 2].tolist())
        out[queries] = position_major(q[None, queries], k[None, keys], v[None, keys], causal)[0]
    return out


def shared_offsets(q, k, v, cu_seqlens, causal=False):
    return varlen(q, k, v, cu_seqlens, cu_seqlens, 0, 0, causal)


def paged_decode(q, k_cache, v_cache, block_table, context_lens, scale):
    batch, _, _ = q.shape
    page_size = k_cache.shape[1]
    rows = []
    for b in range(batch):
        length = int(context_lens[b])
        pages = block_table[b, : -(-length // page_size)].long()
        if FAULT == "pages":
            pages = pages.sort().values
        k, v = (cache[pages].flatten(0, 1)[None, :length] for cache in (k_cache, v_cache))
        rows.append(position_major(q[b][None, None], k, v, sm_scale=scale)[0, 0])
    return torch.stack(rows)


def output_buffer(out, q, kv, window_size=0):
    """[length, heads, size], always causal, with K and V joined along the last axis."""
    k, v = kv.transpose(0, 1).chunk(2, dim=2)
    q_len, kv_len = q.shape[0], k.shape[1]
    hidden = make_causal_mask(q_len, kv_len)
    if window_size:
        hidden |= torch.ones_like(hidden).tril(-window_size)
    out.copy_(attend(q.permute(1, 0, 2), k, v, hidden=hidden)[0].transpose(0, 1))


def eager_attention_forward(
    module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs
):
    heads = key.shape[1] * module.num_key_value_groups
    key, value = (repeat_heads(x, heads, 1) for x in (key, value))
    bias = None if attention_mask is None else attention_mask.to(widen(query).dtype)
    out, _, weights = attend(query, key, value, scaling, bias=bias)
    return out.transpose(1, 2).contiguous().to(query.dtype), weights.to(query.dtype)


class AutogradAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, mask, is_causal):
        """The mask is required, [batch, kv_len], and 1 for a real key."""
        hidden = mask[:, None, None, :] == 0
        if is_causal:
            hidden = hidden | make_causal_mask(q.shape[2], k.shape[2])
        return attend(q, k, v, hidden=hidden)[0].to(q.dtype)
