"""Kernels with the parameter names and interpretations of various libraries, correct and faulty."""

import numpy as np

import attncheck


def compute_attention(q, k, v, scale=None, visible=None, bias=None, softcap=None):
    """Takes [batch, heads, length, dim] arrays or tensors, and returns the same type."""
    if not isinstance(q, np.ndarray):
        import torch

        def convert_to_numpy(x):
            is_tensor = isinstance(x, torch.Tensor)
            return (x if x.dtype == torch.bool else x.double()).numpy() if is_tensor else x

        out = compute_attention(*map(convert_to_numpy, (q, k, v, scale, visible, bias, softcap)))
        return torch.from_numpy(out).to(q.dtype)
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1).astype(np.float64) for x in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(2, 3)
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if visible is not None:
        scores = np.where(visible, scores, -np.inf)
    row_max = scores.max(3, keepdims=True)
    weights = np.exp(scores - np.where(row_max == -np.inf, 0, row_max))
    row_sum = weights.sum(3, keepdims=True)
    return (weights @ v / np.where(row_sum == 0, 1, row_sum)).astype(q.dtype)


def make_band_mask(q, k, left=None, right=None, causal=False):
    distance = np.arange(k.shape[2]) - np.arange(q.shape[2])[:, None]
    right = 0 if causal else right
    return (distance >= -(np.inf if left is None else left)) & (
        distance <= (np.inf if right is None else right)
    )


def attend_in_flash_layout(q, k, v, **options):
    return compute_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


# Correct kernels.


def attend_with_positional_arguments(q, k, v, IS_CAUSAL, sm_scale, /):
    return compute_attention(q, k, v, float(sm_scale), make_band_mask(q, k, causal=IS_CAUSAL))


def attend_with_non_neutral_defaults(
    q, k, v, use_causal_mask=True, scaling=1.0, logit_cap=30.0, dropout=0.1
):
    assert dropout == 0
    visible = make_band_mask(q, k, causal=use_causal_mask)
    return compute_attention(q, k, v, scaling, visible, softcap=logit_cap)


def attend_with_dividing_scale(q, k, v, scale_factor=8.0):
    return compute_attention(q, k, v, 1 / scale_factor)


def attend_with_mistral_window(q, k, v, is_causal=False, sliding_window=None):
    left = None if sliding_window is None else sliding_window - 1
    return compute_attention(q, k, v, visible=make_band_mask(q, k, left, causal=is_causal))


def attend_with_symmetric_window(q, k, v, causal=False, window=0):
    size = window or None
    return compute_attention(q, k, v, visible=make_band_mask(q, k, size, size, causal))


def attend_with_causal_window(q, k, v, window_size):
    return compute_attention(q, k, v, visible=make_band_mask(q, k, window_size - 1, 0))


def attend_with_total_width_window(q, k, v, local_window=256):
    return compute_attention(q, k, v, visible=make_band_mask(q, k, *[local_window // 2] * 2))


def attend_with_pair_window(q, k, v, window_size=None):
    return compute_attention(q, k, v, visible=make_band_mask(q, k, *(window_size or ())))


def attend_with_inverted_mask(q, k, v, attention_mask=None):
    visible = None if attention_mask is None else ~attention_mask.astype(bool)
    return compute_attention(q, k, v, visible=visible)


def attend_with_additive_mask(q, k, v, attention_mask=None):
    return compute_attention(q, k, v, bias=attention_mask)


def attend_with_required_key_mask(q, k, v, attention_mask):
    batch, kv_len = attention_mask.shape
    return compute_attention(q, k, v, visible=attention_mask.reshape(batch, 1, 1, kv_len) == 1)


def attend_with_two_masks(q, k, v, key_padding_mask=None, attn_bias=None):
    visible = None if key_padding_mask is None else ~key_padding_mask[:, None, None, :]
    return compute_attention(q, k, v, visible=visible, bias=attn_bias)


@attncheck.backend(supports="head_dim=24 q_len=kv_len kv_len%40=0 dtype=f64")
def attend_with_restricted_shapes(q, k, v, sliding_window=None):
    if q.shape[3] != 24 or k.shape[2] % 40 or q.dtype != np.float64:
        raise SystemExit("called outside of `supports`")
    return attend_with_mistral_window(q, k, v, sliding_window=sliding_window)


def rejects_tuning_values(q, k, v, num_kv_splits=1, BLOCK_M=64):
    assert BLOCK_M >= 64
    if num_kv_splits > 4:
        raise ValueError("too many splits")
    return compute_attention(q, k, v)


def discards_keywords(q, k, v, sm_scale=None, tensor_layout="HND", **kwargs):
    return compute_attention(q, k, v, sm_scale)


def wraps_required_parameters(*args, **kwargs):
    def run_attention(q, k, v, causal, *, sm_scale):
        return attend_with_positional_arguments(q, k, v, causal, sm_scale)

    return run_attention(*args, **kwargs)


def accepts_documented_mask_dtypes(query, key, value, attn_mask=None):
    if attn_mask is None or str(attn_mask.dtype) == "torch.bool":
        return compute_attention(query, key, value, visible=attn_mask)
    if attn_mask.dtype != query.dtype:
        raise TypeError("attn_mask must be boolean or have the dtype of query")
    return compute_attention(query, key, value, bias=attn_mask)


@attncheck.backend(takes="mask_dtype")
def declares_float32_masks(query, key, value, attn_mask=None):
    return accepts_documented_mask_dtypes(query, key, value, attn_mask)


# Faulty kernels.


def ignores_causal(q, k, v, causal=False, sm_scale=None):
    return compute_attention(q, k, v, sm_scale)


def ignores_camel_case_flag(q, k, v, isCausal=False):
    return compute_attention(q, k, v)


def ignores_scale(q, k, v, scaling=None):
    return compute_attention(q, k, v)


def ignores_window(q, k, v, sliding_window=None):
    return compute_attention(q, k, v)


def ignores_mask(q, k, v, attention_mask=None):
    return compute_attention(q, k, v)


def ignores_additive_mask(q, k, v, attn_mask=None):
    is_boolean = attn_mask is not None and attn_mask.dtype == bool
    return compute_attention(q, k, v, visible=attn_mask if is_boolean else None)


def ignores_softcap(q, k, v, logits_soft_cap=None):
    return compute_attention(q, k, v)


def widens_long_windows(q, k, v, sliding_window=None):
    size = sliding_window and sliding_window + (sliding_window > 4)
    return attend_with_mistral_window(q, k, v, sliding_window=size)


def wraps_ignored_flag(*args, **kwargs):
    return ignores_causal(*args, **kwargs)


def misinterprets_causal_flag(q, k, v, **kwargs):
    visible = make_band_mask(q, k, right=1 if kwargs.get("is_causal") else None)
    return compute_attention(q, k, v, visible=visible)


@attncheck.backend(takes="causal")
def forces_discarded_flag(q, k, v, **kwargs):
    return compute_attention(q, k, v)


def drops_split_tail(q, k, v, softmax_scale=None, num_splits=0):
    kv_len = k.shape[1] - (k.shape[1] % num_splits if 1 < num_splits < k.shape[1] else 0)
    return attend_in_flash_layout(q, k[:, :kv_len], v[:, :kv_len], scale=softmax_scale)


def fails_on_empty_split(q, k, v, split_k=1):
    for part in np.array_split(k, split_k, axis=2):
        part.max()
    return compute_attention(q, k, v)


def miscomputes_small_tiles(q, k, v, block_n=64, deterministic=False):
    return compute_attention(q, k, v * (block_n != 16))


def miscomputes_deterministic_mode(q, k, v, **kwargs):
    return compute_attention(q, k, v * (not kwargs.get("deterministic")))
