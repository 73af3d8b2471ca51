"""Wraps the example's kernels in FlashAttention 4's signatures."""

import flash_cpu
import torch

import attncheck


def convert_window(window_size):
    assert -1 not in window_size, "an unbounded side is None"
    return tuple(-1 if side is None else side for side in window_size)


@attncheck.backend(declares="empty_lse=+inf")
def flash_attn_func(q, k, v, causal=False, window_size=(None, None), return_lse=False):
    out, lse, _ = flash_cpu.flash_attn_func(
        q, k, v, causal=causal, window_size=convert_window(window_size), return_attn_probs=True
    )
    return out, lse if return_lse else None


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    seqused_k=None, page_table=None, window_size=(None, None), return_lse=False,
):  # fmt: skip
    if page_table is not None:
        assert cu_seqlens_k is None, "page_table excludes cu_seqlens_k"
        cu_seqlens_k = torch.nn.functional.pad(seqused_k.cumsum(0), (1, 0))
    out, lse, _ = flash_cpu.flash_attn_varlen_func(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        window_size=convert_window(window_size),
        return_attn_probs=True,
        block_table=page_table,
    )
    return out, lse if return_lse else None
