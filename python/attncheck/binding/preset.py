"""A fixed interface, which takes the place of inference."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from attncheck.abi import Call
from attncheck.binding.roles import TensorRole


@dataclass(frozen=True)
class Preset:
    """The function's first three parameters are Q, K and V, which it gets with their strides."""

    name: str = ""  # the code path that the report counts
    usage: str = "(q, k, v, ...)"
    settings: Mapping[str, str] = field(default_factory=dict)  # as in a contract's [interface]
    # Options whose names have a fixed meaning, mapped to the values that disable them.
    documented: Mapping[str, Any] = field(default_factory=dict)
    # The role of each other parameter to pass. Among names with one role, the first is preferred.
    keywords: Mapping[str, str] = field(default_factory=dict)
    default_keywords: Collection[str] = ()  # preferred among those that go into **kwargs
    roles: Mapping[str, TensorRole] = field(default_factory=dict)  # extends TENSOR_ROLES
    ignored: Collection[str] = ()  # parameters that keep their defaults despite a known name
    takes: str = ""  # capabilities that need no parameter
    supports: str = ""
    declares: str = ""
    always_passes_scale: bool = False
    # True if the result is (out, lse, weights), less each that is not requested or has a buffer.
    returns_requested_only: bool = False
    # True to probe ambiguous names and **kwargs. Otherwise `settings` has their interpretations.
    is_probed: bool = True
    rewrite_call: Callable[[Call], Call] | None = None  # returns an equivalent call
    wrap_target: Callable[[Any], Any] | None = None  # returns the function to bind
    # Probes a BoundKernel in place of inference/serving.py, and returns a FeatureSupport.
    infer_support: Callable[[Any], Any] | None = None
    effort: float | None = None
