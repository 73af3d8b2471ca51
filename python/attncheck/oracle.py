"""Computes the reference output and its error bound for user-supplied tensors."""

import ctypes
import math
import os
import sys
from array import array as packed_array
from typing import Any, NamedTuple

from attncheck import abi
from attncheck.library import load_worker_library
from attncheck.serving_arguments import SERVING_OPTIONS, add_serving_arguments
from attncheck.tables import (
    compute_array_shape,
    find_array_library_dtype,
    list_serving_tensors,
    list_tensors,
)

ARRAY_TYPECODES = {"i32": "i", "bool": "B", "f32": "f"}
ALIASES = {"is_causal": "causal", "grad_output": "dout", "dbias": "dmask"}
RESULT_NAMES = ("out", "dout", "dlse", "dq", "dk", "dv", "dmask", "dsinks")
SCALAR_OPTIONS = (
    "causal",
    "bottom_right",
    "prefix",
    "window_left",
    "window_right",
    "chunk",
    "softcap",
)

# True in a worker that checks against a contract, where the kernel must compute its own result.
is_disabled = False


class Reference(NamedTuple):
    """Float64 arrays of the output's shape: PyTorch tensors if q is one, otherwise NumPy arrays."""

    out: Any
    bound: Any  # the maximum absolute error of each element of `out`


class NonFiniteInputError(ValueError):
    """An input is NaN or infinite outside the pads, so the call has no reference."""


class Mismatch(NamedTuple):
    is_failure: bool  # otherwise the comparison was vacuous
    message: str


def is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def convert_to_host_array(array: Any) -> Any:
    if is_tensor(array):
        return array.detach().cpu()
    import numpy

    needs_dlpack = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
    array = numpy.from_dlpack(array) if needs_dlpack else numpy.asarray(array)
    return array if array.flags.aligned and min(array.strides, default=0) >= 0 else array.copy()


def get_dtype_code(dtype: Any, name: str) -> int:
    dtype_name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    info = find_array_library_dtype(dtype_name)
    holds_codes = name in ("q", "k", "v", *SERVING_OPTIONS)
    if not info or not (info.is_float or info.code == abi.BOOL or holds_codes):
        raise TypeError(f"{name} has the unsupported dtype {dtype_name}")
    return info.code


class OracleCall:
    """An attncheck_call built from arrays, which it keeps alive."""

    def __init__(self, q: Any, k: Any, v: Any, options: dict[str, Any]) -> None:
        if is_disabled:
            raise RuntimeError(
                "a kernel under a contract cannot call attncheck.reference or assert_close"
            )
        self._live_arrays: list[Any] = []
        if not 2 <= len(q.shape) == len(k.shape) == len(v.shape):
            raise ValueError(
                "q, k and v must have the same trailing axes of [batch, heads, length, size]"
            )
        self.out_shape = (*q.shape[:-1], v.shape[-1])
        self.call = call = abi.Call(ctypes.sizeof(abi.Call), window_left=-1, window_right=-1)
        call.q, call.k, call.v = (
            self.make_tensor(q, "q"),
            self.make_tensor(k, "k"),
            self.make_tensor(v, "v"),
        )
        call.batch, _, _, head_dim = call.q.shape
        call.scale = 1 / math.sqrt(head_dim)
        self.bias = abi.Tensor()
        if options.get("q_offsets") is not None:
            call.batch = len(options["q_offsets"]) - 1
        if options.get("page_table") is not None:
            call.pages_per_sequence = len(options["page_table"][0])
        array_formats = {
            info.name: (ARRAY_TYPECODES[info.dtype], math.prod(compute_array_shape(call, info)))
            for info in (*list_tensors(), *list_serving_tensors())
            if info.is_array and info.dtype
        }
        add_serving_arguments(call, options, self.make_tensor, self._live_arrays)
        for option_name, value in options.items():
            name = ALIASES.get(option_name, option_name)
            is_ignored = name == "enable_gqa" or (name == "dropout_p" and value == 0)
            if value is None or is_ignored or name in SERVING_OPTIONS:
                continue
            if name in ("attn_mask", "mask", "bias"):
                self.add_mask(value, name)
            elif name in RESULT_NAMES:
                self.add_result(value, name)
            elif name in array_formats:
                setattr(call, name, self.pack_array(value, name, *array_formats[name]))
            elif name in (*SCALAR_OPTIONS, "scale"):
                setattr(call, name, value)
            else:
                raise TypeError(f"unsupported argument {name}={value!r}")
        if bool(call.q_document) != bool(call.kv_document):
            raise TypeError("q_document and kv_document must be passed together")

    def make_tensor(self, array: Any, name: str) -> abi.Tensor:
        self._live_arrays.append(array := convert_to_host_array(array))
        rank = len(array.shape)
        if rank > 4 or 0 in array.shape:
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}; expected at most 4 nonempty axes"
            )
        if is_tensor(array):
            address, strides = array.data_ptr(), array.stride()
        else:
            address, strides = array.ctypes.data, [s // array.itemsize for s in array.strides]
        shape = (1, 1, 1, 1, *array.shape)[-4:]
        code = get_dtype_code(array.dtype, name)
        return abi.Tensor(address, code, rank, shape, (0, 0, 0, 0, *strides)[-4:])

    def add_mask(self, array: Any, name: str) -> None:
        tensor = self.make_tensor(array, name)
        is_bool = tensor.dtype == abi.BOOL
        if name == ("bias" if is_bool else "mask"):
            raise TypeError(
                "mask must be boolean and bias floating-point; attn_mask accepts either"
            )
        if (self.call.mask if is_bool else self.bias).data:
            raise TypeError("a boolean attn_mask excludes mask, and an additive one excludes bias")
        if is_bool:
            self.call.mask = tensor
        else:
            self.bias = tensor

    def add_result(self, array: Any, name: str) -> None:
        # These lack the trailing axes of size 1 that attncheck_call gives them.
        index = {"dlse": (..., None), "dsinks": (..., None, None)}.get(name, ...)
        setattr(self.call, name, self.make_tensor(convert_to_host_array(array)[index], name))

    def pack_array(self, values: Any, name: str, typecode: str, count: int) -> int:
        flat = values.tolist() if hasattr(values, "tolist") else list(values)
        if flat and isinstance(flat[0], list | tuple):
            flat = [value for row in flat for value in row]
        if len(flat) != count:
            raise ValueError(f"{name} has {len(flat)} elements; expected {count}")
        self._live_arrays.append(packed := packed_array(typecode, flat))
        return packed.buffer_info()[0]

    def call_oracle(self, function: str, declares: str, *arguments: Any) -> abi.Reply:
        """Calls `function` of the worker library. reference.cc documents each one."""
        reply = abi.Reply()
        status = getattr(load_worker_library(), function)(
            ctypes.byref(self.call),
            ctypes.byref(self.bias),
            declares.encode(),
            ctypes.byref(reply),
            *arguments,
        )
        if status != abi.OK:
            error_type = NonFiniteInputError if status == abi.UNSUPPORTED else ValueError
            raise error_type(reply.message.decode(errors="replace"))
        return reply

    def write_reference(self, declares: str, out_address: int, bound_address: int) -> None:
        addresses = map(ctypes.c_void_p, (out_address, bound_address))
        self.call_oracle("attncheck_reference", declares, *addresses)

    def find_mismatch(self, declares: str, diagnoses: bool = True) -> Mismatch | None:
        reply = self.call_oracle("attncheck_compare", declares, ctypes.c_int32(diagnoses))
        message = reply.message.decode(errors="replace")
        return Mismatch(reply.path == b"failed", message) if reply.path else None

    def save_call(self, path: str | os.PathLike[str]) -> None:
        self.call_oracle("attncheck_save_call", "", os.fsencode(path))


def make_oracle_call(arguments: dict[str, Any]) -> OracleCall:
    """`arguments` holds q, k and v beside the options."""
    options = dict(arguments)
    return OracleCall(options.pop("q"), options.pop("k"), options.pop("v"), options)


def validate_declarations(declares: str) -> None:
    """Raises ValueError unless `declares` is a valid list of conventions."""
    reply = abi.Reply()
    if load_worker_library().attncheck_validate_declarations(
        declares.encode(), ctypes.byref(reply)
    ):
        raise ValueError(reply.message.decode(errors="replace"))


def reference(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    *,
    out_dtype: Any = None,
    declares: str = "",
    **options: Any,
) -> Reference:
    """Returns the exact output, and the error bound of a correct kernel.

    q, k and v are [batch, heads, length, size], as PyTorch tensors or anything that NumPy reads.
    `options` are the keywords of scaled_dot_product_attention, or those of a py: backend up to
    `sinks`. `declares` holds conventions, such as "precision=rounded_scores". The bound is for an
    output in `out_dtype`, by default q's.
    """
    oracle_call = OracleCall(q, k, v, {"attn_mask": attn_mask, **options})
    call = oracle_call.call
    default_dtype = abi.BF16 if call.q_format else call.q.dtype
    call.out.dtype = default_dtype if out_dtype is None else get_dtype_code(out_dtype, "the output")
    if is_tensor(q):
        torch = sys.modules["torch"]
        results = torch.empty(2, *oracle_call.out_shape, dtype=torch.float64, device="cpu")
        oracle_call.write_reference(declares, *(result.data_ptr() for result in results))
        return Reference(*results.to(q.device))
    import numpy

    results = numpy.empty((2, *oracle_call.out_shape))
    oracle_call.write_reference(declares, *(result.ctypes.data for result in results))
    return Reference(*results)


def compute_gradients(out: Any, dout: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Runs autograd for the `inputs` that require it. It keeps the graph, and sets no `.grad`."""
    inputs = {name: t for name, t in inputs.items() if is_tensor(t) and t.requires_grad}
    if not inputs or not getattr(out, "requires_grad", False):
        raise TypeError(
            "dout needs one of dq, dk and dv, or an `out` that PyTorch's autograd has recorded"
        )
    if len(set(map(id, inputs.values()))) < len(inputs):
        raise TypeError(
            "autograd sums the gradients of inputs that are one tensor; pass separate tensors"
        )
    gradients = sys.modules["torch"].autograd.grad(
        out, list(inputs.values()), dout, retain_graph=True, materialize_grads=True
    )
    return dict(zip(inputs, gradients, strict=True))


def assert_close(
    out: Any, q: Any, k: Any, v: Any, attn_mask: Any = None, *, declares: str = "", **options: Any
) -> None:
    """Raises AssertionError, with a diagnosis, unless `out` is within reference()'s bound.

    It also raises if the bound of any row exceeds that row's values, since zeros would pass there.
    A suggested `declares` is complete: it replaces the one that was given.

    With `dout`, the gradient of `out`, it also checks those of `dq`, `dk`, `dv`, `dmask` and
    `dsinks` that are given. If none is, it gets them from PyTorch's autograd.
    """
    __tracebackhide__ = True
    options = {ALIASES.get(name, name): value for name, value in options.items()}
    inputs = {
        "dq": q,
        "dk": k,
        "dv": v,
        "dmask": options.get("bias", attn_mask),
        "dsinks": options.get("sinks"),
    }
    if options.get("dout") is not None and not inputs.keys() & options.keys():
        options |= compute_gradients(out, options["dout"], inputs)
    elif missing := [name for name in inputs if name in options and options[name] is None]:
        raise AssertionError(f"{missing[0]} is None; omit it if that input needs no gradient")
    oracle_call = OracleCall(q, k, v, {"attn_mask": attn_mask, **options})
    if tuple(out.shape) != oracle_call.out_shape:
        raise AssertionError(f"out has shape {tuple(out.shape)}; expected {oracle_call.out_shape}")
    oracle_call.call.out = oracle_call.make_tensor(out, "out")
    if mismatch := oracle_call.find_mismatch(declares):
        raise AssertionError(
            ("" if mismatch.is_failure else "nothing was shown: ") + mismatch.message
        )
