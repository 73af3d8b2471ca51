"""Computes the values of the roles for quantized inputs, MLA, sparse lists and rotary tables."""

from typing import Any

from attncheck import abi
from attncheck.abi import Call
from attncheck.binding.layout import Layout
from attncheck.binding.role_values import RoleContext, ValueGetter
from attncheck.tables import get_kv_len

# For each word of `takes`: the format of a call, and the dtype of its codes.
FORMATS = {
    "e4m3": (abi.FORMAT_E4M3, abi.E4M3),
    "e5m2": (abi.FORMAT_E5M2, abi.E5M2),
    "int8": (abi.FORMAT_INT8, abi.I8),
}
CODE_DTYPES = dict(FORMATS.values())
# For each value of the `descale` setting: the value of the field with that name.
DESCALE_SHAPES = {
    "scalar": "tensor",
    "float": "tensor",
    "one_element": "tensor",
    "batch_head": "head",
    "head": "head",
    "token": "token",
    "token_column": "token",
}
QUANTIZATION_WORDS = " ".join([*FORMATS, "tensor_descale", "head_descale", "token_descale"])


def has_serving_arguments(call: Call) -> bool:
    return bool(call.k_format or call.qv.data or call.indices.data or call.rotary)


def compute_descale_shape(call: Call, setting: str) -> tuple[int, int, int, int]:
    batch, heads, length, _ = call.k.shape
    shapes = {"tensor": (1, 1, 1, 1), "head": (call.batch, heads, 1, 1)}
    return shapes.get(DESCALE_SHAPES[setting], (batch, heads, length, 1))


def convert_token_descales(context: RoleContext, view: Any, keeps_column: bool = False) -> Any:
    array = context.convert_cache(view)
    shape = tuple(array.shape)
    return array[..., 0] if shape[-1] == 1 and not keeps_column else array


def make_descale_getter(name: str) -> ValueGetter:
    def get_descale(context: RoleContext) -> Any:
        call, arrays = context.call, context.arrays
        setting, tensor = context.settings.get("descale", "batch_head"), getattr(call, name)
        required_format = context.settings.get("required_format")
        if tensor.data:
            view = arrays.make_view(tensor)
        elif required_format == "fp8_q" or (required_format and name != "q_descale"):
            view = arrays.make_filled_array(compute_descale_shape(call, setting), 1, abi.F32)
        else:
            return None
        if setting == "float":
            return float(view[0, 0, 0, 0])
        if DESCALE_SHAPES[setting] == "token":
            array = convert_token_descales(context, view, setting == "token_column")
            return arrays.make_contiguous(array)
        if setting == "head":
            return arrays.make_contiguous(view[0, :, 0, 0])
        shapes = {"scalar": (), "one_element": (1,), "batch_head": view.shape[:2]}
        return arrays.make_contiguous(view).reshape(shapes[setting])

    return get_descale


def make_second_query(context: RoleContext) -> Any:
    tensor = context.call.qv
    return context.convert_queries(context.arrays.make_view(tensor)) if tensor.data else None


def make_index_view(context: RoleContext) -> Any:
    """Returns [batch, kv_heads, q_len, top_k]. A probe of a required parameter lists every key."""
    call, arrays = context.call, context.arrays
    if call.indices.data:
        return arrays.make_view(call.indices)
    if "topk_indices" not in context.required_roles:
        return None
    kv_len = get_kv_len(call)
    shape = call.q.shape[0], call.k.shape[1], call.q.shape[2], kv_len
    return arrays.copy_with_broadcast(arrays.make_int32_array(range(kv_len)), shape)


def make_topk_indices(context: RoleContext) -> Any:
    view = make_index_view(context)
    if view is None:
        return None
    layout = Layout(context.settings.get("indices_layout", context.settings.get("layout", "bhld")))
    if "h" not in layout.axes and not context.call.indices.data:
        view = view[:, :1]
    return context.arrays.make_contiguous(layout.convert_views(context.arrays, view))


def make_rotary_getter(name: str) -> ValueGetter:
    def get_table(context: RoleContext) -> Any:
        tensor = getattr(context.call, name)
        return context.arrays.make_view(tensor).reshape(tensor.shape[2:]) if tensor.data else None

    return get_table


def get_rotary_interleaved(context: RoleContext) -> bool | None:
    return context.call.rotary == abi.ROTARY_INTERLEAVED if context.call.rotary else None
