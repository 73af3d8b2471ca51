"""Measures the suite's share of one production-size case, and PyTorch's for the same check.

As a script, prints the CPU seconds that PyTorch takes for TORCH_HEAD_COUNT heads of that case.
"""

import time

SHAPE = {"batch": 8, "heads": 32, "q_len": 4096, "kv_len": 4096, "head_dim": 128}
CONSTRAINT = " ".join(f"{name}={size}" for name, size in SHAPE.items()) + (
    " causal=1 dtype=bf16 group=1 v_dim=128 window_left=-1 padded=0 spelling=flags page_size=0"
    " with_mixed_dtypes=0 with_strides=0 with_inner_strides=0"
)
HEAD_COUNT = SHAPE["batch"] * SHAPE["heads"]
# Q, K, V and the output, in bfloat16.
TENSOR_BYTES = 4 * HEAD_COUNT * SHAPE["q_len"] * SHAPE["head_dim"] * 2
# Heads are independent, so PyTorch's time for all of them is extrapolated from this many.
TORCH_HEAD_COUNT = 16


def time_torch_check(head_count: int) -> float:
    import torch

    torch.set_num_threads(1)
    start = time.process_time()
    size = (1, head_count, SHAPE["q_len"], SHAPE["head_dim"])
    q, k, v = (torch.randn(size, dtype=torch.bfloat16).double() for _ in range(3))
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).bfloat16()
    torch.testing.assert_close(exact.clone(), exact)
    return time.process_time() - start


if __name__ == "__main__":
    time_torch_check(1)
    print(time_torch_check(TORCH_HEAD_COUNT))
