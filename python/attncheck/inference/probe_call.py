"""A probe call of any shape, whose inputs start as zero and are filled through views."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attncheck import abi
from attncheck.binding.bound_kernel import BoundKernel
from attncheck.probe_shapes import ProbeShape, satisfies_constraints
from attncheck.probing import HostBuffers, encode_values
from attncheck.tables import get_dtype_info

_buffers = HostBuffers()


@dataclass(frozen=True)
class CallShape(ProbeShape):
    group: int = 1
    v_dim: int = 0  # 0 means head_dim
    row_padding: int = 0  # unused elements after each row of Q, K and V
    inner_stride: int = 1

    def satisfies_constraints(self, supports: str) -> bool:
        fields: dict[str, int | str] = vars(self) | {
            "dtype": get_dtype_info(self.dtype).name,
            "kv_heads": self.heads // self.group,
            "v_dim": self.v_dim or self.head_dim,
            "with_strides": self.row_padding > 0,
            "with_inner_strides": self.inner_stride > 1,
        }
        return satisfies_constraints(supports, fields)


class ProbeCall:
    """`q`, `k`, `v` and `out` are host views with the suite's axes, valid until the next probe."""

    def __init__(self, bound: BoundKernel, shape: CallShape) -> None:
        self._bound = bound
        self.shape = shape
        self.result: Any = None
        kv_heads, v_dim = shape.heads // shape.group, shape.v_dim or shape.head_dim
        self.call = call = abi.Call(
            size=ctypes.sizeof(abi.Call),
            threads=1,
            batch=shape.batch,
            q=self._make_input("q", shape.heads, shape.q_len, shape.head_dim),
            k=self._make_input("k", kv_heads, shape.kv_len, shape.head_dim),
            v=self._make_input("v", kv_heads, shape.kv_len, v_dim),
            out=self.make_tensor("out", shape.heads, shape.q_len, v_dim),
            scale=1 / math.sqrt(shape.head_dim),
            causal=shape.causal,
            window_left=-1,
            window_right=-1,
        )
        tensors = call.q, call.k, call.v, call.out
        self.q, self.k, self.v, self.out = map(bound.arrays.make_output_view, tensors)

    def make_tensor(
        self, name: str, heads: int, length: int, size: int, dtype: str = ""
    ) -> abi.Tensor:
        shape = self.shape
        dtype = dtype or shape.dtype
        # Sized for every query head, since a kernel without grouped heads may read that far.
        element_count = shape.batch * shape.heads * length * size
        byte_count = element_count * get_dtype_info(dtype).byte_count
        data = bytes(1 << byte_count.bit_length())  # Powers of two let probes share buffers.
        return _buffers.make_tensor(name, data, dtype, shape.batch, heads, length, size)

    def add_tensor(self, name: str, dtype: str, *sizes: int) -> Any:
        """Sets the member `name` of the call to zeros, and returns its view."""
        data = bytes(1 << (math.prod(sizes) * get_dtype_info(dtype).byte_count).bit_length())
        setattr(self.call, name, _buffers.make_tensor(name, data, dtype, *sizes))
        return self._bound.arrays.make_output_view(getattr(self.call, name))

    def _make_input(self, name: str, heads: int, length: int, size: int) -> abi.Tensor:
        row_size = size * self.shape.inner_stride + self.shape.row_padding
        tensor = self.make_tensor(name, heads, length, row_size)
        tensor.shape[3], tensor.stride[3] = size, self.shape.inner_stride
        return tensor

    def set_kv_length(self, length: int) -> None:
        batch = self.shape.batch
        data = encode_values((length,) * batch, "int32")
        self.call.kv_end = _buffers.make_tensor("kv_end", data, "int32", batch).data

    def _capture_error(self, function: Callable[[], object]) -> BaseException | None:
        arrays = self._bound.arrays
        try:
            arrays.begin_call(self.call)
            try:
                function()
            finally:
                arrays.end_call()
        except (Exception, SystemExit) as error:
            return error
        return None

    def invoke_kernel(self) -> BaseException | None:
        """Sets `result`, and returns the exception that the kernel raised, if any."""

        def set_result() -> None:
            self.result = self._bound.invoke_kernel(self.call)

        return self._capture_error(set_result)

    def store_results(self, bound: BoundKernel) -> BaseException | None:
        return self._capture_error(lambda: bound.store_results(self.call, self.result))

    def run_kernel(self) -> BaseException | None:
        return self.invoke_kernel() or self.store_results(self._bound)

    def run_forward(self) -> BaseException | None:
        """Runs an inference call, or the first call of a training step."""
        self.call.is_backward = 0
        return self._capture_error(lambda: self._bound.run_call(self.call))

    def run_inference(self) -> BaseException | None:
        self.call.gradients = 0
        return self.run_forward()

    def run_step(self) -> BaseException | None:
        if error := self.run_forward():
            return error
        self.call.is_backward = 1
        return self._capture_error(lambda: self._bound.run_call(self.call))

    def request_gradients(self) -> Any:
        """Makes the call a training step for Q, K and V, and returns a view of `dout`."""
        call = self.call
        call.gradients = abi.DQ | abi.DK | abi.DV
        for name in ("q", "k", "v", "out"):
            setattr(call, f"d{name}", self.make_tensor(f"d{name}", *getattr(call, name).shape[1:]))
        return self._bound.arrays.make_output_view(call.dout)

    def request_argument_gradient(self, name: str) -> None:
        """Adds an additive "mask" of zeros or "sinks" to the step, with its gradient."""
        call, shape = self.call, self.shape
        if name == "mask":
            call.gradients |= abi.DMASK
            for member in ("mask", "dmask"):
                setattr(
                    call, member, self.make_tensor(member, shape.heads, shape.q_len, shape.kv_len)
                )
            return
        call.gradients |= abi.DSINKS
        data = bytes(4 * shape.heads)
        call.sinks = _buffers.make_tensor("sinks", data, "float32", shape.heads).data
        call.dsinks = _buffers.make_tensor("dsinks", data, "float32", 1, shape.heads, 1, 1)

    def request_output(self, name: str) -> Any:
        """Adds "lse", "dlse" or "weights" with a last axis of size 1, and returns its view."""
        shape = self.shape
        dtype = "float64" if shape.dtype == "float64" else "float32"
        tensor = self.make_tensor(name, shape.heads, shape.q_len, 1, dtype)
        setattr(self.call, name, tensor)
        return self._bound.arrays.make_output_view(tensor)


def count_nonzero(view: Any) -> int:
    """NaN counts as zero, since it is no evidence of a dependency."""
    return int(((view != 0) & (view == view)).sum())
