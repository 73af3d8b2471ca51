"""A stand-in for vLLM's Triton kernel."""

import torch  # noqa: F401

import cpu_attention as cpu


def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
    window_size, block_table, softcap, q_descale, k_descale, v_descale, alibi_slopes=None,
    output_scale=None, qq_bias=None, sinks=None, chunk_lookback=-1,
):  # fmt: skip
    out[...], _ = cpu.attend_packed(
        q, cpu.list_slices(cu_seqlens_q), k, v, (None, seqused_k, block_table), softmax_scale,
        causal, (window_size[0], -1), softcap * (softcap > 0), slopes=alibi_slopes, sinks=sinks,
        descales=(q_descale, k_descale, v_descale),
    )  # fmt: skip
