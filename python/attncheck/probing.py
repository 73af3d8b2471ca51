"""Small load-time calls that distinguish the common interpretations of a kernel's parameters.

V is one-hot on the keys around one query, so that query's output row equals its attention weights.
A probe only selects an interpretation; it never produces a verdict.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from attncheck import abi
from attncheck.arrays import Arrays
from attncheck.probe_shapes import ProbeShape, generate_probe_shapes
from attncheck.tables import (
    get_dtype_info,
)

# Relative to the largest weight. Interpretations differ by more, and 16-bit rounding by less.
TOLERANCE = 0.08
BUFFER_ALIGNMENT = 256
GROUPED_HEADS, GROUPED_KV_HEADS = 4, 2
_STRUCT_FORMATS = {"float64": "d", "float32": "f", "float16": "e", "bool": "?", "int32": "i"}

# The query's weights on the keys around it, or the exception that the kernel raised.
ProbeResult = list[float] | BaseException


@dataclass(frozen=True)
class ProbeRequest:
    """The options of one probe call. `mask` applies to every fourth key."""

    has_scores: bool = False  # Otherwise Q is zero, and the scale and softcap have no effect.
    scale: float | None = None
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    mask: bool | float | None = None  # False hides those keys; a float is added to their scores.
    mask_axes: str = "bhqk"  # The mask has size 1 along the other axes.
    is_grouped: bool = False


def is_masked_key(index: int) -> bool:
    return index % 4 == 1


def are_weights_close(row: Sequence[float], expected: Sequence[float]) -> bool:
    allowed = TOLERANCE * max((abs(x) for x in expected if math.isfinite(x)), default=0)
    return all(
        a == b or abs(a - b) <= allowed or (math.isnan(a) and math.isnan(b))
        for a, b in zip(row, expected, strict=True)
    )


@cache
def encode_values(values: tuple[float, ...], dtype: str) -> bytes:
    if dtype != "bfloat16":
        return struct.pack(f"{len(values)}{_STRUCT_FORMATS[dtype]}", *values)
    return memoryview(encode_values(values, "float32")).cast("H")[1::2].tobytes()


def decode_values(data: bytes, dtype: str) -> list[float]:
    if dtype == "bfloat16":
        widened = b"".join(b"\0\0" + data[i : i + 2] for i in range(0, len(data), 2))
        return decode_values(widened, "float32")
    return [value for (value,) in struct.iter_unpack(_STRUCT_FORMATS[dtype], data)]


class HostBuffers:
    """Owns the memory of probe tensors. Buffers are never freed, since a kernel may retain them."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, int], ctypes.Array[ctypes.c_char]] = {}

    def make_tensor(self, name: str, data: bytes, dtype: str, *shape: int) -> abi.Tensor:
        """Returns a contiguous tensor at the start of a copy of `data`, which may be longer."""
        key = name, len(data)
        if key not in self._buffers:
            self._buffers[key] = ctypes.create_string_buffer(len(data) + BUFFER_ALIGNMENT)
        address = ctypes.addressof(self._buffers[key])
        address += -address % BUFFER_ALIGNMENT
        ctypes.memmove(address, data, len(data))
        sizes = (1, 1, 1, 1, *shape)[-4:]
        strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(4))
        code = get_dtype_info(dtype).code
        return abi.Tensor(address, code, len(shape), sizes, strides, address, len(data))


class Probe:
    """Calls an adapter's `run_call`, and keeps the first shape on which it does not raise."""

    def __init__(
        self,
        run_call: Callable[[abi.Call], object],
        arrays: Arrays,
        supports: str,
        bottom_right: bool = False,
        is_packed: bool = False,
        has_kv_lengths: bool = False,
        shape: ProbeShape | None = None,
    ) -> None:
        self._run_call = run_call
        self._arrays = arrays
        self._supports = supports
        self._bottom_right = bottom_right
        self._is_packed = is_packed
        self._has_kv_lengths = has_kv_lengths
        self._buffers = HostBuffers()
        self._shapes: list[ProbeShape] | None = None
        self._shape = shape

    def run_request(self, request: ProbeRequest) -> ProbeResult:
        if self._shape:
            return self._run_on_shape(request, self._shape)
        if self._shapes is None:
            self._shapes = generate_probe_shapes(
                f"{self._supports} batch=1" if self._is_packed else self._supports
            )
        errors = []
        for shape in self._shapes:
            result = self._run_on_shape(request, shape)
            if not isinstance(result, BaseException):
                self._shape = shape
                return result
            errors.append(result)
        return errors[0] if errors else NotImplementedError("no probe shape satisfies `supports`")

    def matches_weights(self, result: ProbeResult, request: ProbeRequest) -> bool:
        """Returns whether `result` holds the weights that `request` describes."""
        if isinstance(result, BaseException) or not self._shape:
            return False
        return are_weights_close(result, self._compute_weights(request, self._shape))

    def matches_either_causality(self, result: ProbeResult, request: ProbeRequest) -> bool:
        """Like matches_weights(), for a kernel whose window may make it causal."""
        return any(self.matches_weights(result, replace(request, causal=c)) for c in (False, True))

    def is_request_honored(self, request: ProbeRequest) -> bool:
        return self.matches_weights(self.run_request(request), request)

    def _locate_query(self, shape: ProbeShape) -> tuple[int, int, int]:
        """Returns the query's row, its position among the keys, and the first one-hot key."""
        row = shape.q_len * 3 // 8
        position = row + (shape.kv_len - shape.q_len if self._bottom_right else 0)
        first_key = max(0, min(position - shape.head_dim // 2, shape.kv_len - shape.head_dim))
        return row, position, first_key

    def _compute_weights(self, request: ProbeRequest, shape: ProbeShape) -> list[float]:
        _, position, first_key = self._locate_query(shape)
        scale = shape.head_dim**-0.5 if request.scale is None else request.scale
        right = 0 if request.causal or shape.causal else request.window_right
        weights = [0.0] * (shape.kv_len + shape.head_dim)
        for key in range(shape.kv_len):
            if 0 <= request.window_left < position - key or 0 <= right < key - position:
                continue
            score = scale * 2 * (key % 3) * request.has_scores
            if request.mask is not None and is_masked_key(key):
                score += -math.inf if request.mask is False else request.mask
            weights[key] = math.exp(score)
        total = sum(weights) or 1
        return [weight / total for weight in weights[first_key : first_key + shape.head_dim]]

    def _make_call(self, request: ProbeRequest, shape: ProbeShape) -> abi.Call:
        dtype, batch, head_dim = shape.dtype, shape.batch, shape.head_dim
        heads = GROUPED_HEADS if request.is_grouped else shape.heads
        kv_heads = GROUPED_KV_HEADS if request.is_grouped else shape.heads
        first_key = self._locate_query(shape)[2]
        nan = encode_values((math.nan,), dtype)

        def make_input(name: str, head_count: int, rows: list[tuple[int, float]]) -> abi.Tensor:
            """Each of `rows` is the column and the value of one row's only nonzero element."""
            data = b"".join(
                encode_values(tuple(value * (d == column) for d in range(head_dim)), dtype)
                for column, value in rows
            )
            # A kernel without grouped heads reads NaN past K and V, not unmapped memory.
            padding = nan * (batch * (heads - head_count) * len(rows) * head_dim)
            sizes = batch, head_count, len(rows), head_dim
            return self._buffers.make_tensor(
                name, data * batch * head_count + padding, dtype, *sizes
            )

        def make_int32_array(name: str, *values: int) -> int:
            data = encode_values(values, "int32")
            address: int = self._buffers.make_tensor(name, data, "int32", len(values)).data
            return address

        keys = range(shape.kv_len)
        call = abi.Call(
            size=ctypes.sizeof(abi.Call),
            threads=1,
            batch=batch,
            q=make_input("q", heads, [(0, 2.0 * request.has_scores)] * shape.q_len),
            k=make_input("k", kv_heads, [(0, key % 3) for key in keys]),
            v=make_input("v", kv_heads, [(key - first_key, 1) for key in keys]),
            out=make_input("out", heads, [(0, 0)] * shape.q_len),
            scale=1 / math.sqrt(head_dim) if request.scale is None else request.scale,
            bottom_right=self._bottom_right,
            causal=request.causal or shape.causal,
            window_left=request.window_left,
            window_right=request.window_right,
        )
        if request.mask is not None:
            is_boolean = request.mask is False
            mask_dtype = "bool" if is_boolean else dtype
            row = tuple(request.mask if is_masked_key(key) else is_boolean for key in keys)
            # The buffer has the full size, in case the kernel does not broadcast.
            data = encode_values(row, mask_dtype) * (batch * heads * shape.q_len)
            axis_sizes = {"b": batch, "h": heads, "q": shape.q_len, "k": shape.kv_len}
            sizes = [size if axis in request.mask_axes else 1 for axis, size in axis_sizes.items()]
            call.mask = self._buffers.make_tensor("mask", data, mask_dtype, *sizes)
        if self._is_packed:
            call.q_offsets = make_int32_array("q_offsets", 0, shape.q_len)
            call.kv_offsets = make_int32_array("kv_offsets", 0, shape.kv_len)
        if self._has_kv_lengths:
            call.kv_end = make_int32_array("kv_end", *[shape.kv_len] * batch)
        return call

    def _run_on_shape(self, request: ProbeRequest, shape: ProbeShape) -> ProbeResult:
        call = self._make_call(request, shape)
        try:
            self._arrays.begin_call(call)
            try:
                self._run_call(call)
            finally:
                self._arrays.end_call()
        except (Exception, SystemExit) as error:
            return error
        # The row is in the last head of the last sequence.
        row_bytes = shape.head_dim * get_dtype_info(call.out.dtype).byte_count
        offset = call.out.storage_bytes - (shape.q_len - self._locate_query(shape)[0]) * row_bytes
        return decode_values(ctypes.string_at(call.out.data + offset, row_bytes), shape.dtype)
