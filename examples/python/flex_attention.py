"""FlexAttention, in eager mode and compiled.

attncheck check py:examples/python/flex_attention.py:eager
attncheck check py:examples/python/flex_attention.py:compiled

With conda-forge's PyTorch, the second needs TORCHINDUCTOR_VEC_ISA_OK=1.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attncheck


def make_backend(flex: Callable[..., Any]) -> Callable[..., Any]:
    def compute_attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        mask: Tensor | None = None,
        softcap: float | None = None,
    ) -> Any:
        def apply_softcap(score: Tensor, *_indices: Tensor) -> Tensor:
            return softcap * torch.tanh(score / softcap) if softcap else score

        block_mask = None
        if mask is not None:
            sizes = (q.shape[0], q.shape[1], q.shape[2], k.shape[2])
            visible = mask.expand(sizes).contiguous()
            block_mask = create_block_mask(lambda b, h, i, j: visible[b, h, i, j], *sizes, q.device)
        return flex(q, k, v, apply_softcap, block_mask, scale, enable_gqa=q.shape[1] != k.shape[1])

    return compute_attention


# create_block_mask pads each head to 128 x 128, which takes gigabytes for a very large batch.
SIZE_CONSTRAINT = "batch<=64 heads<=64"

eager = attncheck.backend(takes="groups", supports=SIZE_CONSTRAINT, effort=0.02)(
    make_backend(flex_attention)
)
compiled = attncheck.backend(takes="groups", supports=f"{SIZE_CONSTRAINT} dtype!=f64")(
    make_backend(torch.compile(flex_attention, dynamic=False))
)
