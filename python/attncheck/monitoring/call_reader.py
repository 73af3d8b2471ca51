"""Translates the arguments of an attention function into those of the oracle."""

import inspect
import itertools
import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from attncheck.binding.roles import OPTION_ROLES, find_role
from attncheck.oracle import is_tensor

Arguments = dict[str, Any]  # keywords of assert_close(), and q, k, v and out

SUITE_AXES = "bhld"
SDPA_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
TRANSFORMERS_NAMES = ("module", "query", "key", "value", "attention_mask")
# The layouts of Q, and of K and V. "hld" also covers PyTorch's three axes.
LAYOUT_PAIRS = (
    *((layout, layout) for layout in ("bhld", "blhd", "hld", "bld", "lhd", "ld")),
    *itertools.product(("bhd", "lhd"), ("blhd", "bhld")),
)
# Roles whose values the oracle takes unchanged, and the oracle's names for them.
DIRECT_ROLES = {
    **{role: role for role in ("scale", "softcap", "alibi_slopes", "sinks", "page_table")},
    **{role: role for role in ("q_offsets", "kv_offsets", "window_left", "window_right")},
    "kv_lens": "kv_end",
    "q_lens": "q_end",
}
# The other roles that are read, or that cannot change the result. Any further role is unsupported.
OTHER_ROLES = frozenset(
    "q k v out module offsets training lse_buffer return_lse return_weights batch heads kv_heads "  # noqa: SIM905
    "group head_dim length q_len kv_len q_dtype max_length max_q_len max_kv_len page_size "
    "seed".split()
)
JOINED_ROLES = {"qkv", "kv"}
# Keywords of a py: backend that have no role.
SPEC_KEYWORDS = (
    "bottom_right",
    "prefix",
    "chunk",
    "kv_begin",
    "q_begin",
    "q_end",
    "kv_hole",
    "q_document",
    "kv_document",
)

SUPPORTED_ROLES = OTHER_ROLES | {*DIRECT_ROLES, *SPEC_KEYWORDS, *OPTION_ROLES}

get_role = cache(find_role)


class UncheckableCallError(Exception):
    """The call cannot be compared with the oracle. The message is the reason."""


@dataclass(frozen=True)
class Interpretation:
    """What a signature leaves open."""

    layout: str = SUITE_AXES
    kv_layout: str = SUITE_AXES
    bottom_right: bool = False
    always_causal: bool = False
    inverts_mask: bool = False  # True hides a key in `mask`, and shows it in `key_padding_mask`
    window_counts_query: bool = True  # an integer window includes the query's own key


def list_interpretations(interface: str) -> list[Interpretation]:
    if interface in ("sdpa", "transformers"):
        return [Interpretation()]
    if interface == "flash":
        pairs = (("blhd", "blhd"), ("lhd", "lhd"), ("lhd", "blhd"))
        return [Interpretation(*pair, bottom_right=True) for pair in pairs]
    flags = itertools.product((False, True), (False, True), (False, True), (True, False))
    return [
        Interpretation(*pair, *values) for values, pair in itertools.product(flags, LAYOUT_PAIRS)
    ]


def convert_layout(array: Any, layout: str) -> Any:
    """Returns a view of `array`, whose axes are `layout`, with the suite's axes."""
    if len(array.shape) != len(layout):
        raise UncheckableCallError(
            f"a tensor has {len(array.shape)} axes, which fits no known layout"
        )
    axes = [*(axis for axis in SUITE_AXES if axis not in layout), *layout]
    array = array[(None,) * (len(axes) - len(layout))]
    for index, axis in enumerate(SUITE_AXES):
        if (source := axes.index(axis)) != index:
            array, axes[source], axes[index] = array.swapaxes(index, source), axes[index], axis
    return array


def get_output(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result


def is_zero(value: Any) -> bool:
    return isinstance(value, int) and value == 0


def is_floating_point(array: Any) -> bool:
    return "float" in str(array.dtype)


def is_plain_array(array: Any) -> bool:
    if not is_tensor(array):
        return hasattr(array, "shape")
    return type(array).__name__ in ("Tensor", "Parameter") and not (
        array.is_nested or array.is_meta
    )


def require_plain_array(array: Any) -> None:
    if not is_plain_array(array):
        raise UncheckableCallError(
            f"a {type(array).__name__} is not an array, or is nested or of a tensor subclass"
        )


@dataclass
class FunctionCall:
    interface: str
    values: dict[str, Any]  # by role; None is omitted
    keys: dict[str, int | str]  # by role: the argument's position or keyword
    unknown_names: frozenset[str]  # of the arguments that have no role and are not at their default

    def has_dropout(self) -> bool:
        return bool(self.values.get("dropout")) and self.values.get("training", True) is not False

    def simplify_interpretation(self, interpretation: Interpretation) -> Interpretation:
        """Resets the fields that cannot affect this call."""
        values = self.values
        has_mask = "mask" in values or "key_padding_mask" in values
        always_causal = interpretation.always_causal and "causal" not in self.keys
        is_positional = (
            always_causal
            or bool(values.get("causal"))
            or any(role.startswith(("window", "alibi", "chunk")) for role in values)
        )
        return replace(
            interpretation,
            bottom_right=interpretation.bottom_right
            and is_positional
            and "bottom_right" not in self.keys,
            always_causal=always_causal,
            inverts_mask=interpretation.inverts_mask and has_mask,
            window_counts_query=interpretation.window_counts_query
            or not isinstance(values.get("window"), int),
        )

    def get_layouts(self, interpretation: Interpretation) -> tuple[str, str]:
        if self.interface == "sdpa":
            layout = SUITE_AXES[-len(self.values["q"].shape) :]
            return layout, layout
        is_packed = "offsets" in self.values or "q_offsets" in self.values
        if is_packed and interpretation.layout != "lhd":
            raise UncheckableCallError("the axes of a packed call are not [tokens, heads, dim]")
        return interpretation.layout, interpretation.kv_layout

    def convert_output(self, array: Any, layout: str, q: Any, v_dim: int) -> Any:
        """Returns the output, or its gradient, with the suite's axes."""
        batch, heads, length, _ = q.shape
        if math.prod(array.shape) != batch * heads * length * v_dim:
            raise UncheckableCallError("the output's size does not match the inputs")
        if self.interface != "transformers" and array.shape[:-1] == self.values["q"].shape[:-1]:
            return convert_layout(array, layout)
        return convert_layout(array.reshape(batch, length, heads, v_dim), "blhd")

    def make_arguments(
        self, interpretation: Interpretation, result: Any, gradients: Arguments | None = None
    ) -> Arguments:
        """`gradients` may have dout, dq, dk and dv. Raises UncheckableCallError."""
        values = self.values
        tensors = {role: values[role] for role in "qkv"} | (gradients or {})
        tensors["out"] = values.get("out") if result is None else get_output(result)
        for array in tensors.values():
            require_plain_array(array)
        tensors = {name: t.detach() if is_tensor(t) else t for name, t in tensors.items()}
        layout, kv_layout = self.get_layouts(interpretation)
        arguments: Arguments = {}
        for name, array in tensors.items():
            if name.endswith("out"):
                arguments[name] = self.convert_output(
                    array, layout, arguments["q"], arguments["v"].shape[3]
                )
            else:
                arguments[name] = convert_layout(array, layout if name.endswith("q") else kv_layout)
        arguments |= {name: values[role] for role, name in DIRECT_ROLES.items() if role in values}
        if "offsets" in values:
            arguments["q_offsets"] = arguments["kv_offsets"] = values["offsets"]
        if isinstance(arguments.get("kv_end"), int):
            arguments["kv_end"] = [arguments["kv_end"]] * arguments["q"].shape[0]
        arguments["bottom_right"] = interpretation.bottom_right
        arguments |= {name: values[name] for name in SPEC_KEYWORDS if name in values}
        self.add_masks(arguments, interpretation)
        self.add_position_rules(arguments, interpretation)
        return arguments

    def add_position_rules(self, arguments: Arguments, interpretation: Interpretation) -> None:
        values = self.values
        causal = values.get("causal", interpretation.always_causal)
        window = values.get("window")
        if self.interface == "transformers":
            if "mask" in values:
                return  # The mask holds every rule.
            causal = values.get("causal", getattr(values.get("module"), "is_causal", True))
            q_len, kv_len = arguments["q"].shape[2], arguments["k"].shape[2]
            if causal and 1 < q_len < kv_len:
                raise UncheckableCallError("the alignment depends on the type of cache")
            arguments["bottom_right"] = True
        arguments["causal"] = bool(causal)
        if isinstance(window, tuple | list):
            arguments["window_left"], arguments["window_right"] = (
                -1 if w is None else w for w in window
            )
        elif window is not None and window > 0:
            arguments["window_left"] = window - interpretation.window_counts_query
            arguments["window_right"] = -1 if causal else arguments["window_left"]

    def add_masks(self, arguments: Arguments, interpretation: Interpretation) -> None:
        batch, _, q_len, _ = arguments["q"].shape
        for role in ("mask", "key_padding_mask", "bias"):
            if (mask := self.values.get(role)) is None:
                continue
            require_plain_array(mask)
            mask, rank = mask.detach() if is_tensor(mask) else mask, len(mask.shape)
            layout = SUITE_AXES[-rank:]
            if self.interface != "sdpa" and rank in (2, 3) and mask.shape[0] == batch:
                is_key_mask = role == "key_padding_mask" or batch != q_len
                layout = "bld" if rank == 3 else ("bd" if is_key_mask else layout)
            # Some models pass a mask that is longer than the keys.
            mask = convert_layout(mask, layout)[..., : arguments["k"].shape[2]]
            if is_floating_point(mask):
                arguments["bias"] = arguments["bias"] + mask if "bias" in arguments else mask
                continue
            is_hidden_true = interpretation.inverts_mask != (role == "key_padding_mask")
            mask = mask == 0 if is_hidden_true else mask != 0
            arguments["mask"] = arguments["mask"] & mask if "mask" in arguments else mask


def get_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """Returns the named parameters of `function`, or none if it has no signature."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return {}
    return {n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def identify_interface(names: list[str]) -> str:
    if not names or names[3:6] == list(SDPA_NAMES[3:6]):
        return "sdpa"
    if get_role(names[0]) == "module":
        return "transformers"
    return "flash" if {"softmax_scale", "window_size", "alibi_slopes"} <= set(names) else ""


class CallReader:
    def __init__(self, function: Any, interface: str = "") -> None:
        """`interface` is "sdpa", "transformers", "flash", or "" to infer it."""
        parameters = {} if interface == "sdpa" else get_parameters(function)
        self._names = list(parameters)
        self.interface = interface or identify_interface(self._names)
        self.interpretations = list_interpretations(self.interface)
        documented_names = {"sdpa": SDPA_NAMES, "transformers": TRANSFORMERS_NAMES}.get(
            self.interface, ()
        )
        self._names += documented_names[len(self._names) :]
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        self._roles = {name: get_role(name) for name in self._names}
        if not {"q", "k", "v"} <= set(self._roles.values()):
            inputs = [name for name, role in self._roles.items() if role != "module"][:3]
            if not JOINED_ROLES & {self._roles[name] for name in inputs}:
                self._roles |= dict(zip(inputs, "qkv", strict=False))

    def read_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionCall:
        """Raises UncheckableCallError."""
        keys: dict[str, int | str] = {name: name for name in (*self._defaults, *kwargs)}
        keys |= {name: index for index, name in enumerate(self._names[: len(args)])}
        values = self._defaults | kwargs | dict(zip(self._names, args, strict=False))
        call = FunctionCall(self.interface, {}, {}, frozenset())
        unknown_names = {f"number {index + 1}" for index in range(len(self._names), len(args))}
        for name, value in values.items():
            role = name if name in SPEC_KEYWORDS else self._roles.get(name) or get_role(name)
            if role is None:
                if value is not None and value is not self._defaults.get(name):
                    unknown_names.add(name)
            elif value is None:
                call.keys.setdefault(role, keys[name])
            elif role not in SUPPORTED_ROLES and value is self._defaults.get(name):
                continue
            elif role in call.values or not (role in SUPPORTED_ROLES or is_zero(value)):
                raise UncheckableCallError(f"the argument {name} is not supported")
            else:
                call.keys[role], call.values[role] = keys[name], value
        if not call.values.keys() >= {"q", "k", "v"}:
            raise UncheckableCallError("the call has no separate q, k and v")
        # transformers passes every keyword of the model on to its attention function.
        call.unknown_names = frozenset(() if self.interface == "transformers" else unknown_names)
        return call


def replace_arguments(
    call: FunctionCall, args: tuple[Any, ...], kwargs: dict[str, Any], values: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns `args` and `kwargs` with the new `values`, which are given by role."""
    by_key = {call.keys[role]: value for role, value in values.items()}
    new_args = tuple(by_key.get(index, value) for index, value in enumerate(args))
    return new_args, kwargs | {key: value for key, value in by_key.items() if isinstance(key, str)}
