"""Describes the arguments of docs/serving.md to the oracle, for reference() and assert_close()."""

import ctypes
import math
import numbers
from collections.abc import Callable
from typing import Any

from attncheck import abi
from attncheck.tables import get_dtype_info

SERVING_TENSORS = (
    *("q_descale", "k_descale", "v_descale", "qv", "indices", "block_mask", "tree_mask"),
    *("k_new", "v_new", "rotary_cos", "rotary_sin"),
)
SERVING_OPTIONS = (*SERVING_TENSORS, "q_block", "kv_block", "rotary_interleaved")
CODE_FORMATS = {abi.E4M3: abi.FORMAT_E4M3, abi.E5M2: abi.FORMAT_E5M2, abi.I8: abi.FORMAT_INT8}
# Keyed by the dtypes of the codes and of the descales. The codes of q4_0 are a subset of q8_0's.
BLOCK_FORMATS = {(abi.E4M3, abi.E8M0): abi.FORMAT_MXFP8, (abi.I8, abi.F16): abi.FORMAT_Q8_0}
REQUIRED_DTYPES = {"indices": abi.I32, "block_mask": abi.BOOL, "tree_mask": abi.BOOL}


def align_descale(descale: abi.Tensor, k: abi.Tensor) -> int:
    """Moves the axes of `descale` to those that the header gives them, and returns its kind."""
    if math.prod(descale.shape) == 1:
        return abi.DESCALE_TENSOR
    is_per_head = descale.rank == 2 and k.rank == 4
    missing_count = 2 if is_per_head else int(descale.rank == k.rank - 1)
    descale.shape = (*descale.shape, 1, 1)[missing_count:][:4]
    descale.stride = (*descale.stride, 0, 0)[missing_count:][:4]
    return abi.DESCALE_HEAD if is_per_head else abi.DESCALE_TOKEN


def set_formats(call: abi.Call) -> None:
    """Derives each input's format from the dtypes of its codes and descales."""
    kinds = set()
    for name in "qkv":
        codes, descale = getattr(call, name), getattr(call, f"{name}_descale")
        code_format = CODE_FORMATS.get(codes.dtype, abi.FORMAT_NONE)
        if descale.data and not code_format:
            raise TypeError(f"{name}_descale needs a {name} of fp8 or int8 codes")
        if (
            descale.data
            and (codes.dtype, descale.dtype) in BLOCK_FORMATS
            and descale.rank == codes.rank
        ):
            code_format = BLOCK_FORMATS[codes.dtype, descale.dtype]
        elif descale.data:
            kinds.add(align_descale(descale, call.k))
        setattr(call, f"{name}_format", code_format)
    if len(kinds) > 1:
        raise ValueError("q_descale, k_descale and v_descale must have the same kind of shape")
    call.descale = kinds.pop() if kinds else abi.DESCALE_NONE


def add_serving_arguments(
    call: abi.Call,
    options: dict[str, Any],
    make_tensor: Callable[[Any, str], abi.Tensor],
    live_arrays: list[Any],
) -> None:
    """Reads the SERVING_OPTIONS of `options`. New buffers are appended to `live_arrays`."""
    for name in SERVING_TENSORS:
        value = options.get(name)
        if isinstance(value, numbers.Real) and name.endswith("_descale"):
            live_arrays.append(scalar := ctypes.c_float(float(value)))
            setattr(call, name, abi.Tensor(ctypes.addressof(scalar), abi.F32, 0, (1, 1, 1, 1)))
        elif value is not None:
            setattr(call, name, tensor := make_tensor(value, name))
            if tensor.dtype != REQUIRED_DTYPES.get(name, tensor.dtype):
                expected = get_dtype_info(REQUIRED_DTYPES[name]).array_library_name
                raise TypeError(f"{name} has the dtype {value.dtype}; expected {expected}")
    set_formats(call)
    call.q_block, call.kv_block = options.get("q_block") or 0, options.get("kv_block") or 0
    if call.rotary_cos.data or call.rotary_sin.data:
        is_interleaved = options.get("rotary_interleaved", True)
        call.rotary = abi.ROTARY_INTERLEAVED if is_interleaved else abi.ROTARY_HALF
    if call.qv.data:  # as in FlashAttention 3
        call.scale = 1 / math.sqrt(call.q.shape[3] + call.v.shape[3])
