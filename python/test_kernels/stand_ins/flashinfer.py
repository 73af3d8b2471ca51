"""A stand-in for FlashInfer."""

import math

import torch

import cpu_attention as cpu


def check_call(q, k, v, is_decode):
    cpu.check_flash_inputs(q, k, v)
    cpu.check(q.shape[-1] in (64, 128, 256), "Unsupported head_dim")
    cpu.check(
        not is_decode or q.shape[-2] // k.shape[-2] in (1, 2, 3, 4, 6, 8), "Unsupported group"
    )


def select_results(out, lse, return_lse):
    return (out, (lse.double() / math.log(2)).float().T) if return_lse else out


def single_prefill_with_kv_cache(
    q, k, v, scale_q=None, scale_k=None, scale_v=None, o_dtype=None, custom_mask=None,
    packed_custom_mask=None, causal=False, kv_layout="NHD", pos_encoding_mode="NONE",
    use_fp16_qk_reduction=False, sm_scale=None, window_left=-1, logits_soft_cap=None,
    rope_scale=None, rope_theta=None, backend="auto", return_lse=False, kv_cache_sf=None,
    k_scale=None, v_scale=None,
):  # fmt: skip
    check_call(q, k, v, is_decode=False)
    bias = None
    if custom_mask is not None:
        assert custom_mask.dtype == torch.bool and custom_mask.shape == (len(q), len(k))
        bias, causal = torch.where(custom_mask, 0, -math.inf), False
    cpu.check(not causal or len(q) <= len(k), "kv_len must be at least qo_len")
    results = cpu.attend(q, k, v, sm_scale, causal, (window_left, -1), logits_soft_cap, bias=bias)
    return select_results(*results, return_lse)


def single_decode_with_kv_cache(
    q, k, v, kv_layout="NHD", pos_encoding_mode="NONE", use_tensor_cores=False, q_scale=None,
    k_scale=None, v_scale=None, window_left=-1, logits_soft_cap=None, sm_scale=None,
    rope_scale=None, rope_theta=None, return_lse=False,
):  # fmt: skip
    check_call(q, k, v, is_decode=True)
    results = cpu.attend(q[None], k, v, sm_scale, False, (window_left, -1), logits_soft_cap)
    out, lse = select_results(*results, True)
    return (out[0], lse[0]) if return_lse else out[0]


class PagedWrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD", use_cuda_graph=False):
        assert float_workspace_buffer.dtype == torch.uint8

    def store_plan(self, queries, pages, sizes, options, q_data_type="float16"):
        indptr, indices, last_page_len = pages
        page_size = sizes[3]
        assert all(x.dtype == torch.int32 for x in (queries, *pages))
        assert ((last_page_len >= 1) & (last_page_len <= page_size)).all()
        self.table = [indices[rows] for rows in cpu.list_slices(indptr)]
        self.lengths = (indptr.diff() - 1) * page_size + last_page_len
        self.queries, self.sizes, self.options = queries, sizes, options
        self.dtype = torch.float16 if q_data_type == "float16" else q_data_type

    def run(
        self, q, paged_kv_cache, *args, q_scale=None, k_scale=None, v_scale=None, out=None,
        lse=None, return_lse=False, enable_pdl=None, window_left=None, sinks=None,
    ):  # fmt: skip
        k, v = paged_kv_cache
        check_call(q, k, v, isinstance(self, BatchDecodeWithPagedKVCacheWrapper))
        assert self.sizes == (q.shape[1], *k.shape[2:], k.shape[1]) and q.dtype == self.dtype
        assert window_left in (None, self.options[2][0])
        key_index = None, self.lengths, self.table
        results = cpu.attend_packed(
            q, cpu.list_slices(self.queries), k, v, key_index, *self.options
        )
        return select_results(*results, return_lse)


class BatchPrefillWithPagedKVCacheWrapper(PagedWrapper):
    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads,
        num_kv_heads, head_dim_qk, page_size, head_dim_vo=None, custom_mask=None,
        packed_custom_mask=None, causal=False, pos_encoding_mode="NONE",
        use_fp16_qk_reduction=False, sm_scale=None, window_left=-1, logits_soft_cap=None,
        rope_scale=None, rope_theta=None, q_data_type="float16", kv_data_type=None,
        o_data_type=None, fixed_split_size=None, disable_split_kv=False,
    ):  # fmt: skip
        self.store_plan(
            qo_indptr,
            (paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len),
            (num_qo_heads, num_kv_heads, head_dim_qk, page_size),
            (sm_scale, causal, (window_left, -1), logits_soft_cap),
            q_data_type,
        )


class BatchDecodeWithPagedKVCacheWrapper(PagedWrapper):
    def plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        *deprecated_positional_args, **kwargs,
    ):  # fmt: skip
        window = kwargs.pop("window_left", -1), -1
        self.store_plan(
            torch.arange(len(indptr), dtype=torch.int32),
            (indptr, indices, last_page_len),
            (num_qo_heads, num_kv_heads, head_dim, page_size),
            (kwargs.pop("sm_scale", None), False, window, kwargs.pop("logits_soft_cap", None)),
            **kwargs,
        )
