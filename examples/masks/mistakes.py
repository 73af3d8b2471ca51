"""Mask builders with one common bug each. Each docstring is the --expect value that detects it.

attncheck check mask:examples/masks/mistakes.py:and_for_or --expect decoder
"""

from typing import Any

import numpy as np

Array = Any  # NumPy types the result of a comparison as Any


def make_lower_triangle(length: int, diagonal: int = 0) -> Array:
    return np.tri(length, k=diagonal, dtype=bool)


def make_key_mask(ids: Array, pad_id: int) -> Array:
    return (ids != pad_id)[:, None, None, :]


def omit_padding(ids: Array, pad_id: int) -> Array:
    """encoder"""
    return np.ones_like(make_key_mask(ids, pad_id))


def apply_only_causality(ids: Array, pad_id: int) -> Array:
    """decoder,left-pads"""
    return make_lower_triangle(ids.shape[1])


def omit_causality(ids: Array, pad_id: int) -> Array:
    """decoder"""
    return make_key_mask(ids, pad_id)


def and_for_or(ids: Array, pad_id: int) -> Array:
    """decoder"""
    return ~make_key_mask(ids, pad_id) & ~make_lower_triangle(
        ids.shape[1]
    )  # True is hidden, so this needs |


def expose_next_token(size: int) -> Array:
    """decoder"""
    return make_lower_triangle(size, 1)


def hide_own_token(size: int) -> Array:
    """decoder"""
    return np.triu(np.full((size, size), -np.inf))


def ignore_past_length(shape: tuple[int, int], dtype: type, past_length: int) -> Array:
    """decoder"""
    return np.triu(np.full((shape[1], past_length + shape[1]), -np.inf, dtype), 1)


def omit_past_columns(shape: tuple[int, int], dtype: type, past_length: int) -> Array:
    """decoder"""
    return np.triu(np.full((shape[1], shape[1]), -np.inf, dtype), 1)


def broadcast_batch_along_heads(ids: Array, pad_id: int) -> Array:
    """decoder"""
    return (ids != pad_id)[:, None, :] & make_lower_triangle(ids.shape[1])[None, None]


def mask_pads_along_queries(ids: Array, pad_id: int) -> Array:
    """encoder"""
    return (ids != pad_id)[:, None, :, None]


def ignore_pad_id(ids: Array, pad_id: int) -> Array:
    """encoder"""
    return make_key_mask(ids, 0)


def fill_visible_keys(size: int) -> Array:
    """decoder"""
    return np.where(make_lower_triangle(size), -np.inf, 0)


def use_weak_fill(size: int) -> Array:
    """decoder"""
    return ~make_lower_triangle(size) * -100.0


def overflow_fill(size: int, dtype: type) -> Array:
    """decoder"""
    return (~make_lower_triangle(size) * -1e9).astype(dtype)


def multiply_by_infinite_fill(size: int) -> Array:
    """decoder"""
    return ~make_lower_triangle(size) * -np.inf


def count_query_in_window(size: int, window: int) -> Array:
    """decoder,window"""
    return make_lower_triangle(size) & ~make_lower_triangle(size, -window)


def build_cross_mask_from_target(src: Array, tgt: Array, pad_id: int) -> tuple[Array, Array, Array]:
    """seq2seq"""
    return (
        make_key_mask(src, pad_id),
        make_key_mask(tgt, pad_id) & make_lower_triangle(tgt.shape[1]),
        make_key_mask(tgt, pad_id),
    )


def add_two_fills(ids: Array, pad_id: int, dtype: type) -> Array:
    """decoder"""
    lowest = np.finfo(dtype).min
    future: Array = np.where(make_lower_triangle(ids.shape[1]), 0, lowest).astype(dtype)
    mask: Array = future + np.where(make_key_mask(ids, pad_id), 0, lowest).astype(dtype)
    return mask


def apply_causality_within_blocks(size: int) -> Array:
    """causal"""
    block = np.arange(size) // 64
    mask: Array = make_lower_triangle(size) | (block[:, None] != block)
    return mask
