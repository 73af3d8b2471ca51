"""The result of loading a Python backend, and the errors that adapters raise."""

from collections.abc import Callable, Mapping, Sequence
from ctypes import Structure
from dataclasses import dataclass, field

from attncheck.abi import Call


class LoadError(Exception):
    """The target cannot be loaded or adapted. The command exits with status 2."""


class InvalidOutputError(Exception):
    """The kernel's result has the wrong type, shape or dtype."""


@dataclass
class Adapter:
    """The Python counterpart of attncheck_backend. backend.h documents each field."""

    run: Callable[[Call], str | None]  # may return the name of the code path taken
    takes: str
    supports: str = ""
    declares: str = ""
    variants: str = ""
    version: str = ""
    effort: float = 0.6
    timeout: float = 10
    mask_builder: Structure | None = None
    model: Structure | None = None
    unpassed_parameters: Sequence[str] = ()
    copies: int = 0  # The worker ORs in Arrays.copies.
    interpretations: Sequence[str] = ()  # inferred by probes; printed with the version
    interface: Mapping[str, str] = field(default_factory=dict)  # the [interface] table
    get_tuning_text: Callable[[], str] = str  # formats the last call's tuning arguments
    get_note: Callable[[Call], str] = lambda _: ""  # printed if the last call's result is wrong
