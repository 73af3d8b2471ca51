"""FlashAttention 2's three entry points in plain PyTorch, for the CPU.

attncheck check flash:examples/python/flash_cpu.py
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class AttentionOptions:
    scale: float | None
    causal: bool
    window: tuple[int, int]
    softcap: float
    slopes: Tensor | None

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [..., position, head, dim]. Returns the output and the log-sum-exp."""
        group = q.shape[-2] // k.shape[-2]
        k, v = (x.float().repeat_interleave(group, dim=-2) for x in (k, v))
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = scale * torch.einsum("...qhd,...khd->...hqk", q.float(), k)
        q_len, kv_len = scores.shape[-2:]
        distance = torch.arange(kv_len) - torch.arange(kv_len - q_len, kv_len)[:, None]
        if self.softcap > 0:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if self.slopes is not None:
            scores -= self.slopes[..., None, None] * distance.abs()
        left, right = self.window[0], 0 if self.causal else self.window[1]
        hidden = (left >= 0) & (distance < -left) | (right >= 0) & (distance > right)
        scores.masked_fill_(hidden, -math.inf)
        empty = hidden.all(dim=-1)
        weights = scores.softmax(dim=-1).masked_fill(empty[:, None], 0)
        out = torch.einsum("...hqk,...khd->...qhd", weights, v)
        return out.to(q.dtype), scores.logsumexp(dim=-1).masked_fill(empty, math.inf)


def get_cache_index(
    cache: Tensor, block_table: Tensor | None, b: int, begin: int, end: int
) -> tuple[Tensor, Tensor]:
    """Returns the index into `cache` of slots [begin, end) of sequence `b`."""
    slots = torch.arange(begin, end)
    if block_table is None:
        return torch.full_like(slots, b), slots
    page_size = cache.shape[1]
    return block_table[b, slots // page_size].long(), slots % page_size


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    if dropout_p:
        raise NotImplementedError("dropout")
    out, lse = AttentionOptions(
        softmax_scale, causal, window_size, softcap, alibi_slopes
    ).compute_attention(q, k, v)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, None]:
    if dropout_p:
        raise NotImplementedError("dropout")
    options = AttentionOptions(softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, lse = torch.empty(q.shape, dtype=q.dtype), torch.empty(q.shape[1], q.shape[0])
    q_offsets, k_offsets = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    for b in range(len(q_offsets) - 1):
        # As in a GPU kernel's launch grid, max_seqlen_q and max_seqlen_k bound the reads.
        rows = slice(q_offsets[b], min(q_offsets[b + 1], q_offsets[b] + max_seqlen_q))
        length = min(k_offsets[b + 1] - k_offsets[b], max_seqlen_k)
        packed = slice(k_offsets[b], k_offsets[b] + length)
        keys = packed if block_table is None else get_cache_index(k, block_table, b, 0, length)
        out[rows], lse[:, rows] = options.compute_attention(q[rows], k[keys], v[keys])
    return (out, lse, None) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    options = AttentionOptions(softmax_scale, causal, window_size, softcap, alibi_slopes)
    batch, q_len, heads, _ = q.shape
    out, lse = torch.empty(q.shape, dtype=q.dtype), torch.empty(batch, heads, q_len)
    for b in range(batch):
        begin = 0 if cache_leftpad is None else int(cache_leftpad[b])
        end = k_cache.shape[1] if cache_seqlens is None else int(cache_seqlens[b])
        if k is not None and v is not None:
            new_slots = get_cache_index(k_cache, block_table, b, end, end + k.shape[1])
            k_cache[new_slots], v_cache[new_slots] = k[b], v[b]
            end += k.shape[1]
        keys = get_cache_index(k_cache, block_table, b, min(begin, end), end)
        out[b], lse[b] = options.compute_attention(q[b], k_cache[keys], v_cache[keys])
    return (out, lse) if return_softmax_lse else out
