"""A stand-in for FlashAttention 4."""

import cpu_attention as cpu


def convert_window(q, k, v, window_size):
    cpu.check_flash_inputs(q, k, v)
    assert v.shape[-1] % 8 == 0 and v.shape[-1] <= 256, "unsupported head_dim_v"
    if -1 in window_size:
        raise IndexError("-1 is a real offset, and an unbounded side is None")
    return [-1 if side is None else side for side in window_size]


def flash_attn_func(
    q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False,
    window_size=(None, None), learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None,
    deterministic=False, score_mod=None, score_mod_bwd=None, mask_mod=None, aux_tensors=None,
    aux_scalars=None, block_sparse_tensors=None, block_sparse_tensors_bwd=None, return_lse=False,
):  # fmt: skip
    window = convert_window(q, k, v, window_size)
    out, lse = cpu.attend_batch(
        q, k, v, softmax_scale, causal, window, softcap, sinks=learnable_sink
    )
    return out, lse if return_lse else None


def flash_attn_varlen_func(
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    min_seqlen_k=None, seqused_q=None, seqused_k=None, gather_kv_indices=None, page_table=None,
    softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0,
    num_splits=1, pack_gqa=None, deterministic=False, score_mod=None, score_mod_bwd=None,
    mask_mod=None, block_sparse_tensors=None, aux_tensors=None, aux_scalars=None, return_lse=False,
    scheduler_metadata=None, seqlen_k_per_split=None, disable_scheduler_metadata=False,
):  # fmt: skip
    assert page_table is None or cu_seqlens_k is None, "page_table excludes cu_seqlens_k"
    out, lse = cpu.attend_packed(
        q, cpu.list_slices(cu_seqlens_q, seqused_q), k, v, (cu_seqlens_k, seqused_k, page_table),
        softmax_scale, causal, convert_window(q, k, v, window_size), softcap, sinks=learnable_sink,
    )  # fmt: skip
    return out, lse if return_lse else None
