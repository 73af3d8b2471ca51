"""py: backends, each with one common mistake."""

import numpy as np

import attncheck

in_float32 = attncheck.backend(supports="dtype=f32")
in_float16 = attncheck.backend(supports="dtype=f16")


def compute_softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attend(q, k, v):
    return compute_softmax(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5) @ v


@in_float32
def reads_length_before_heads(q, k, v):
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return np.einsum("bhqk,bkhd->bqhd", compute_softmax(scores), v)


@in_float32
def reshapes_output(q, k, v):
    out = attend(q, k, v)
    return out.swapaxes(1, 2).reshape(out.shape)


def attend_in_tiles(q, k, v, starts, size, rescales_sum=True, rescales_accumulator=True):
    maximum, total, accumulator = -np.inf, 0, 0
    for start in starts:
        keys = slice(start, start + size)
        scores = q.astype(float) @ k[:, :, keys].swapaxes(-1, -2) * q.shape[-1] ** -0.5 / np.log(2)
        new_maximum = np.maximum(maximum, scores.max(-1, keepdims=True))
        factor, weights = np.exp2(maximum - new_maximum), np.exp2(scores - new_maximum)
        total = total * (factor if rescales_sum else 1) + weights.sum(-1, keepdims=True)
        accumulator = accumulator * (factor if rescales_accumulator else 1)
        accumulator, maximum = accumulator + weights @ v[:, :, keys], new_maximum
    return (accumulator / total).astype(q.dtype)


@in_float16
def keeps_stale_sum(q, k, v):
    return attend_in_tiles(q, k, v, range(0, k.shape[2], 48), 48, rescales_sum=False)


@in_float32
def keeps_stale_accumulator_in_reverse(q, k, v):
    starts = reversed(range(0, k.shape[2], 16))
    return attend_in_tiles(q, k, v, starts, 16, rescales_accumulator=False)


@in_float32
def drops_partial_tile(q, k, v):
    return attend_in_tiles(q, k, v, range(0, max(1, k.shape[2] - 15), 16), 16)


@in_float16
def stores_unnormalized_sum(q, k, v):
    scores = q.astype(float) @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return ((weights @ v).astype(q.dtype) / weights.sum(-1, keepdims=True)).astype(q.dtype)
