"""mask: a function that builds an attention mask. Parameter names determine its arguments."""

import ctypes
import importlib
import sys
from typing import Any

from attncheck import abi, target_callbacks
from attncheck.adapter import Adapter, InvalidOutputError
from attncheck.arrays import Arrays, NumpyArrays, TorchArrays
from attncheck.length_limit import find_length_limit, format_length_limit
from attncheck.load_context import LoadContext
from attncheck.parameter_matching import (
    ROLES,
    Parameter,
    find_integer_attribute,
    invoke_function,
    list_unpassed_parameters,
    match_parameters,
)
from attncheck.probing import HostBuffers, encode_values
from attncheck.tables import (
    get_dtype_info,
    list_float_dtypes,
)

COMMON_SIGNATURES = (
    "ids pad_id",
    "size",
    "shape dtype device past_length",
    "lengths max_len",
    "src tgt",
)
USAGE = " or ".join(f"({names.replace(' ', ', ')})" for names in COMMON_SIGNATURES)
CAPABILITIES = {
    role: role for role in ("ids", "lengths", "pad_id", "past", "dtype", "window", "prefix")
}
CAPABILITIES |= {"real": "key_mask", "key_count": "past"}
SUPPORTED_ROLES = {*CAPABILITIES, "size", "shape", "batch", "heads", "device"}
HEAD_COUNT = 2
IS_CPU_ONLY = True
MAX_PROBED_LENGTH = 4200


def match_builder_parameters(function: Any) -> list[Parameter]:
    parameters = match_parameters(function, SUPPORTED_ROLES, USAGE, COMMON_SIGNATURES)
    sizes = [p for p in parameters if p.role == "size"]
    # In a signature such as (length, max_len), the first size holds the per-sequence lengths.
    if len(sizes) == 2 and sizes[0].side == sizes[1].side:
        sizes[0].role = "lengths"
    if {"real", "past"} & {p.role for p in parameters} == {"real"}:
        # Omit an optional size: a key mask then broadcasts to any query count.
        return [p for p in parameters if not (p.role == "size" and p.is_optional)]
    return parameters


class MaskBuilderAdapter:
    def __init__(self, function: Any, use_torch: bool) -> None:
        self.function = function
        self.parameters = match_builder_parameters(function)
        self.arrays: Arrays = TorchArrays() if use_torch else NumpyArrays()
        self.library: Any = importlib.import_module("torch" if use_torch else "numpy")
        self.use_torch = use_torch
        self.roles = {p.role for p in self.parameters}
        # Such a builder sizes the mask by max(lengths), so append one unpadded sequence.
        self.adds_sequence = self.roles - {"dtype", "device"} == {"lengths"}
        self.live_arrays: list[Any] = []

    def make_int64_array(self, values: Any) -> Any:
        return self.library.asarray(values, dtype=self.library.int64)

    def get_argument(self, p: Parameter, call: abi.MaskCall) -> Any:
        tokens = call.source if p.side == "source" else call.tokens
        batch, length = tokens.ids.shape[2:]
        match p.role:
            case "ids":
                return self.make_int64_array(self.arrays.make_view(tokens.ids))
            case "real":
                return self.make_int64_array(
                    self.arrays.make_view(tokens.real if p.side == "source" else call.keys)
                )
            case "lengths":
                lengths = self.arrays.make_view(tokens.real).sum(-1).tolist()
                return self.make_int64_array(lengths + [length] * self.adds_sequence)
            case "shape":
                return (self.library.Size if self.use_torch else tuple)((batch, length))
            case "dtype":
                return getattr(self.library, get_dtype_info(call.dtype).array_library_name)
            case "device":
                return self.library.device("cpu") if self.use_torch else "cpu"
            case "window":
                return call.window if call.window >= 0 else None
            case "pad_id" | "past" | "prefix":
                return getattr(call, p.role)
        sizes = {
            "size": length,
            "key_count": call.past + length,
            "batch": batch,
            "heads": HEAD_COUNT,
        }
        return sizes[p.role]

    def build_masks(self, call_address: int, result_address: int) -> None:
        call = abi.MaskCall.from_address(call_address)
        returned = invoke_function(
            self.function, self.parameters, lambda p: self.get_argument(p, call)
        )
        if isinstance(returned, dict):
            returned = tuple(returned.values())
        is_sequence = isinstance(returned, tuple) or (
            isinstance(returned, list) and any(hasattr(mask, "shape") for mask in returned)
        )
        masks = [mask for mask in returned if mask is not None] if is_sequence else [returned]
        if len(masks) > abi.MOST_MASKS:
            raise InvalidOutputError(f"the builder returned more than {abi.MOST_MASKS} masks")
        result = abi.Masks.from_address(result_address)
        self.live_arrays = []
        result.count = len(masks)
        for index, mask in enumerate(masks):
            result.masks[index] = target_callbacks.make_tensor_view(
                mask[:-1] if self.adds_sequence else mask, self.live_arrays
            )

    def accepts_length(self, length: int, pad_id: int) -> bool:
        """Returns False if the mask is truncated, as a slice of a precomputed mask can be."""
        buffers = HostBuffers()
        id_bytes = encode_values((pad_id + 1,), "int32") * length
        ids = buffers.make_tensor("ids", id_bytes, "int32", 1, length)
        real = buffers.make_tensor("real", b"\1" * length, "bool", 1, length)
        tokens = abi.Tokens(ids, real)
        call = abi.MaskCall(
            dtype=abi.F32,
            tokens=tokens,
            source=tokens,
            keys=real,
            pad_id=pad_id,
            window=2,
            prefix=1,
        )
        result = abi.Masks()
        self.build_masks(ctypes.addressof(call), ctypes.addressof(result))
        self.live_arrays = []
        return not any(1 < mask.shape[3] < length for mask in result.masks[: result.count])


def load_adapter(function: Any, context: LoadContext) -> Adapter:
    declared_library = context.declaration.arrays
    builder = MaskBuilderAdapter(
        function, declared_library == "torch" if declared_library else "torch" in sys.modules
    )
    capabilities = {CAPABILITIES[role] for role in builder.roles if role in CAPABILITIES}
    if any(p.side == "source" for p in builder.parameters):
        capabilities.add("source")
    pad_id = max(0, find_integer_attribute(function, ROLES["pad_id"]) or 0)
    pad_id_note = (
        f", pad id {pad_id}" if "ids" in capabilities and "pad_id" not in capabilities else ""
    )
    limit = find_length_limit(lambda n: builder.accepts_length(n, pad_id), MAX_PROBED_LENGTH)
    missing = [d for d in list_float_dtypes() if not hasattr(builder.library, d.array_library_name)]
    dtype_limit = " ".join(f"dtype!={info.name}" for info in missing if "dtype" in capabilities)
    return Adapter(
        target_callbacks.reject_kernel_call,
        takes=" ".join(sorted(capabilities)),
        supports=f"{dtype_limit} {format_length_limit(limit)}".strip(),
        unpassed_parameters=list_unpassed_parameters(function, builder.parameters),
        interpretations=[f"accepts at most {limit} tokens"] if limit else [],
        version=builder.arrays.version + pad_id_note,
        effort=1,
        mask_builder=abi.MaskBuilder(
            ctypes.sizeof(abi.MaskBuilder),
            pad_id,
            abi.MaskBuilderBuild(target_callbacks.make_target_callback(builder.build_masks)),
        ),
    )
