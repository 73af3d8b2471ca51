"""Correct mask builders in common styles. Each docstring is the --expect value that it satisfies.

attncheck check mask:examples/masks/builders.py:make_decoder_mask --expect decoder
"""

from typing import Any

import numpy as np

Array = Any  # NumPy types the result of a comparison as Any

PAD_ID = 1  # for builders without a pad_id parameter


def make_padding_mask(ids: Array, pad_id: int) -> Array:
    """encoder,left-pads,holes"""
    return (ids != pad_id)[:, None, None, :]


def make_decoder_mask(ids: Array, pad_id: int) -> Array:
    """decoder,left-pads,holes"""
    length = ids.shape[1]
    return make_padding_mask(ids, pad_id) & np.tri(length, dtype=bool)


def make_decoder_mask_with_pad_queries(ids: Array, pad_id: int) -> Array:
    """decoder,query-pads"""
    return make_decoder_mask(ids, pad_id) & (ids != pad_id)[:, None, :, None]


def make_subsequent_mask(size: int) -> Array:
    """decoder"""
    return 1 - np.tri(size)  # 1 is hidden


def make_key_padding_mask(lengths: Array, max_len: int) -> Array:
    """encoder"""
    return np.arange(max_len) >= lengths[:, None]  # True is hidden


def make_extended_mask(attention_mask: Array, dtype: type) -> Array:
    """cross,left-pads"""
    return np.where(attention_mask[:, None, None, :], 0, -10000).astype(dtype)


def make_sliding_window_mask(size: int, window: int) -> Array:
    """window"""
    positions = np.arange(size)
    return abs(positions[:, None] - positions) <= window


def make_fixed_window_mask(size: int) -> Array:
    """decoder,window=3"""
    return np.triu(np.tri(size, dtype=int), -3)


def make_prefix_lm_mask(ids: Array, pad_id: int, prefix_length: int) -> Array:
    """prefix-lm"""
    in_prefix = np.arange(ids.shape[1]) < prefix_length
    return make_decoder_mask(ids, pad_id) | (in_prefix & make_padding_mask(ids, pad_id))


def make_source_and_target_masks(src: Array, tgt: Array, pad_id: int) -> tuple[Array, Array]:
    """seq2seq"""
    return (src != pad_id)[:, None, :], make_decoder_mask(tgt, pad_id)[:, 0]


def make_seq2seq_masks(src: Array, tgt: Array) -> tuple[Array, Array, Array]:
    """seq2seq"""
    return (
        make_padding_mask(src, PAD_ID),
        make_decoder_mask(tgt, PAD_ID),
        make_padding_mask(src, PAD_ID),
    )
