"""Scalar arguments: the causal and grouped-heads flags, dropout, scale and softcap."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from attncheck.abi import Call
from attncheck.arguments import (
    DISABLING_VALUES,
    OMIT,
    Argument,
    Options,
    Settings,
    find_key,
    is_number,
)
from attncheck.binding.signature import KernelParameter
from attncheck.parameter_names import Role, get_role
from attncheck.probing import Probe, ProbeRequest

PROBE_SCALE = 0.7


class CausalFlag(Argument):
    capabilities = "causal"

    def __init__(self, parameter: KernelParameter, documented: Mapping[str, Any]) -> None:
        super().__init__(parameter, documented)
        is_forwarded_as_documented = parameter.is_forwarded and self.is_documented
        if parameter.is_required or not (parameter.default is False or is_forwarded_as_documented):
            self.absent = False

    def add_option(self, call: Call, options: Options) -> None:
        if call.causal:
            options[self.name] = True
        else:
            self.add_absent_value(options)

    def infer_interpretation(self, probe: Probe) -> None:
        if self.parameter.is_forwarded and self.absent is OMIT:
            self.infer_absent_value(probe, (OMIT, False))


class GroupedHeadsFlag(Argument):
    capabilities = "groups"

    def add_option(self, call: Call, options: Options) -> None:
        is_grouped = call.q.shape[1] != call.k.shape[1]
        if is_grouped or self.parameter.is_required:
            options[self.name] = is_grouped


class Dropout(Argument):
    """It provides "dropout" only if inference/training.py finds that the kernel implements it."""

    is_callable = False  # True if the kernel applies the argument to its weights

    def add_option(self, call: Call, options: Options) -> None:
        if self.is_callable and (call.dropout or self.parameter.is_required):
            options[self.name] = sys.modules["torch"].nn.Dropout(call.dropout)
        elif (
            call.dropout or self.parameter.is_required or is_number(self.parameter.default or None)
        ):
            options[self.name] = call.dropout

    def get_settings(self) -> Settings:
        return {"dropout_meaning": "module"} if self.is_callable else {}

    def apply_settings(self, settings: Settings) -> None:
        self.is_callable = settings.get("dropout_meaning") == "module"


# For each interpretation of a scale: the parameter's value, given the multiplier and head_dim.
SCALE_INTERPRETATIONS: dict[str, Callable[[float, int], float]] = {
    "multiplies": lambda scale, head_dim: scale,
    "divides": lambda scale, head_dim: 1 / scale,
    "multiplies 1/sqrt(head_dim)": lambda scale, head_dim: scale * math.sqrt(head_dim),
}

SCALE_MEANINGS = dict(
    zip(("multiplier", "divisor", "relative"), SCALE_INTERPRETATIONS.values(), strict=True)
)


class Scale(Argument):
    capabilities = "scale"

    def __init__(self, parameter: KernelParameter, documented: Mapping[str, Any]) -> None:
        super().__init__(parameter, documented)
        # A default of None means 1/sqrt(head_dim), so omitting the argument tests that default.
        self.is_always_passed = (
            parameter.is_required
            or parameter.default is not None
            or (parameter.is_forwarded and not self.is_documented)
        )
        self._convert = SCALE_INTERPRETATIONS["multiplies"]
        if is_number(parameter.default) and parameter.default <= 0:
            # A nonpositive default is a sentinel for 1/sqrt(head_dim).
            self.constraints = ["scale!=0" if parameter.default == 0 else "scale>0"]

    def add_option(self, call: Call, options: Options) -> None:
        head_dim = call.q.shape[3]
        # With `qv`, a kernel's default also depends on the size of V.
        if self.is_always_passed or call.qv.data or call.scale != 1 / math.sqrt(head_dim):
            options[self.name] = self._convert(call.scale, head_dim)

    def get_settings(self) -> Settings:
        is_ambiguous = get_role(self.name) is Role.AMBIGUOUS_SCALE
        return (
            {"scale_meaning": str(find_key(SCALE_MEANINGS, self._convert))} if is_ambiguous else {}
        )

    def apply_settings(self, settings: Settings) -> None:
        self._convert = SCALE_MEANINGS[settings.get("scale_meaning", "multiplier")]

    def infer_interpretation(self, probe: Probe) -> None:
        request = ProbeRequest(has_scores=True)
        if self.parameter.is_forwarded and not self.is_always_passed:
            unscaled = replace(request, scale=1.0)
            self.is_always_passed = probe.matches_weights(probe.run_request(request), unscaled)
        if self.is_documented or get_role(self.name) is Role.SCALE:
            return
        request = replace(request, scale=PROBE_SCALE)
        # Unless the default is 1, the third interpretation would accept a kernel that scales twice.
        interpretations = list(SCALE_INTERPRETATIONS)[: 3 if self.parameter.default == 1 else 2]
        for interpretation in interpretations:
            self._convert = SCALE_INTERPRETATIONS[interpretation]
            if probe.matches_either_causality(probe.run_request(request), request):
                self.interpretation = interpretation
                self.constraints += ["scale!=0"] if interpretation == "divides" else []
                return
        self._convert, self.interpretation = (
            SCALE_INTERPRETATIONS["multiplies"],
            "multiplies (assumed)",
        )


class Softcap(Argument):
    capabilities = "softcap"
    # Has no effect on a probe's scores. Used until the value that disables the cap is known.
    _LARGE_CAP = 1e4

    def __init__(self, parameter: KernelParameter, documented: Mapping[str, Any]) -> None:
        super().__init__(parameter, documented)
        if parameter.is_required or (is_number(parameter.default) and parameter.default > 0):
            self.absent = documented.get(self.name, self._LARGE_CAP)

    def add_option(self, call: Call, options: Options) -> None:
        if call.softcap:
            options[self.name] = call.softcap
        else:
            self.add_absent_value(options)

    def get_settings(self) -> Settings:
        key = find_key(DISABLING_VALUES, self.absent)
        return {"softcap_off": key} if key and self.absent is not OMIT else {}

    def apply_settings(self, settings: Settings) -> None:
        if self.absent is not OMIT and "softcap_off" in settings:
            self.absent = DISABLING_VALUES[settings["softcap_off"]]

    def infer_interpretation(self, probe: Probe) -> None:
        if self.absent != self._LARGE_CAP:
            return
        if self.infer_absent_value(probe, (0.0, None)):
            self.interpretation = f"is off at {self.absent}"
        else:
            self.interpretation, self.constraints = "is always on", ["softcap>0"]
