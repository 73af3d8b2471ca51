"""Correct mask builders in PyTorch. Each docstring is the --expect value that it satisfies.

attncheck check mask:examples/masks/pytorch.py:make_additive_causal_mask --expect past
"""

import torch
from torch import Tensor

PAD_ID = 1  # for builders without a pad_id parameter


def make_additive_causal_mask(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, past_length: int = 0
) -> Tensor:
    """past"""
    batch, length = shape
    lowest = torch.full((length, past_length + length), torch.finfo(dtype).min, dtype=dtype)
    return lowest.triu(past_length + 1).to(device).expand(batch, 1, -1, -1)


def make_nn_transformer_masks(src: Tensor, tgt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """seq2seq"""
    causal = torch.nn.Transformer.generate_square_subsequent_mask(tgt.shape[1])
    return causal, src == PAD_ID, tgt == PAD_ID
