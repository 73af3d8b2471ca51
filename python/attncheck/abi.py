"""The structs of attncheck/backend.h, and the worker library that takes them."""

import ctypes as c
from functools import cache
from pathlib import Path

ABI_VERSION = 1
OK, UNSUPPORTED, ERROR, FATAL = range(4)
COPIES_INPUTS, COPIES_OUTPUT = 1, 2

# NumPy and PyTorch agree on these names.
DTYPE_NAMES = {
    0x11002: "float16",
    0x11004: "bfloat16",
    0x12002: "float32",
    0x14002: "float64",
    0x10806: "bool",
    0x12000: "int32",
}
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}


def element_bytes(dtype: int) -> int:
    return dtype >> 11 & 0x1F


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("dtype", c.c_uint32),
        ("rank", c.c_int32),
        ("shape", c.c_int64 * 4),
        ("stride", c.c_int64 * 4),
        ("storage", c.c_void_p),
        ("storage_bytes", c.c_size_t),
    )


class Call(c.Structure):
    """Pointers read as addresses, or as None when the argument is absent."""

    _fields_ = (
        ("size", c.c_uint32),
        ("threads", c.c_int32),
        ("variant", c.c_int32),
        ("batch", c.c_int32),
        ("q", Tensor),
        ("k", Tensor),
        ("v", Tensor),
        ("out", Tensor),
        ("scale", c.c_double),
        ("bottom_right", c.c_int32),
        ("causal", c.c_int32),
        ("prefix", c.c_int64),
        ("window_left", c.c_int64),
        ("window_right", c.c_int64),
        ("chunk", c.c_int64),
        ("kv_begin", c.c_void_p),
        ("kv_end", c.c_void_p),
        ("q_begin", c.c_void_p),
        ("q_end", c.c_void_p),
        ("kv_hole", c.c_void_p),
        ("q_document", c.c_void_p),
        ("kv_document", c.c_void_p),
        ("mask", Tensor),
        ("softcap", c.c_double),
        ("alibi_slopes", c.c_void_p),
        ("sinks", c.c_void_p),
        ("lse", Tensor),
        ("weights", Tensor),
        ("q_offsets", c.c_void_p),
        ("kv_offsets", c.c_void_p),
        ("page_table", c.c_void_p),
        ("pages_per_sequence", c.c_int64),
        ("k_new", Tensor),
        ("v_new", Tensor),
        ("num_splits", c.c_int32),
        ("tuning", c.c_int32),
    )


class Reply(c.Structure):
    _fields_ = (
        ("size", c.c_uint32),
        ("precision", c.c_uint32),
        ("path", c.c_char * 48),
        ("message", c.c_char * 4096),
        ("compile_seconds", c.c_double),
    )


Run = c.CFUNCTYPE(c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p)


class Backend(c.Structure):
    _fields_ = (
        ("size", c.c_uint32),
        ("abi_version", c.c_uint32),
        ("version", c.c_char_p),
        ("takes", c.c_char_p),
        ("supports", c.c_char_p),
        ("declares", c.c_char_p),
        ("variants", c.c_char_p),
        ("unavailable", c.c_char_p),
        ("catalog", c.c_char_p),
        ("effort", c.c_double),
        ("timeout", c.c_double),
        ("context", c.c_void_p),
        ("run", Run),
        ("mask_builder", c.c_void_p),
        ("model", c.c_void_p),
        ("unpassed_parameters", c.c_char_p),
        ("copies", c.c_uint32),
    )


def prefix() -> Path:
    """The folder with bin/, lib/ and include/: this one in a wheel, or else the one above lib/."""
    package = Path(__file__).parent
    return package if (package / "bin").is_dir() else package.parents[3]


@cache
def library() -> c.CDLL:
    return c.CDLL(str(prefix() / "lib" / "attncheck" / "libattncheck_worker.so"))
