"""The keys of a contract's [interface] table, and the values that each accepts."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from attncheck.adapter import LoadError
from attncheck.arguments import Settings
from attncheck.arguments.mask import COMMON_AXES, MASK_POLARITIES
from attncheck.arguments.scalars import SCALE_MEANINGS
from attncheck.arguments.window import WINDOW_MEANINGS
from attncheck.binding.roles import ALL_ROLES
from attncheck.binding.serving_values import DESCALE_SHAPES, FORMATS

PARAMETER_SUFFIX = "_parameter"


def _list_choices(values: Iterable[str]) -> tuple[str, str]:
    return "|".join(map(re.escape, values)), f"one of {', '.join(values)}"


_FLAG = _list_choices(("yes", "no"))
_NAMES = r"\w+(,\w+)*", "parameter names, separated by commas"
_ELEMENT = r"tuple\[\d\]|dict\[\w+\]", "an element of the result, such as tuple[1] or dict[lse]"
# No axis occurs twice.
_LAYOUT = r"(?!.*(\w).*\1)([bhld23]|\([bhld23]+\))+", "axes such as bhld, bl(hd) or bl3hd"

# For each key: a regular expression for its values, and their description.
VALUE_PATTERNS = {
    "kind": _list_choices(("flash", "py", "library")),
    "library": _list_choices(("torch", "numpy", "jax")),
    "device": (r"cpu|cuda(:\d+)?", "cpu, cuda or cuda:N"),
    **dict.fromkeys(("layout", "kv_layout", "k_layout", "out_layout", "lse_layout"), _LAYOUT),
    "weights_layout": _LAYOUT,
    "packed": _FLAG,
    "paged": _FLAG,
    "align": _list_choices(("top_left", "bottom_right")),
    "always_causal": _FLAG,
    "result": (rf"array|{_ELEMENT[0]}", "array, or an element such as tuple[0]"),
    "result_dtype": _list_choices(("input", "wider")),
    "lse": (rf"buffer|array|{_ELEMENT[0]}", f"buffer, array, or {_ELEMENT[1]}"),
    "lse_base": _list_choices(("e", "2")),
    "weights": (rf"array|{_ELEMENT[0]}", f"array, or {_ELEMENT[1]}"),
    "scale_meaning": _list_choices(SCALE_MEANINGS),
    "descale": _list_choices(DESCALE_SHAPES),
    "required_format": _list_choices((*FORMATS, "fp8_q")),
    "indices_layout": _LAYOUT,
    "training": _FLAG,
    "dropout_meaning": _list_choices(("rate", "module")),
    "softcap_off": _list_choices(("0", "none")),
    "window_meaning": _list_choices(WINDOW_MEANINGS),
    "window_unbounded": _list_choices(("-1", "none", "full_length")),
    "window_off": _list_choices(("none", "full_length")),
    "keywords": _NAMES,
    "required_keywords": _NAMES,
    **{
        f"{prefix}_{key}": pattern
        for prefix in ("mask", "key_padding_mask", "bias")
        for key, pattern in {
            "polarity": _list_choices(MASK_POLARITIES),
            "additive": _FLAG,
            "axes": _list_choices(COMMON_AXES),
            "broadcasts": _FLAG,
            "required": _FLAG,
        }.items()
    },
    **{role + PARAMETER_SUFFIX: _NAMES for role in ALL_ROLES},
}


def validate_settings(settings: Settings) -> None:
    """Raises LoadError for an unknown key or value."""
    for key, value in settings.items():
        if key not in VALUE_PATTERNS:
            raise LoadError(f"unknown key '{key}' in [interface]; docs/python.md lists the keys")
        pattern, description = VALUE_PATTERNS[key]
        if not re.fullmatch(pattern, value):
            raise LoadError(f"in [interface], {key} is '{value}'; expected {description}")


def get_result_elements(result: Any) -> dict[str, Any]:
    """Returns the elements of a kernel's result, keyed as in the `result` setting."""
    if isinstance(result, tuple | list):
        return {f"tuple[{index}]": element for index, element in enumerate(result)}
    if dataclasses.is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, Mapping):
        return {f"dict[{key}]": element for key, element in result.items()}
    return {"array": result}


def get_role_overrides(settings: Settings) -> dict[str, str]:
    """Maps each parameter name in a ROLE_parameter key to that role."""
    return {
        name: key.removesuffix(PARAMETER_SUFFIX)
        for key, names in settings.items()
        if key.endswith(PARAMETER_SUFFIX)
        for name in names.split(",")
    }
