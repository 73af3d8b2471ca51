"""py: a function with the spec's own arguments. Its keywords determine its capabilities."""

from typing import Any

from attncheck.adapter import Adapter, LoadError
from attncheck.binding.preset import Preset
from attncheck.binding.preset_adapter import bind_preset, make_adapter
from attncheck.binding.role_values import RoleContext, ValueGetter, make_member_getter
from attncheck.binding.roles import TENSOR_ROLES, TensorRole
from attncheck.binding.serving_values import FORMATS, QUANTIZATION_WORDS
from attncheck.binding.signature import KernelSignature
from attncheck.load_context import LoadContext
from attncheck.tables import list_tensors

OPTIONAL_TENSORS = sorted((info for info in list_tensors() if info.takes), key=lambda t: t.offset)
# Each is passed under its own name. Kernel passes the mask, under any of its usual names.
OPTIONAL_INPUTS = [t for t in OPTIONAL_TENSORS if t.role == "input" and t.name != "mask"]


def list_required_inputs(capability: str) -> list[str]:
    """Returns the inputs that `capability` requires, with those that it introduces first."""
    required = [info for info in OPTIONAL_INPUTS if capability in info.takes]
    return [info.name for info in sorted(required, key=lambda info: info.takes.index(capability))]


# Maps each capability to the inputs that a function needs for it.
INPUT_GROUPS = {info.takes[0]: list_required_inputs(info.takes[0]) for info in OPTIONAL_INPUTS}
INPUT_ROLES = {
    info.name: TensorRole(
        " ".join(word for word, names in INPUT_GROUPS.items() if info.name in names),
        make_member_getter(info.name),
    )
    for info in OPTIONAL_INPUTS
}


def make_view_getter(name: str) -> ValueGetter:
    def get_view(context: RoleContext) -> Any:
        tensor = getattr(context.call, name)
        return context.arrays.make_view(tensor) if tensor.data else None

    return get_view


# The capabilities of each tensor of docs/serving.md. `takes` adds the block formats.
SERVING_TENSORS = {
    "q_descale": "fp8_q",
    "k_descale": QUANTIZATION_WORDS,
    "v_descale": "",
    **{name: name for name in ("qv", "indices", "block_mask", "tree_mask")},
}
SERVING_ROLES = {
    **{name: TensorRole(words, make_view_getter(name)) for name, words in SERVING_TENSORS.items()},
    "q_block": TensorRole("", lambda context: context.call.q_block or None),
    "kv_block": TensorRole("", lambda context: context.call.kv_block or None),
    "cache_batch_idx": TENSOR_ROLES["cache_indices"],
}
ROLES = (
    *(*SERVING_ROLES, "rotary_cos", "rotary_sin", "rotary_interleaved"),
    *("bottom_right", "prefix", "chunk", *INPUT_ROLES),
    *("return_lse", "return_weights", "out_dtype", "out"),
)
PRESET = Preset(
    usage="(q, k, v, *, scale, causal=False, mask=None)",
    documented={"causal": False}
    | dict.fromkeys(("scale", "window_left", "window_right", "mask", "bias", "softcap")),
    keywords={role: role for role in ROLES},
    roles=INPUT_ROLES | SERVING_ROLES,
    takes="strides inner_strides unaligned v_dim top_left",
    always_passes_scale=True,
    returns_requested_only=True,
)
KEYWORDS = {*PRESET.keywords, *PRESET.documented}


def make_arrays(function: Any, context: LoadContext) -> None:
    annotation = KernelSignature(function, {}, PRESET.usage).query_annotation
    takes_tensors = context.device != "cpu" or "Tensor" in annotation
    if (context.declaration.arrays or ("torch" if takes_tensors else "numpy")) == "torch":
        context.make_torch_arrays()
    else:
        context.make_numpy_arrays()


def load_adapter(function: Any, context: LoadContext) -> Adapter:
    make_arrays(function, context)
    bound = bind_preset(PRESET, function, context)
    parameters = bound.kernel.own_parameters
    incomplete = {word for word, names in INPUT_GROUPS.items() if not parameters.keys() >= {*names}}
    for name in sorted(parameters.keys() & INPUT_ROLES.keys()):
        capabilities = INPUT_ROLES[name].capabilities.split()
        if not incomplete >= set(capabilities):
            continue
        if name in bound.signature.parameters:
            group = " ".join(INPUT_GROUPS[capabilities[0]])
            raise LoadError(f"parameter '{name}' requires all of these parameters: {group}")
        if not parameters[name].is_required:
            del parameters[name]
    incomplete |= {word for word, (_, code) in FORMATS.items() if not bound.arrays.has_dtype(code)}
    adapter = make_adapter({0: bound}, context)
    adapter.takes = " ".join(word for word in adapter.takes.split() if word not in incomplete)
    return adapter
