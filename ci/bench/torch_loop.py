"""A baseline test loop in plain PyTorch. Prints the CPU seconds per case.

Usage: torch_loop.py BATCH HEADS QUERIES KEYS HEAD_SIZE WITH_KERNEL CASES
"""

import sys
import time

import torch
from torch.nn.functional import scaled_dot_product_attention as attention


def run_case(
    batch: int, heads: int, queries: int, keys: int, head_size: int, with_kernel: int
) -> None:
    q, k, v = (torch.randn(batch, heads, length, head_size) for length in (queries, keys, keys))
    exact = attention(q.double(), k.double(), v.double()).float()
    torch.testing.assert_close(attention(q, k, v) if with_kernel else exact, exact)


def main() -> None:
    *settings, cases = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    run_case(*settings)
    start = time.process_time()
    for _ in range(cases):
        run_case(*settings)
    print((time.process_time() - start) / cases)


if __name__ == "__main__":
    main()
