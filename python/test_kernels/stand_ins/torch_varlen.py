"""PyTorch's own varlen_attn, with a CPU stand-in for the CUDA operator that it calls."""

import math

import torch
from torch.nn.attention.varlen import varlen_attn

import cpu_attention as cpu

__all__ = ["varlen_attn"]


def run_operator(
    q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, is_causal=False, scale=None, window_size=None,
    enable_gqa=False, seqused_k=None, block_table=None, num_splits=None,
):  # fmt: skip
    cpu.check_flash_inputs(q, k, v)
    cpu.check(block_table is None or seqused_k is not None, "block_table requires seqused_k")
    cpu.check(block_table is None or k.shape[1] % 256 == 0, "block size must be divisible by 256")
    out, lse = cpu.attend_packed(
        q, cpu.list_slices(cu_seq_q), k, v, (cu_seq_k, seqused_k, block_table),
        scale, is_causal, window_size, empty_lse=math.inf,
    )  # fmt: skip
    return out, lse, None


torch.ops.torch_attn._varlen_attn = run_operator
