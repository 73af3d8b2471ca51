"""Callbacks and result conversion for mask builders and models."""

import sys
from collections.abc import Callable
from typing import Any

from attncheck.abi import Call, Tensor
from attncheck.adapter import Adapter, InvalidOutputError
from attncheck.tables import (
    find_array_library_dtype,
)
from attncheck.worker import make_run_callback


def make_target_callback(
    function: Callable[[int, int], None],
) -> Callable[[int, int, int, int], int]:
    """Returns a C callback that passes the addresses of the call and the result to `function`."""

    def run_call(context: int, call: int, result: int, reply: int) -> int:
        # Reuses the kernel callback's conversion of exceptions to a status and a message.
        return make_run_callback(Adapter(lambda _: function(call, result), ""), None)(
            context, call, reply
        )

    return run_call


def reject_kernel_call(_call: Call) -> None:
    raise NotImplementedError("the target is not a kernel")


def make_tensor_view(result: Any, live_arrays: list[Any]) -> Tensor:
    """Describes a PyTorch tensor or array-like `result`, and appends its owner to `live_arrays`."""
    torch = sys.modules.get("torch")
    if torch and isinstance(result, torch.Tensor):
        array = result.detach().cpu()
        if not array.is_floating_point() and array.dtype != torch.bool:
            array = array.int()
        address, strides = array.data_ptr(), array.stride()
    else:
        import numpy

        array = numpy.array(result)
        if array.dtype.kind in "iu":
            array = array.astype("int32")
        address, strides = array.ctypes.data, [s // array.itemsize for s in array.strides]
    dtype = find_array_library_dtype(str(array.dtype).removeprefix("torch."))
    if dtype is None:
        raise InvalidOutputError(
            f"the target returned a {type(result).__name__}; expected a numeric array"
        )
    if array.ndim > 4:
        raise InvalidOutputError(
            f"the target returned an array with more than 4 axes\n{tuple(array.shape)}"
        )
    live_arrays.append(array)
    shape = (1, 1, 1, 1, *array.shape)[-4:]
    return Tensor(address, dtype.code, array.ndim, shape, (0, 0, 0, 0, *strides)[-4:])
