"""Passes a sliding window as a (left, right) pair, one integer, or one argument per side."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from attncheck.abi import Call
from attncheck.arguments import (
    DISABLING_VALUES,
    FULL_LENGTH,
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
from attncheck.tables import get_kv_len

PROBE_LEFT, PROBE_RIGHT = 2, 1


def resolve_side(size: int, unbounded: Any, call: Call) -> Any:
    if size >= 0:
        return size
    return call.q.shape[2] + get_kv_len(call) if unbounded is FULL_LENGTH else unbounded


@dataclass(frozen=True)
class WindowInterpretation:
    description: str
    request: ProbeRequest  # a window that this interpretation can express
    constraints: tuple[str, ...] = ()  # apply only to cases with a window
    # The integer argument is `factor * window_left + offset`. A factor of 0 denotes a pair.
    factor: int = 0
    offset: int = 0


def _list_integer_interpretations() -> list[WindowInterpretation]:
    left = ProbeRequest(window_left=PROBE_LEFT)
    symmetric = replace(left, window_right=PROBE_LEFT)
    symmetric_constraints = (
        "window_right=window_left|causal=1",
        "window_right=-1,window_left",
        "prefix=0",
    )
    sides = [
        ("to the left", left, ("window_right=-1",)),
        ("on each side", symmetric, symmetric_constraints),
        (
            "to the left, and hides later keys",
            replace(left, window_right=0),
            ("window_right=0|causal=1", "window_right<=0", "prefix=0"),
        ),
    ]
    counts = (("counts keys", 0), ("counts the query's own key and those", 1))
    interpretations = [
        WindowInterpretation(
            f"{count} {side}", request, ("window_left>=0", *constraints), 1, offset
        )
        for side, request, constraints in sides
        for count, offset in counts
    ]
    interpretations += [
        WindowInterpretation(text, symmetric, ("window_left>=0", *symmetric_constraints), 2, offset)
        for text, offset in (("is the odd total width", 1), ("is the even total width", 0))
    ]
    return interpretations


PAIR = WindowInterpretation(
    "is an inclusive (left, right) pair",
    ProbeRequest(window_left=PROBE_LEFT, window_right=PROBE_RIGHT),
)
INTEGER_INTERPRETATIONS = _list_integer_interpretations()
# Candidates for a kernel that rejects a window unless its causal flag is set.
CAUSAL_ONLY_INTERPRETATIONS = [
    replace(
        interpretation,
        description=f"{interpretation.description}, in causal calls",
        request=replace(interpretation.request, causal=True),
        constraints=(*interpretation.constraints, "causal=1"),
    )
    for interpretation in (PAIR, *INTEGER_INTERPRETATIONS[:2])
]

# The (factor, offset) of each `window_meaning`. `supports` states which sides a window bounds.
WINDOW_MEANINGS = {
    "pair": (0, 0),
    "left": (1, 0),
    "left+1": (1, 1),
    "2*left": (2, 0),
    "2*left+1": (2, 1),
}


class Window(Argument):
    capabilities = "window"

    def __init__(self, parameter: KernelParameter, documented: Mapping[str, Any]) -> None:
        super().__init__(parameter, documented)
        default = parameter.default
        has_pair_default = isinstance(default, tuple | list) and len(default) == 2
        sides = list(default) if has_pair_default else [default]
        self._is_integer = is_number(default)
        self._is_ambiguous = self._is_integer or not (has_pair_default or self.is_documented)
        self._window = INTEGER_INTERPRETATIONS[0] if self._is_integer else PAIR
        self._unbounded: Any = None if has_pair_default and None in sides else -1
        # An integer default of 0 is a sentinel for no window.
        is_enabled = any(is_number(side) and side >= self._is_integer for side in sides)
        if parameter.is_required or is_enabled:
            self.absent = FULL_LENGTH if self._is_ambiguous else (self._unbounded, self._unbounded)

    def add_option(self, call: Call, options: Options) -> None:
        left, right = call.window_left, call.window_right
        has_window = left >= 0 or right >= 0
        if not has_window and self.absent is not FULL_LENGTH:
            self.add_absent_value(options)
        elif self._window.factor:
            size = resolve_side(left, FULL_LENGTH, call)
            options[self.name] = self._window.factor * size + self._window.offset
        else:
            unbounded = self._unbounded if has_window else FULL_LENGTH
            options[self.name] = tuple(resolve_side(s, unbounded, call) for s in (left, right))

    def get_settings(self) -> Settings:
        meaning = find_key(WINDOW_MEANINGS, (self._window.factor, self._window.offset))
        settings = {"window_meaning": str(meaning)}
        if not self._window.factor:
            settings["window_unbounded"] = str(find_key(DISABLING_VALUES, self._unbounded))
        if self.absent is not OMIT and (key := find_key(DISABLING_VALUES, self.absent)):
            settings["window_off"] = key
        return settings

    def apply_settings(self, settings: Settings) -> None:
        if meaning := settings.get("window_meaning"):
            factor, offset = WINDOW_MEANINGS[meaning]
            self._window = replace(self._window, factor=factor, offset=offset)
        if key := settings.get("window_unbounded"):
            self._unbounded = DISABLING_VALUES[key]
        if key := settings.get("window_off"):
            self.absent = DISABLING_VALUES[key]

    def infer_interpretation(self, probe: Probe) -> None:
        if not self._is_ambiguous:
            return
        is_matched = self._select_interpretation(probe)
        self.interpretation = self._window.description + ("" if is_matched else " (assumed)")
        self.constraints = [
            f"with_window=0|{constraint}" for constraint in self._window.constraints
        ]
        if is_matched and self._window.factor:
            self._infer_zero_size(probe)
        elif is_matched:
            self._infer_unbounded_side(probe)
        if self.absent is FULL_LENGTH or self.parameter.is_forwarded:
            candidates = [OMIT] * self.parameter.is_forwarded + [None, FULL_LENGTH]
            if not self.infer_absent_value(probe, candidates) and is_matched:
                self.constraints.append("with_window=1")

    def _select_interpretation(self, probe: Probe) -> bool:
        """Selects a matching interpretation, or else the first accepted one and returns False."""
        for candidates in ([PAIR, *INTEGER_INTERPRETATIONS], CAUSAL_ONLY_INTERPRETATIONS):
            accepted = []
            for interpretation in (r for r in candidates if r.factor or not self._is_integer):
                self._window = interpretation
                result = probe.run_request(interpretation.request)
                if probe.matches_weights(result, interpretation.request):
                    return True
                if not isinstance(result, BaseException):
                    accepted.append(interpretation)
            if accepted:
                self._window = accepted[0]
                return False
        self._window = INTEGER_INTERPRETATIONS[0] if self._is_integer else PAIR
        return False

    def _infer_zero_size(self, probe: Probe) -> None:
        """Excludes size 0 if the kernel rejects it or treats it as no window, as many do."""
        if self._window.offset:
            return
        request = self._window.request
        result = probe.run_request(
            replace(request, window_left=0, window_right=min(request.window_right, 0))
        )
        if isinstance(result, BaseException) or probe.matches_either_causality(
            result, ProbeRequest()
        ):
            self.constraints.append("with_window=0|window_left>0")
            self.interpretation += ", from 1"

    def _infer_unbounded_side(self, probe: Probe) -> None:
        request = replace(self._window.request, window_left=-1)
        for unbounded in (-1, None, FULL_LENGTH):
            self._unbounded = unbounded
            if probe.is_request_honored(request):
                self.interpretation += (
                    "" if unbounded is FULL_LENGTH else f", unbounded at {unbounded}"
                )
                return
        self._unbounded = -1


class WindowSide(Argument):
    """One side of a window. Every library's per-side size excludes the query's own key."""

    capabilities = "window"

    def __init__(self, parameter: KernelParameter, documented: Mapping[str, Any]) -> None:
        super().__init__(parameter, documented)
        self.field = "window_left" if get_role(self.name) is Role.WINDOW_LEFT else "window_right"
        if self.is_documented:
            self.absent = documented[self.name] if parameter.is_required else OMIT
        elif parameter.is_required or (is_number(parameter.default) and parameter.default >= 0):
            self.absent = FULL_LENGTH

    def add_option(self, call: Call, options: Options) -> None:
        size = resolve_side(getattr(call, self.field), self.absent, call)
        if size is not OMIT:
            options[self.name] = size

    def infer_interpretation(self, probe: Probe) -> None:
        if self.is_documented or self.parameter.default != 0:
            return
        is_left = self.field == "window_left"
        result = probe.run_request(
            ProbeRequest(window_left=0) if is_left else ProbeRequest(window_right=0)
        )
        if probe.matches_weights(result, ProbeRequest()):
            self.interpretation, self.constraints = (
                "is off at 0",
                [f"with_window=0|{self.field}!=0"],
            )
