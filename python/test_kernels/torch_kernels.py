"""sdpa: backends for the tests."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


def rejects_default_arguments(query, key, value, **options):
    """Runs PyTorch's math kernel, and asserts that no option is passed with its default value."""
    assert all(option is not None and option is not False for option in options.values())
    assert options.get("scale") != 1 / query.shape[3] ** 0.5
    assert ("enable_gqa" in options) == (query.shape[1] != key.shape[1])
    assert torch.get_num_threads() <= 4 and not torch.is_grad_enabled()
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(query, key, value, **options)


def ignores_bool_masks(query, key, value, attn_mask=None):
    if attn_mask is None or attn_mask.dtype == torch.bool:
        return rejects_default_arguments(query, key, value)
    return rejects_default_arguments(query, key, value, attn_mask=attn_mask)


def is_always_causal(query, key, value):
    return scaled_dot_product_attention(query, key, value, is_causal=True)


def adds_bool_masks(query, key, value, attn_mask=None):
    bias = None if attn_mask is None else attn_mask.to(query.dtype)
    return scaled_dot_product_attention(query, key, value, bias)


def computes_in_float32(query, key, value):
    return scaled_dot_product_attention(query.float(), key.float(), value.float()).to(query.dtype)


def doubles_float64_outputs(query, key, value):
    return rejects_default_arguments(query, key, value) * (1 + (query.dtype == torch.float64))


cache = {}


def reuses_output_buffer(query, key, value):
    out = rejects_default_arguments(query, key, value)
    return cache.setdefault((out.shape, out.dtype), out).copy_(out)


def ignores_storage_offsets(query, key, value):
    return rejects_default_arguments(query, key.as_strided(key.shape, key.stride(), 0), value)


def caches_keys(query, key, value, versioned=False):
    version = key._version if versioned else None
    if cache.get("key") is not key or cache["version"] != version:
        cache.update(key=key, version=version, copy=key.clone())
    return rejects_default_arguments(query, cache["copy"], value)


def caches_keys_by_version(query, key, value):
    return caches_keys(query, key, value, versioned=True)


def returns_view_of_value(query, key, value):
    return value.expand(-1, -1, query.shape[2], -1)
