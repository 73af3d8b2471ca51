"""The decorator that declares a function's constraints and conventions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Declaration:
    """Declares the cases that the decorated function supports, and its deviations from the spec.

    supports: a constraint on cases, such as "dtype=f16,bf16 head_dim=64,128".
    declares: its conventions, such as "empty_rows=nan precision=rounded_scores".
    takes:    capabilities to add to those inferred from the signature; "-name" removes one.
    arrays:   for py: backends, the library of the arrays that are passed.
    version:  of the code under test, for reports.
    effort:   the fraction of the default case count to run, in (0, 1].
    timeout:  seconds after which a small call counts as a hang.
    """

    supports: str = ""
    declares: str = ""
    takes: str = ""
    arrays: Literal["numpy", "torch"] | None = None
    version: str = ""
    effort: float | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(value, str) for value in (self.supports, self.declares, self.takes)):
            raise TypeError(
                'supports, declares and takes must be strings: @attncheck.backend(supports="...")'
            )
        if self.arrays not in ("numpy", "torch", None):
            raise ValueError(f'arrays must be "numpy" or "torch", not {self.arrays!r}')

    def __call__(self, function: Function) -> Function:
        function.__attncheck__ = self  # type: ignore[attr-defined]
        return function


def get_declaration(target: Any) -> Declaration:
    declaration = getattr(target, "__attncheck__", None)
    return declaration if isinstance(declaration, Declaration) else Declaration()
