"""A py: backend that needs only NumPy.

attncheck check py:examples/python/numpy_attention.py:attention
"""

import numpy as np
from numpy.typing import NDArray

import attncheck

Floats = NDArray[np.floating]


@attncheck.backend(takes="groups")
def attention(
    q: Floats,
    k: Floats,
    v: Floats,
    *,
    scale: float,
    causal: bool = False,
    mask: NDArray[np.bool_] | None = None,
    bias: Floats | None = None,
) -> Floats:
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1).astype(np.float64) for x in (k, v))
    scores = scale * (q.astype(np.float64) @ k.swapaxes(2, 3))
    if bias is not None:
        scores += bias
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    if causal:
        scores = np.where(np.tri(q.shape[2], k.shape[2]) > 0, scores, -np.inf)
    row_max = scores.max(axis=3, keepdims=True)
    weights = np.exp(scores - np.where(row_max == -np.inf, 0, row_max))
    row_sum = weights.sum(axis=3, keepdims=True)
    out: Floats = weights @ v / np.where(row_sum == 0, 1, row_sum)
    return out.astype(q.dtype)
