"""Binds each parameter of a user's attention function to an option of attncheck_call."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from attncheck.abi import Call
from attncheck.adapter import LoadError
from attncheck.arguments import Argument, Options, Settings, is_number
from attncheck.arguments.mask import Mask, list_mask_constraints, select_mask_parameter
from attncheck.arguments.scalars import CausalFlag, Dropout, GroupedHeadsFlag, Scale, Softcap
from attncheck.arguments.tuning import BASE_VALUES, Tuning
from attncheck.arguments.window import Window, WindowSide
from attncheck.arrays import Arrays
from attncheck.binding.signature import KernelParameter, KernelSignature
from attncheck.forwarding import KeywordFinder, Sample, parse_missing_names
from attncheck.parameter_names import COMMON_NAMES, NAMES_THAT_NEED_DEFAULT, Role, get_role
from attncheck.probing import Probe, ProbeRequest
from attncheck.refusal import is_deliberate_refusal

MASK_ROLES = (Role.MASK, Role.KEY_PADDING_MASK, Role.BIAS)
# Interpretations are inferred in this order, after those of masks.
ARGUMENT_TYPES: dict[Role, type[Argument]] = {
    Role.CAUSAL: CausalFlag,
    Role.WINDOW: Window,
    Role.WINDOW_LEFT: WindowSide,
    Role.WINDOW_RIGHT: WindowSide,
    Role.SOFTCAP: Softcap,
    Role.SCALE: Scale,
    Role.AMBIGUOUS_SCALE: Scale,
    Role.GROUPED_HEADS: GroupedHeadsFlag,
    Role.DROPOUT: Dropout,
}
# Only the first parameter with either role of a pair is bound.
EXCLUSIVE_ROLES = (
    {Role.SCALE, Role.AMBIGUOUS_SCALE},
    {Role.WINDOW, Role.WINDOW_LEFT},
    {Role.WINDOW, Role.WINDOW_RIGHT},
)
MASK_EXCLUDES_CAUSAL = "with_causal=0|spelling=flags"


@dataclass(frozen=True)
class Interface:
    """The parameters that a kind's documented interface defines."""

    usage: str
    # Parameter names with a fixed meaning in this kind, mapped to the values that disable them.
    documented: Mapping[str, Any]
    # Keywords that the kind passes itself, mapped to their capabilities in `takes`.
    own_keywords: Mapping[str, str] = field(default_factory=dict)
    always_passes_scale: bool = False
    # Parameters that keep their defaults, because their names suggest another meaning.
    ignored: Collection[str] = ()


def has_common_meaning(role: Role, parameter: KernelParameter) -> bool:
    """Returns False if the default's type contradicts `role`, as in `bias=False`."""
    default = parameter.default
    if default is None:
        return parameter.name.lower() not in NAMES_THAT_NEED_DEFAULT
    if role in (Role.CAUSAL, Role.GROUPED_HEADS):
        return isinstance(default, int)
    if role is Role.WINDOW and isinstance(default, tuple | list):
        return len(default) == 2
    return role in BASE_VALUES or (role not in MASK_ROLES and is_number(default))


class Kernel:
    """Call bind_parameters() once after construction, then invoke_function() for each call."""

    def __init__(self, signature: KernelSignature, interface: Interface, arrays: Arrays) -> None:
        self.signature = signature
        self.own_parameters: dict[str, KernelParameter] = {}  # a subset of `interface.own_keywords`
        self.tuning_text = ""  # the decoded tuning arguments of the last call
        self._interface = interface
        self._arrays = arrays
        self._arguments: list[Argument] = []
        self._masks: list[Mask] = []
        self._tuning = Tuning()
        self._roles: set[Role] = set()
        self._bound_names: set[str] = set()
        self._tuning_capabilities: dict[str, str] = {}  # keyed by parameter name
        self._samples: dict[str, Sample] = {}
        self._extra_constraints: list[str] = []
        self._forwarded_names: list[str] = []
        self._required_names: set[str] = set()  # a subset of `_forwarded_names`
        parameters = signature.parameters.values()
        for parameter in sorted(parameters, key=lambda p: p.name not in interface.documented):
            if not self._add_parameter(parameter) and parameter.is_required:
                raise LoadError(
                    f"unrecognized required parameter '{parameter.name}': "
                    f"{signature.mismatch_message}"
                )

    def _is_role_bound(self, role: Role) -> bool:
        if role in MASK_ROLES or role in BASE_VALUES:
            return False
        exclusive_roles = {role}.union(*(roles for roles in EXCLUSIVE_ROLES if role in roles))
        return bool(exclusive_roles & self._roles)

    def _is_parameter_bindable(self, role: Role, parameter: KernelParameter) -> bool:
        if parameter.name in self._interface.ignored:
            return False
        is_documented = parameter.name in self._interface.documented
        return not self._is_role_bound(role) and (
            is_documented or has_common_meaning(role, parameter)
        )

    def _add_parameter(self, parameter: KernelParameter) -> bool:
        """Returns whether `parameter` is now bound to an option."""
        name, role = parameter.name, get_role(parameter.name)
        documented = self._interface.documented
        if name in self._interface.own_keywords:
            self.own_parameters[name] = parameter
        elif role is None or not self._is_parameter_bindable(role, parameter):
            return False
        elif role in BASE_VALUES:
            # With a page table parameter, `block_size` is the page size.
            is_paged = self.signature.parameters.keys() & {"block_table", "page_table"}
            if (is_paged and name.lower() == "block_size") or not self._tuning.add_parameter(
                parameter
            ):
                return False
            self._tuning_capabilities[name] = self._tuning.get_capability(name)
        elif role in MASK_ROLES:
            self._masks.append(Mask(parameter, documented, self._arrays))
            self._arguments.append(self._masks[-1])
        else:
            argument = ARGUMENT_TYPES[role](parameter, documented)
            if isinstance(argument, Scale) and self._interface.always_passes_scale:
                argument.is_always_passed = True
            self._arguments.append(argument)
            self._roles.add(role)
        self._bound_names.add(name)
        return True

    def bind_parameters(self, probe: Probe, takes: Collection[str]) -> None:
        """Probes ambiguous names and **kwargs. `takes` is the decorator's capability list."""
        if self.signature.accepts_any_keyword:
            self._add_required_keywords(probe)
        self._infer_interpretations(probe, self._arguments, takes)
        if self.signature.accepts_any_keyword:
            named_count = len(self._arguments)
            self._add_optional_keywords(probe, takes)
            self._infer_interpretations(probe, self._arguments[named_count:], takes)
        if Role.CAUSAL in self._roles and self._does_mask_exclude_causal(probe):
            self._extra_constraints.append(MASK_EXCLUDES_CAUSAL)

    def get_settings(self) -> Settings:
        """Returns the result of bind_parameters(), for apply_settings()."""
        settings = {
            k: v for argument in self._arguments for k, v in argument.get_settings().items()
        }
        for key, is_required in (("keywords", False), ("required_keywords", True)):
            names = [n for n in self._forwarded_names if (n in self._required_names) == is_required]
            if names:
                settings[key] = ",".join(names)
        return settings

    def apply_settings(self, settings: Settings) -> None:
        """Replaces bind_parameters(), and makes no call."""
        for key, is_required in (("required_keywords", True), ("keywords", False)):
            if self.signature.accepts_any_keyword and settings.get(key):
                for name in settings[key].split(","):
                    self._add_forwarded_parameter(name, is_required)
        for argument in self._arguments:
            argument.apply_settings(settings)

    def list_masks(self) -> list[Mask]:
        return self._masks

    def find_dropout(self) -> Dropout | None:
        return next((a for a in self._arguments if isinstance(a, Dropout)), None)

    def list_bound_names(self) -> list[str]:
        names = dict.fromkeys((*self.signature.parameters, *self._forwarded_names))
        return [name for name in names if name in self._bound_names]

    def _infer_interpretations(
        self, probe: Probe, arguments: list[Argument], takes: Collection[str]
    ) -> None:
        order = [Mask, *ARGUMENT_TYPES.values()]
        all_masks = self._masks
        for argument in sorted(arguments, key=lambda a: order.index(type(a))):
            if argument.capabilities and _is_capability_removed(argument.capabilities, takes):
                continue
            # A probe's mask must reach the parameter whose interpretation is inferred.
            self._masks = []
            for mask in all_masks:
                mask.is_selected = mask is argument
            argument.infer_interpretation(probe)
        self._masks = all_masks
        for mask in all_masks:
            mask.is_selected = True

    def _add_forwarded_parameter(self, name: str, is_required: bool = False) -> bool:
        parameter = KernelParameter(name, is_required=is_required, is_forwarded=not is_required)
        if name in self._bound_names or not self._add_parameter(parameter):
            return False
        self._forwarded_names.append(name)
        if is_required:
            self._required_names.add(name)
        return True

    def _add_required_keywords(self, probe: Probe) -> None:
        is_incomplete = True
        while is_incomplete:
            names = parse_missing_names(probe.run_request(ProbeRequest()))
            is_incomplete = (
                sum(self._add_forwarded_parameter(name, is_required=True) for name in names) > 0
            )

    def _add_optional_keywords(self, probe: Probe, takes: Collection[str]) -> None:
        documented = [*self._interface.documented, *self._interface.own_keywords]
        # If a plain probe raises, only the decorator's `takes` can enable keywords.
        if not isinstance(probe.run_request(ProbeRequest()), BaseException):
            finder = KeywordFinder(probe, self._arrays, self._samples)
            for role, names in (*COMMON_NAMES.items(), (None, self._interface.own_keywords)):
                if role and self._is_role_bound(role):
                    continue
                known = self._bound_names | self.signature.parameters.keys()
                candidates = [name for name in names if name not in known]
                candidates.sort(key=lambda name: name not in documented)
                for name in finder.find_names(candidates, role, Role.CAUSAL in self._roles):
                    self._add_forwarded_parameter(name)
            if finder.rejects_unknown_keywords():
                return  # Probing found every accepted keyword, so `takes` forces none.
        forced = set(takes) - self.get_capabilities()
        for name in (*documented, "num_splits"):
            if forced & set(self._predict_capabilities(name)):
                self._add_forwarded_parameter(name)

    def _predict_capabilities(self, name: str) -> list[str]:
        """Returns the capabilities in `takes` that force the keyword `name` to be passed."""
        role, parameter = get_role(name), KernelParameter(name)
        if name in self._interface.own_keywords:
            return self._interface.own_keywords[name].split()
        if role in MASK_ROLES:
            return Mask(parameter, self._interface.documented, self._arrays).capabilities.split()[
                :-1
            ]
        return ARGUMENT_TYPES[role].capabilities.split() if role in ARGUMENT_TYPES else [name]

    def _does_mask_exclude_causal(self, probe: Probe) -> bool:
        masks = [mask for mask in self._masks if not mask.is_documented]
        names = {mask.name for mask in masks} | self._bound_names & {"is_causal"}
        # FlashInfer and PyTorch document these parameters as exclusive with the causal flag.
        if "custom_mask" in names or names >= {"attn_mask", "is_causal"}:
            return True
        if not masks:
            return False
        request = ProbeRequest(mask=False if masks[0].list_shapes(True) else -1.0, mask_axes="k")
        results = [probe.run_request(replace(request, causal=c)) for c in (False, True)]
        return [isinstance(result, BaseException) for result in results] == [False, True]

    def get_capabilities(self) -> set[str]:
        """Returns the capabilities for `takes`, excluding those of the kind's own keywords."""
        capabilities = {
            capability
            for argument in self._arguments
            for capability in argument.capabilities.split()
        }
        return capabilities.union(self._tuning.list_capabilities())

    def list_constraints(self) -> list[str]:
        """Returns constraint clauses for `supports`."""
        constraints = [
            constraint for argument in self._arguments for constraint in argument.constraints
        ]
        sides = {a.field for a in self._arguments if isinstance(a, WindowSide)}
        if len(sides) == 1:
            constraints += [
                f"with_window=0|{side}=-1" for side in {"window_left", "window_right"} - sides
            ]
        constraints += list_mask_constraints(self._masks)
        if "deterministic" in self._tuning_capabilities and self.find_dropout():
            constraints.append("dropout=0|tuning=0")  # In Flax, that flag turns dropout off.
        return constraints + self._tuning.list_constraints() + self._extra_constraints

    def list_interpretations(self) -> list[str]:
        return [f"`{a.name}` {a.interpretation}" for a in self._arguments if a.interpretation]

    def list_unpassed_parameters(self, takes: Collection[str]) -> list[str]:
        """Returns the parameters that keep their defaults, or only ever get a neutral value."""
        own_keywords = self._interface.own_keywords
        capabilities_by_name = {name: own_keywords[name] for name in self.own_parameters}
        capabilities_by_name |= self._tuning_capabilities | {
            a.name: a.capabilities for a in self._arguments
        }
        if dropout := self.find_dropout():
            capabilities_by_name[dropout.name] = "dropout" * ("dropout" in takes)
        passed = {
            name
            for name, capabilities in capabilities_by_name.items()
            if not _is_capability_removed(capabilities, takes)
            or (not capabilities and name in self.own_parameters)
        }
        names = [n for n in (*self.signature.parameters, *self._forwarded_names) if n not in passed]
        names += filter(None, [self.signature.var_positional])
        if self.signature.var_keyword:
            passed_roles = self._roles | {get_role(mask.name) for mask in self._masks}
            missing = [n for n in self._interface.documented if get_role(n) not in passed_roles]
            missing = [n for n in missing if not self._is_role_bound(get_role(n) or Role.MASK)]
            missing += [name for name in own_keywords if name not in self.own_parameters]
            names.append(self.signature.var_keyword + (f"({','.join(missing)})" if missing else ""))
        return names

    def invoke_function(self, call: Call, inputs: tuple[Any, ...], options: Options) -> Any:
        """Adds the call's options to the kind's own `options`, and calls the function."""
        if len(self._masks) > 1 and call.mask.data:
            select_mask_parameter(self._masks, call)
        for argument in self._arguments:
            argument.add_option(call, options)
        for name, sample in self._samples.items():
            options[name] = sample(call)
        options.update(self._tuning.required_options)
        setting = self._tuning.decode_setting(call)
        self.tuning_text = " ".join(f"{name}={value}" for name, value in setting.items())
        if tuned := setting | self._tuning.decode_splits(call):
            try:
                return self.signature.call_function(inputs, options | tuned)
            except Exception as error:
                if not is_deliberate_refusal(error, tuned):
                    raise
            self.tuning_text = "default tuning, after a refusal"
        return self.signature.call_function(inputs, options)


def _is_capability_removed(capabilities: str, takes: Collection[str]) -> bool:
    """Returns whether `takes` negates every entry of `capabilities` that selects an option."""
    return all(
        f"-{capability}" in takes
        for capability in capabilities.split()
        if capability != "broadcast_mask"
    )
