"""Correct kernels with less common results and page tables. They share styled_kernels' faults."""

import dataclasses
import math

import numpy as np
import styled_kernels
import torch
from styled_kernels import attend, make_causal_mask, position_major


def fills_buffers(Q, K, V, Out, lse, sm_scale, IS_CAUSAL):
    """A launcher over [batch, length, heads, size], whose log-sum-exp is [batch, length, heads]."""
    hidden = make_causal_mask(Q.shape[1], K.shape[1]) if IS_CAUSAL else None
    out, row_lse, _ = attend(*(x.transpose(1, 2) for x in (Q, K, V)), sm_scale, hidden)
    Out.copy_(out.transpose(1, 2))
    lse.view(-1)[:] = row_lse.transpose(1, 2).flatten()


def returns_dictionary(query, key, value, *, keep_mask=None):
    out, lse, weights = attend(query, key, value, hidden=None if keep_mask is None else ~keep_mask)
    return {"probs": weights.to(query.dtype), "lse": lse, "context": out.to(query.dtype)}


@dataclasses.dataclass
class AttentionResult:
    hidden_states: torch.Tensor
    key_count: int


def returns_dataclass(q, k, v, q_lens, kv_lens):
    """Zeroes the pad rows of a right-padded batch."""
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    for b, (q_len, kv_len) in enumerate(zip(q_lens.tolist(), kv_lens.tolist(), strict=True)):
        out[b, :, :q_len] = attend(q[b, :, :q_len], k[b, :, :kv_len], v[b, :, :kv_len])[0]
    return AttentionResult(out, k.shape[2])


def select_pages(indptr, indices, b):
    pages = indices[indptr[b] : indptr[b + 1]].long()
    return pages.sort().values if styled_kernels.FAULT == "pages" else pages


def csr_prefill(q, kv_cache, qo_indptr, kv_indptr, kv_indices, kv_last_page_len, causal=True):
    """The cache is [pages, 2, page_size, heads, size]."""
    out = torch.empty_like(q)
    for b, last_length in enumerate(kv_last_page_len.tolist()):
        pages = kv_cache[select_pages(kv_indptr, kv_indices, b)]
        length = (len(pages) - 1) * kv_cache.shape[2] + last_length
        k, v = (pages[:, i].flatten(0, 1)[None, :length] for i in range(2))
        rows = slice(qo_indptr[b], qo_indptr[b + 1])
        out[rows] = position_major(q[None, rows], k, v, causal)[0]
    return out


def token_pool_decode(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, sm_scale):
    """The pool is [slots, heads, size], and each index is one key."""
    for b in range(len(q)):
        slots = select_pages(kv_indptr, kv_indices, b)
        k, v = k_buffer[slots][None], v_buffer[slots][None]
        o[b] = position_major(q[b][None, None], k, v, sm_scale=sm_scale)[0, 0]


def numpy_with_statistics(q, k, v, block_size=32):
    """Returns the running maximum and sum before the output, for one head."""
    scale = 1 if styled_kernels.FAULT == "scale" else 1 / math.sqrt(q.shape[1])
    maximum, total = np.full(len(q), -np.inf), np.zeros(len(q))
    out = np.zeros((len(q), v.shape[1]))
    for start in range(0, len(k), block_size):
        scores = q.astype("f8") @ k[start : start + block_size].astype("f8").T * scale
        maximum, previous = np.maximum(maximum, scores.max(1)), maximum
        weights, correction = np.exp(scores - maximum[:, None]), np.exp(previous - maximum)
        total = total * correction + weights.sum(1)
        out = out * correction[:, None] + weights @ v[start : start + block_size].astype("f8")
    return maximum, total, (out / total[:, None]).astype(q.dtype)
