"""Prints the sdpa: adapter's overhead per masked call in seconds, excluding the kernel."""

import ctypes
import itertools
import sys
import time
import timeit

import torch

from attncheck import abi, worker
from attncheck.declaration import Declaration
from attncheck.kinds import sdpa
from attncheck.load_context import LoadContext
from attncheck.oracle import OracleCall


def make_call(array: torch.Tensor) -> abi.Call:
    tensor = OracleCall(array, array, array, {}).make_tensor(array, "")
    tensor.storage, tensor.storage_bytes = array.data_ptr(), array.nbytes
    return abi.Call(threads=1, q=tensor, k=tensor, v=tensor, out=tensor, mask=tensor, scale=2)


def main() -> None:
    context = LoadContext("cpu", sys.modules[__name__], Declaration())
    adapter = sdpa.load_adapter(lambda q, k, v, **options: v, context)
    run = abi.BackendRun(worker.make_run_callback(adapter, context.arrays))
    # Distinct buffers for each tensor and call defeat the view cache, as varying shapes do.
    arrays = [torch.zeros(1, 1, 2, 2) for _ in range(1000)]
    calls = [make_call(array) for array in arrays[:200]]
    for index, array in enumerate(arrays[200:]):
        setattr(calls[index // 4], ("k", "v", "out", "mask")[index % 4], make_call(array).q)
    addresses = itertools.cycle(map(ctypes.addressof, calls))
    reply = abi.Reply()

    def run_next_call() -> None:
        if run(None, next(addresses), ctypes.addressof(reply)) != abi.OK:
            sys.exit(reply.message.decode())

    print(min(timeit.repeat(run_next_call, timer=time.thread_time, number=200, repeat=30)) / 200)


main()
