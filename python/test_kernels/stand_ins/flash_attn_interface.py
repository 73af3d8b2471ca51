"""A stand-in for FlashAttention 3."""

import math

import torch  # noqa: F401

import cpu_attention as cpu


def check_inputs(q, k, v, qv):
    cpu.check_flash_inputs(q, k, v, takes_fp8=True)
    d, dv = q.shape[-1], v.shape[-1]
    is_supported = d == dv or (128 < d <= 192 and 96 < dv <= 128) or (d <= 64 and dv <= 512)
    cpu.check(is_supported and dv % 8 == 0, "unsupported V headdim")
    cpu.check(qv is None or (d <= 64 and dv >= 256), "qv needs head_dim <= 64 and hdim_v >= 256")


def flash_attn_func(
    q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None,
    v_descale=None, window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1,
    pack_gqa=None, deterministic=False, sm_margin=0, return_attn_probs=False,
):  # fmt: skip
    check_inputs(q, k, v, qv)
    out, lse = cpu.attend_batch(
        q, k, v, softmax_scale, causal, window_size, softcap, chunk=attention_chunk,
        qv=qv, descales=(q_descale, k_descale, v_descale),
    )  # fmt: skip
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
    softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None,
    deterministic=False, sm_margin=0, return_attn_probs=False,
):  # fmt: skip
    check_inputs(q, k, v, qv)
    out, lse = cpu.attend_packed(
        q, cpu.list_slices(cu_seqlens_q, seqused_q), k, v, (cu_seqlens_k, seqused_k),
        softmax_scale, causal, window_size, softcap, chunk=attention_chunk,
        empty_lse=-math.inf if len(k) else math.inf,
        qv=qv, descales=(q_descale, k_descale, v_descale),
    )  # fmt: skip
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None,
    cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None,
    cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None,
    q_descale=None, k_descale=None, v_descale=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
    scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False,
):  # fmt: skip
    check_inputs(q, k_cache, v_cache, qv)
    cpu.check(not softcap, "This flash attention build does not support tanh softcapping.")
    out, lse = cpu.attend_cache(
        q, (k_cache, v_cache), (k, v), cache_seqlens, cache_batch_idx, cache_leftpad, page_table,
        softmax_scale, causal, window_size, chunk=attention_chunk,
        qv=qv, descales=(q_descale, k_descale, v_descale),
        rotary=(rotary_cos, rotary_sin, rotary_interleaved),
    )  # fmt: skip
    if page_table is None and cache_batch_idx is None:
        out += 0 * v_cache[:, -1:, :1].float()  # An unused slot is multiplied by a weight of zero.
    return (out, lse, None, None) if return_softmax_lse else out
