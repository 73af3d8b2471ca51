"""A stand-in for FlashAttention 2."""

import math

import cpu_attention as cpu


def prepare_call(q, k, v, block_table, scale, slopes, dropout_p=0.0, softcap=0.0):
    cpu.check(not (dropout_p and softcap), "Softcapping does not support dropout for now")
    cpu.check_flash_inputs(q, k, v)
    cpu.check(v.shape == k.shape, "v must have the shape of k")
    cpu.check(block_table is None or k.shape[1] % 256 == 0, "block size must be divisible by 256")
    # The real kernel gives NaN for such a scale.
    return math.nan if scale is not None and scale <= 0 else scale, {
        "slopes": slopes,
        "dropout_p": dropout_p,
        "empty_lse": math.inf,
    }


def shift_lse(lse, slopes, causal, window_size):
    is_shifted = slopes is not None and (causal or tuple(window_size) == (-1, 0))
    return lse + slopes[:, None] if is_shifted else lse


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
):  # fmt: skip
    scale, options = prepare_call(q, k, v, None, softmax_scale, alibi_slopes, dropout_p, softcap)
    out, lse = cpu.attend_batch(q, k, v, scale, causal, window_size, softcap, **options)
    lse = shift_lse(lse, alibi_slopes, causal, window_size)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False, block_table=None,
):  # fmt: skip
    scale, options = prepare_call(
        q, k, v, block_table, softmax_scale, alibi_slopes, dropout_p, softcap
    )
    1 // max_seqlen_q  # The launch grid would be empty.
    if max_seqlen_q == 1 and q.shape[1] > k.shape[-2]:
        q.reshape(len(cu_seqlens_q) - 1, *q.shape[1:])  # It assumes one query in each sequence.
    out, lse = cpu.attend_packed(
        q, cpu.list_slices(cu_seqlens_q), k, v, (cu_seqlens_k, None, block_table),
        scale, causal, window_size, softcap, **options,
    )  # fmt: skip
    lse = shift_lse(lse, alibi_slopes, causal, window_size)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
    return_softmax_lse=False,
):  # fmt: skip
    scale, options = prepare_call(q, k_cache, v_cache, block_table, softmax_scale, alibi_slopes)
    if block_table is not None:
        cpu.check(cache_batch_idx is None and cache_leftpad is None, "not supported with pages")
    elif k is not None and q.shape[1] == 1:
        cpu.check(q.shape[2] // k.shape[2] <= k_cache.shape[1], "the cache is too short")
    out, lse = cpu.attend_cache(
        q, (k_cache, v_cache), (k, v), cache_seqlens, cache_batch_idx, cache_leftpad, block_table,
        scale, causal, window_size, softcap, **options,
        rotary=(rotary_cos, rotary_sin, rotary_interleaved),
    )  # fmt: skip
    lse = shift_lse(lse, alibi_slopes, causal, window_size)
    return (out, lse) if return_softmax_lse else out
