"""Resolves a target to a callable, and assigns a role to each of its parameters."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attncheck.adapter import LoadError
from attncheck.binding.roles import (
    INPUT_NAMES,
    OFFSET_ROLES,
    OPTION_ROLES,
    PAGE_ROLES,
    TENSOR_ROLES,
    find_role,
)
from attncheck.parameter_names import COMMON_NAMES, NAMES_THAT_NEED_DEFAULT
from attncheck.reproducer import call_kernel

USAGE = "(q, k, v, causal=False, sm_scale=None)"
INPUT_ROLE_SETS = (("q", "k", "v"), ("q", "kv"), ("qkv",))
# Names that have a role only if the parameter is required, since they have other common meanings.
REQUIRED_ONLY_NAMES = {"b", "h", "d", "n", "o", "batch", "result", "indices"}
UNKNOWN_PARAMETER_ADVICE = (
    "give it a default, bind it with functools.partial, or state its role in a contract's "
    '[interface] table, as in causal_parameter = "NAME"'
)


@dataclass(frozen=True)
class KernelParameter:
    name: str
    default: Any = None  # also None if the parameter is required or forwarded
    is_required: bool = False
    is_forwarded: bool = False  # reached through **kwargs, so its default is unknown


def get_autograd_forward(function: Any) -> Any:
    """Returns `forward` without its context if `function` is an autograd.Function's `apply`."""
    owner: Any = getattr(function, "__self__", None)
    if not (inspect.isclass(owner) and hasattr(owner, "_backward_cls")):
        return None
    has_context = "setup_context" not in vars(owner)
    return owner.forward.__get__(owner) if has_context else owner.forward


def require_function(target: Any, usage: str) -> None:
    if inspect.ismodule(target):
        raise LoadError(f"add :NAME, for a function like {usage}")
    if inspect.isclass(target) or not callable(target):
        type_name = "class" if inspect.isclass(target) else type(target).__name__
        raise LoadError(f"the target is a {type_name}; expected a function like {usage}")


def resolve_callable(target: Any) -> Any:
    """Instantiates a class, and puts a torch.nn.Module in evaluation mode."""
    if inspect.isclass(target):
        if hasattr(target, "_backward_cls"):
            return target.apply  # a torch.autograd.Function
        try:
            inspect.signature(target).bind()
        except TypeError as error:
            raise LoadError(
                f"the class {target.__name__} cannot be instantiated ({error}); "
                f"add `attention = {target.__name__}(...)` to the file, and check that name"
            ) from None
        target = target()
    if type(target).__module__.startswith("triton."):
        raise LoadError("the target is a Triton kernel; check the function that launches it")
    require_function(target, USAGE)
    if hasattr(target, "named_parameters"):
        if names := [name for name, weight in target.named_parameters() if weight.ndim > 1]:
            raise LoadError(
                f"the module has learned weights ({names[0]}), so its result is not attention over "
                "its arguments; check the function that it calls on the projected q, k and v, or "
                "check the whole model with model:"
            )
        target.eval()
    return target


def read_parameters(function: Any) -> list[inspect.Parameter]:
    autograd_forward = get_autograd_forward(function)
    try:
        signature = inspect.signature(autograd_forward or getattr(function, "forward", function))
    except ValueError:  # C extension functions have no signature.
        signature = inspect.signature(lambda *args, **kwargs: None)
    parameters = list(signature.parameters.values())
    if autograd_forward:  # `apply` takes no keywords.
        return [p.replace(kind=min(p.kind, p.POSITIONAL_ONLY)) for p in parameters]
    return parameters


class KernelSignature:
    """A signature whose inputs may be joined, and may be at any position.

    `role_overrides` maps parameter names to roles, and outranks the tables of names. With
    `preset_usage`, the inputs are the first three parameters, and the preset names the other roles.
    """

    def __init__(
        self, function: Any, role_overrides: dict[str, str], preset_usage: str = ""
    ) -> None:
        require_function(function, preset_usage or USAGE)
        self.function = function
        self.parameters: dict[str, KernelParameter] = {}  # all but the inputs
        self.convert_argument: Callable[[Any], Any] = lambda value: value
        declared = read_parameters(function)
        variadic = {p.kind: p.name for p in declared if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        name = variadic.get(inspect.Parameter.VAR_POSITIONAL)
        self.var_positional = f"*{name}" if name else ""
        name = variadic.get(inspect.Parameter.VAR_KEYWORD)
        self.var_keyword = f"**{name}" if name else ""
        self.accepts_any_keyword = bool(name)
        self._named = [p for p in declared if p.kind not in variadic]
        self._text = f"({', '.join(p.name for p in declared)})"
        advice = f"expected one like {preset_usage}" if preset_usage else UNKNOWN_PARAMETER_ADVICE
        self.mismatch_message = f"the target's signature is {self._text}; {advice}"
        self.names: dict[str, str] = {}  # the name of each input and tensor role's parameter
        self.declared_names: dict[str, str] = {}  # by the name under which Kernel knows each
        roles = {
            p.name: None if preset_usage else role_overrides.get(p.name) or self._find_role(p)
            for p in self._named
        }
        self.input_roles = self._assign_inputs(roles, bool(preset_usage))
        input_names = set(self.names.values())
        annotated = declared[:1] if preset_usage else [p for p in declared if p.name in input_names]
        self.query_annotation = " ".join(str(p.annotation) for p in annotated)
        for p in self._named:
            if p.name not in input_names:
                self._add_role_parameter(p, roles[p.name])

    def _find_role(self, p: inspect.Parameter) -> str | None:
        if p.name.lower() in REQUIRED_ONLY_NAMES and p.default is not p.empty:
            return None
        if find_role(p.name) == "training" and not isinstance(p.default, bool | type):
            return None
        role, roles = find_role(p.name), {find_role(other.name) for other in self._named}
        # In FlashAttention, optional `k` and `v` beside a cache are the rows to append.
        is_new_row = p.name in ("k", "v") and p.default is None and "kv_lens" in roles
        if is_new_row and any(other.name == f"{p.name}_cache" for other in self._named):
            return f"{p.name}_new"
        # A page table needs lengths or offsets.
        if p.name == "indices" and not roles & {"kv_lens", "page_offsets", *OFFSET_ROLES}:
            return "topk_indices"
        if p.name.lower() == "block_size" and roles & set(PAGE_ROLES):
            return "page_size"
        if p.name in ("L", "M") and "out" in roles and p.default is p.empty:
            return "lse_buffer"  # as in the FlashAttention paper and Triton's tutorial
        if "page_indices" not in roles or "page_table" in roles:
            return role
        # Beside page indices, offsets count pages. Without offsets, the indices are a dense table.
        offset_roles = [r for r in ("page_offsets", "kv_offsets", "offsets") if r in roles]
        if not offset_roles:
            return "page_table" if role == "page_indices" else role
        return "page_offsets" if role == offset_roles[0] else role

    def _assign_inputs(self, roles: dict[str, str | None], is_preset: bool) -> tuple[str, ...]:
        names = [(role, name) for name, role in roles.items() if role in INPUT_NAMES]
        required = {p.name for p in self._named if p.default is p.empty}
        name_by_role = dict(reversed(names))
        for input_roles in INPUT_ROLE_SETS:
            if name_by_role.keys() >= set(input_roles):
                self.names = {role: name_by_role[role] for role in input_roles}
                return input_roles
        # Inputs with unknown names, such as (a, b, c), are identified by position.
        positional = [
            p.name
            for p in self._named
            if p.kind != p.KEYWORD_ONLY and roles[p.name] not in ("module", "out")
        ][:3]
        has_options = any(roles[name] in OPTION_ROLES for name in positional)
        if len(positional) < 3 and self.var_positional and not has_options:
            for name in ("q", "k", "v")[len(positional) :]:
                self._named.append(inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY))
                positional.append(name)
                required.add(name)
        if is_preset and len(positional) < 3:
            raise LoadError(self.mismatch_message)
        if len(positional) < 3 or has_options or not (is_preset or required >= set(positional)):
            raise LoadError(
                f"the target's signature is {self._text}; expected inputs named q, k and v, "
                "q and kv, or qkv; rename them, or check a wrapper that takes them"
            )
        self.names = dict(zip("qkv", positional, strict=True))
        return INPUT_ROLE_SETS[0]

    def _add_role_parameter(self, p: inspect.Parameter, role: str | None) -> None:
        name = p.name
        is_required = p.default is p.empty
        # Without a page table, a required `block_size` can only be a tile size.
        is_ambiguous = (
            role == "tile_size" and is_required and name.lower() in NAMES_THAT_NEED_DEFAULT
        )
        if role in OPTION_ROLES and (role != find_role(name) or is_ambiguous):
            # Kernel reads an option's role from its name.
            used_names = {*self.parameters, *(other.name for other in self._named)}
            name = next(n for n in COMMON_NAMES[OPTION_ROLES[role]] if n not in used_names)
            self.declared_names[name] = p.name
        elif role in TENSOR_ROLES:
            self.names.setdefault(role, name)
        self.parameters[name] = KernelParameter(
            name, None if is_required else p.default, is_required
        )

    def is_required(self, role: str) -> bool:
        return role in self.names and self.parameters[self.names[role]].is_required

    def call_function(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        convert = self.convert_argument
        names = (self.names[role] for role in self.input_roles)
        input_values = dict(zip(names, map(convert, inputs), strict=True))
        values = {self.declared_names.get(n, n): convert(value) for n, value in options.items()}
        # Leading inputs are positional, since a decorator may not forward them as keywords.
        is_leading, arguments = True, []
        for p in self._named:
            is_input = p.name in input_values
            is_leading &= p.kind != p.KEYWORD_ONLY
            is_leading &= is_input or p.name == self.names.get("module")
            if is_leading or p.kind == p.POSITIONAL_ONLY:
                arguments.append((input_values if is_input else values).pop(p.name, p.default))
        return call_kernel(self.function, arguments, input_values | values)
