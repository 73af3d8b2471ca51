"""A stand-in for vLLM's fork of FlashAttention."""

import math

import torch

import cpu_attention as cpu


def is_fa_version_supported(fa_version):
    return fa_version in (2, 3, 4)


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=None, softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False, block_table=None,
    return_softmax_lse=False, out=None, scheduler_metadata=None, q_descale=None, k_descale=None,
    v_descale=None, num_splits=0, output_scale=None, fa_version=2, s_aux=None,
):  # fmt: skip
    assert (cu_seqlens_k is None) != (seqused_k is None), "pass cu_seqlens_k or seqused_k"
    assert block_table is None or seqused_k is not None, "block_table needs seqused_k"
    assert fa_version == 2 or alibi_slopes is None, "only FA2 has ALiBi"
    cpu.check_flash_inputs(q, k, v)
    if fa_version == 2:
        if s_aux is not None or num_splits > 1:
            raise NotImplementedError("FA2 has no s_aux or num_splits")
        cpu.check(block_table is None or k.shape[1] % 16 == 0, "block size must be divisible by 16")
    if fa_version == 3 and s_aux is not None:
        cpu.check(s_aux.dtype == torch.bfloat16, "s_aux must have dtype bfloat16")
    out, lse = cpu.attend_packed(
        q, cpu.list_slices(cu_seqlens_q), k, v, (cu_seqlens_k, seqused_k, block_table),
        softmax_scale, causal, window_size or (-1, -1), softcap, slopes=alibi_slopes, sinks=s_aux,
        empty_lse=math.inf if fa_version == 2 else -math.inf,
    )  # fmt: skip
    return (out, lse) if return_softmax_lse else out
