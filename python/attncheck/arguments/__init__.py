"""Converts the options of a call to a kernel's argument values, with one class per role."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from attncheck.abi import Call
from attncheck.binding.signature import KernelParameter
from attncheck.probing import Probe, ProbeRequest

Options = dict[str, Any]
# Keys and values of a contract's [interface] table.
Settings = dict[str, str]
# Sentinel for Argument.absent: omit the argument, so the parameter keeps its default.
OMIT: Any = object()
# Sentinel for an unbounded window side: pass a size that spans every key, which is valid under any
# interpretation.
FULL_LENGTH: Any = object()
# The spelling in Settings of each value that can disable an option.
DISABLING_VALUES = {"default": OMIT, "none": None, "0": 0.0, "-1": -1, "full_length": FULL_LENGTH}


def format_flag(value: object) -> str:
    return "yes" if value else "no"


def find_key(table: Mapping[str, Any], value: Any) -> str | None:
    return next((key for key, entry in table.items() if entry == value), None)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Argument(ABC):
    """Passes one option through `parameter`.

    `documented` maps each name that the kind's interface defines to the value that disables it.
    """

    capabilities = ""  # space-separated entries of `takes`

    def __init__(self, parameter: KernelParameter, documented: Mapping[str, Any]) -> None:
        self.parameter = parameter
        self.name = parameter.name
        self.is_documented = parameter.name in documented
        self.absent: Any = OMIT  # passed when a call does not use the option
        self.constraints: list[str] = []  # clauses to add to `supports`
        self.interpretation = ""  # the result of probing, for the report

    @abstractmethod
    def add_option(self, call: Call, options: Options) -> None: ...

    def infer_interpretation(self, probe: Probe) -> None:  # noqa: B027
        """Resolves ambiguity in the name and default by probing. Most names have none."""

    def get_settings(self) -> Settings:
        """Returns the result of infer_interpretation(), for apply_settings()."""
        return {}

    def apply_settings(self, settings: Settings) -> None:  # noqa: B027
        """Replaces infer_interpretation(). An absent key keeps the default interpretation."""

    def add_absent_value(self, options: Options) -> None:
        if self.absent is not OMIT:
            options[self.name] = self.absent

    def infer_absent_value(self, probe: Probe, candidates: Iterable[Any]) -> bool:
        """Sets `absent` to the first candidate that disables the option; False if none does."""
        fallback = self.absent
        for self.absent in candidates:
            if probe.is_request_honored(ProbeRequest()):
                return True
        self.absent = fallback
        return False
