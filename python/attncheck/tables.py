"""The dtype table and the tensor table, as the worker library exports them.

spec/include/attncheck/dtype.h and spec/tensor_table.h document the columns. The tables are loaded
on first use, so that `import attncheck` loads no library.
"""

import ctypes
import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from attncheck.abi import Call
from attncheck.library import load_worker_library


@dataclass(frozen=True)
class DtypeInfo:
    name: str  # as in `supports`
    code: int
    aliases: list[str]
    array_library_name: str  # the same in NumPy and PyTorch
    bit_count: int
    is_float: bool

    @property
    def byte_count(self) -> int:
        return self.bit_count // 8


@dataclass(frozen=True)
class TensorInfo:
    name: str
    offset: int
    is_array: bool  # a pointer to contiguous elements, not an attncheck_tensor
    role: str
    shape: list[str]
    index_space: str
    dtype: str | None
    dtype_field: str | None
    layout_field: str | None
    takes: list[str]
    gradient_of: str | None
    gradient_bit: int


def get_kv_len(call: Call) -> int:
    kv_len: int = call.k.shape[2] * (call.pages_per_sequence if call.page_table else 1)
    return kv_len


_AXIS_SIZES: dict[str, Callable[[Call], int]] = {
    "1": lambda call: 1,
    "batch": lambda call: call.batch,
    "batch+1": lambda call: call.batch + 1,
    "heads": lambda call: call.q.shape[1],
    "kv_heads": lambda call: call.k.shape[1],
    "q_len": lambda call: call.q.shape[2],
    "kv_len": get_kv_len,
    "head_dim": lambda call: call.q.shape[3],
    "v_dim": lambda call: call.v.shape[3],
    "pages_per_sequence": lambda call: call.pages_per_sequence,
}


def _load_rows(table_name: str, row_type: Any) -> list[Any]:
    describe_tables = load_worker_library().attncheck_describe_tables
    describe_tables.restype = ctypes.c_char_p
    rows = json.loads(describe_tables())[table_name]
    return [row_type(*(row[column.name] for column in fields(row_type))) for row in rows]


@cache
def list_dtypes() -> list[DtypeInfo]:
    return _load_rows("dtypes", DtypeInfo)


def list_float_dtypes() -> list[DtypeInfo]:
    return [info for info in list_dtypes() if info.is_float]


@cache
def get_dtype_info(key: int | str) -> DtypeInfo:
    """`key` is a code or either name of a dtype. Raises KeyError if it has no row."""
    for info in list_dtypes():
        if key in (info.code, info.name, info.array_library_name):
            return info
    raise KeyError(f"unknown dtype {key!r}")


def find_array_library_dtype(name: str) -> DtypeInfo | None:
    return next((info for info in list_dtypes() if info.array_library_name == name), None)


@cache
def list_tensors() -> list[TensorInfo]:
    return _load_rows("tensors", TensorInfo)


@cache
def list_backward_tensors() -> list[TensorInfo]:
    return _load_rows("backward_tensors", TensorInfo)


@cache
def list_serving_tensors() -> list[TensorInfo]:
    return _load_rows("serving_tensors", TensorInfo)


@cache
def list_input_gradients() -> list[TensorInfo]:
    return [info for info in list_backward_tensors() if info.role == "input_gradient"]


@cache
def get_tensor_info(name: str) -> TensorInfo:
    return {info.name: info for info in (*list_tensors(), *list_serving_tensors())}[name]


def compute_array_shape(call: Call, info: TensorInfo) -> tuple[int, ...]:
    return tuple(_AXIS_SIZES[axis](call) for axis in info.shape)
