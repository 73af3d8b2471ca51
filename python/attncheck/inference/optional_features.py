"""What the probes for training and for serving arguments share."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from attncheck.binding.bound_kernel import BoundKernel
from attncheck.binding.signature import get_autograd_forward
from attncheck.inference.probe_call import CallShape, ProbeCall
from attncheck.probe_shapes import generate_probe_shapes


@dataclass
class FeatureSupport:
    capabilities: set[str] = field(default_factory=set)  # words of `takes`
    constraints: list[str] = field(default_factory=list)  # clauses of `supports`
    declares: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why a pass or an argument is not checked
    step_shape: CallShape | None = None  # one on which a training step does not raise

    def merge_support(self, other: "FeatureSupport") -> None:
        self.capabilities |= other.capabilities
        self.constraints += other.constraints
        self.declares += other.declares
        self.notes += other.notes


def generate_shapes(
    bound: BoundKernel, supports: str, preferred: Iterable[CallShape], is_minimal: bool = True
) -> Iterator[CallShape]:
    """Yields shapes on which a plain call does not raise. `is_minimal` prefers a single head."""
    supports += " batch=1" * bound.is_packed
    others = (CallShape(**vars(shape)) for shape in generate_probe_shapes(supports))
    for shape in dict.fromkeys([*preferred, *others]):
        candidates = [replace(shape, batch=1, heads=1)] * is_minimal + [shape]
        for candidate in dict.fromkeys(candidates):
            is_allowed = candidate.satisfies_constraints(supports)
            if is_allowed and not ProbeCall(bound, candidate).run_kernel():
                yield candidate
                break


def is_parameter_read(function: Any, name: str) -> bool:
    """Returns False for a function without Python code."""
    function = get_autograd_forward(function) or getattr(function, "forward", function)
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    if code is None:
        return False
    loaded = [i.argval for i in dis.get_instructions(code) if "LOAD_FAST" in i.opname]
    names = {n for value in loaded for n in (value if isinstance(value, tuple) else (value,))}
    return name in names or name in code.co_cellvars


def is_role_read(bound: BoundKernel, *roles: str) -> bool:
    return any(is_parameter_read(bound.signature.function, bound.names[role]) for role in roles)
