"""A stand-in for FlashMLA. Unlike the library, it takes lists of keys without an fp8 cache."""

import torch

import cpu_attention as cpu


def get_mla_metadata(cache_seqlens, num_q_tokens_per_head_k, num_heads_k):
    return cache_seqlens.clone(), torch.arange(len(cache_seqlens) + 1)


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits,
    softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None,
):  # fmt: skip
    cpu.check(k_cache.shape[1] == 64, "page_block_size must be 64")
    if not torch.equal(tile_scheduler_metadata, cache_seqlens) or len(num_splits) != len(q) + 1:
        raise IndexError("the schedule is that of another call")
    results = []
    for b, keys in enumerate(cpu.list_keys(k_cache, None, cache_seqlens, block_table)):
        listed = None
        if indices is not None:
            keys, listed = k_cache.flatten(0, 1), indices[b, :, None]
            is_used = torch.zeros(len(keys) + 1, dtype=torch.bool)
            is_used[listed.long()] = True
            keys = keys.masked_fill(~is_used[:-1, None, None], 0)  # Other slots may hold NaN.
        values = keys[..., :head_dim_v]
        results.append(cpu.attend(q[b], keys, values, softmax_scale, causal, indices=listed))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
    cpu.check(q.dtype == torch.bfloat16, "q must be bfloat16")
    cpu.check((q.shape[2], d_v, kv.shape[1]) == (576, 512, 1), "unsupported sizes")
    out, lse = cpu.attend(q, kv, kv[..., :d_v], sm_scale, sinks=attn_sink, indices=indices)
    return out, lse.T, lse.T
