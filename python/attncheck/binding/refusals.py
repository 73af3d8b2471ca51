"""Separates a kernel's stated limits from assertions that fail because its values went wrong."""

import ctypes
import mmap
from collections.abc import Callable

from attncheck.abi import Call
from attncheck.refusal import is_deliberate_refusal

# A kernel does not state a limit with these, even if its own code raises them.
ACCIDENT_TYPES = (ArithmeticError, IndexError, MemoryError, NameError, SystemExit)
# The `far` layout spans more than the memory that can be reserved. Python 3.13 names this flag.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def is_stated_limit(error: BaseException) -> bool:
    # Triton's interpreter wraps every exception of a kernel in one of its own.
    while type(error).__name__ == "InterpreterError" and error.__cause__:
        error = error.__cause__
    return not isinstance(error, ACCIDENT_TYPES) and is_deliberate_refusal(error)


class RefusalClassifier:
    """Wraps `run_call`, and converts a stated limit to NotImplementedError.

    An assertion such as `assert out.isfinite().all()` is a fault, so a refusal counts only if it
    recurs when Q, K and V are zero.
    """

    def __init__(self, run_call: Callable[[Call], str | None]) -> None:
        self._run_call = run_call
        self._buffers: list[mmap.mmap] = []  # never unmapped, since a kernel may retain a view

    def _get_zeroed_storage(self, byte_count: int) -> int:
        if not self._buffers or len(self._buffers[-1]) < byte_count:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
            self._buffers.append(mmap.mmap(-1, 1 << byte_count.bit_length(), flags))
        self._buffers[-1].madvise(mmap.MADV_DONTNEED)
        return ctypes.addressof(ctypes.c_char.from_buffer(self._buffers[-1]))

    def _does_refusal_recur(self, call: Call) -> bool:
        zeroed = Call.from_buffer_copy(call)
        tensors = zeroed.q, zeroed.k, zeroed.v
        address = self._get_zeroed_storage(max(t.storage_bytes for t in tensors) + mmap.PAGESIZE)
        for tensor in tensors:
            # The strides and the alignment are kept, since the refusal may concern them.
            storage = address + (tensor.storage or 0) % mmap.PAGESIZE
            tensor.data = storage + (tensor.data or 0) - (tensor.storage or 0)
            tensor.storage = storage
        try:
            for zeroed.is_backward in range(call.is_backward + 1):
                self._run_call(zeroed)
        except Exception as error:
            return is_stated_limit(error)
        return False

    def __call__(self, call: Call) -> str | None:
        try:
            return self._run_call(call)
        except NotImplementedError:
            raise
        except Exception as error:
            if is_stated_limit(error) and self._does_refusal_recur(call):
                message = f"{type(error).__name__}: {error}".removesuffix(": ")
                raise NotImplementedError(message) from None
            raise
