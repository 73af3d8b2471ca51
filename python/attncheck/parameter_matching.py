"""Infers the roles of a mask builder's or a model's parameters from their names."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from attncheck.adapter import LoadError
from attncheck.parameter_names import COMMON_NAMES, Role

SOURCE = re.compile(r"(src|source|enc|encoder|memory)(_|$)|inp$|seq_k$")
TARGET = re.compile(r"(tgt|trg|tar|target|dec|decoder)(_|$)|seq_q$")
ROLES = {
    "ids": r"|(input_|token_)?ids|idx|(input_)?tokens|seqs?|sequences?|x|inputs?|batch|text",
    "pad_id": r"pad(ding)?(_token)?(_id|_idx|_index|_value)?",
    "lengths": r"(seq_?|sequence_|valid_|input_)?(lengths|lens)",
    "size": r"(max_?)?(seq_?|sequence_|q_|query_)?(len|length)|size|sz|n|l|t",
    "key_count": r"(k|kv|key)_(len|length)",
    "shape": r"(input_|input_ids_)?shape",
    "batch": r"batch_size|bsz|b",
    "heads": r"(num_|n_?)?heads?",
    "dtype": r"dtype",
    "device": r"device",
    "past": r"past(_key_values)?(_len|_length)|past|offset|start_pos"
    r"|past_(seq|kv)_?len(gth)?",
    "window": "|".join(COMMON_NAMES[Role.WINDOW] + COMMON_NAMES[Role.WINDOW_LEFT]),
    "prefix": r"prefix(_len|_length)?",
    "real": r"((attention|attn|att)_)?mask",
    "pads": r"(key_)?pad(ding)?_mask",
    "cache": r"(kv_)?cache|past_key_values|state",
    "weights": r"(need|return|output)_(weights|attn|attentions?)",
}


@dataclass
class Parameter:
    name: str
    role: str
    side: str  # "source", "target", or "" if the name has neither prefix
    is_optional: bool
    is_positional_only: bool


def parse_parameter_name(name: str) -> tuple[str, str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()  # seqLen is seq_len.
    side, rest = "", name
    for candidate, pattern in (("source", SOURCE), ("target", TARGET)):
        if match := pattern.match(name):
            side, rest = candidate, rest[match.end() :]
    return next((role for role, names in ROLES.items() if re.fullmatch(names, rest)), ""), side


def infer_aliases(names: list[str], common_signatures: Iterable[str]) -> dict[str, str]:
    """Maps unknown `names` to those of the unique common signature that fits the known ones."""
    known = [parse_parameter_name(name)[0] for name in names]
    matches = [
        other
        for other in map(str.split, common_signatures)
        if len(other) == len(names)
        and all(
            role in ("", parse_parameter_name(name)[0])
            for role, name in zip(known, other, strict=True)
        )
    ]
    return {
        n: matches[0][index]
        for index, n in enumerate(names)
        if len(matches) == 1 and not known[index]
    }


def match_parameters(
    function: Any, roles: Collection[str], usage: str, common_signatures: Iterable[str] = ()
) -> list[Parameter]:
    """Returns the parameters with one of `roles`. Raises LoadError if another is required."""
    if inspect.isclass(function) or not callable(function):
        raise LoadError(
            f"the target is a {type(function).__name__}; expected a function like {usage}"
        )
    signature = inspect.signature(getattr(function, "forward", function))
    required = [p.name for p in signature.parameters.values() if p.default is p.empty]
    aliases = infer_aliases(required, common_signatures)
    matched: list[Parameter] = []
    for p in signature.parameters.values():
        role, side = parse_parameter_name(aliases.get(p.name, p.name))
        is_optional = p.default is not p.empty
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or (is_optional and role not in roles):
            continue
        if role not in roles:
            raise LoadError(
                f"unrecognized required parameter '{p.name}'; expected names as in {usage}"
            )
        matched.append(Parameter(p.name, role, side, is_optional, p.kind == p.POSITIONAL_ONLY))
    if not matched:
        raise LoadError(f"the target's signature is {signature}; expected one like {usage}")
    resolve_sides(matched)
    return matched


def list_unpassed_parameters(function: Any, passed: Iterable[Parameter]) -> list[str]:
    """Returns the parameters of `function` that keep their defaults."""
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    passed_names = {p.name for p in passed}
    prefixes: dict[object, str] = {
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    return [prefixes.get(p.kind, "") + p.name for p in parameters if p.name not in passed_names]


def resolve_sides(parameters: list[Parameter]) -> None:
    """A lone `src` is the target side. With `decoder_input_ids`, `input_ids` is the source."""
    sides = {p.side for p in parameters if p.role in ("ids", "lengths", "size")}
    ids_sides = {p.side for p in parameters if p.role == "ids"}
    default_side = "source" if ids_sides == {"", "target"} else "target"
    has_source = (
        default_side == "source" or sides >= {"source", "target"} or ids_sides == {"", "source"}
    )
    for p in parameters:
        p.side = (p.side or default_side) if has_source else "target"


def invoke_function(
    function: Any, parameters: Iterable[Parameter], value: Callable[[Parameter], Any]
) -> Any:
    """Calls `function` with `value(p)` for each parameter. None keeps an optional one's default."""
    values = [(p, value(p)) for p in parameters]
    keywords = {
        p.name: v
        for p, v in values
        if not p.is_positional_only and (v is not None or not p.is_optional)
    }
    return function(*(v for p, v in values if p.is_positional_only), **keywords)


def find_integer_attribute(target: Any, names: str, searches_file: bool = True) -> int | None:
    """Returns an int whose name matches `names` on `target`, its config or its module's globals."""
    owner = getattr(target, "__self__", target)
    function = getattr(target, "forward", target)
    namespaces = [
        getattr(p, "__dict__", {}) for p in (owner, type(owner), getattr(owner, "config", 0))
    ]
    for namespace in (*namespaces, getattr(function, "__globals__", {}) if searches_file else {}):
        for name, value in namespace.items():
            if type(value) is int and re.fullmatch(names, name.lower()):
                return value
    return None
