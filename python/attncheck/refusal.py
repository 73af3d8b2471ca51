"""Distinguishes a kernel's deliberate rejection of an argument from an accidental exception."""

import dis
import inspect
import re
import sys
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from types import FrameType
from typing import Any

# A `raise` inside these packages indicates a bug in the calling kernel.
LIBRARY_PACKAGES = {"attncheck", "einops", "jax", "numpy", "torch"}
_RAISE = dis.opmap["RAISE_VARARGS"]
# A compiled extension raises one exception type for its own checks and for accidents in the
# operators that it calls, so only the message separates them.
_REQUIREMENT = re.compile(
    r"\b(must (be|have)|should be|only supports?|supports? only|not support|unsupported"
    r"|not implemented|requires|to be true)"
)
_NATIVE_ACCIDENT = re.compile(r"cuda error|hip error|cublas|internal assert|out of memory|mat[12]")


def _is_extension(value: Any) -> bool:
    """Returns whether `value` is a third party's compiled module, or one of its functions."""
    if inspect.isbuiltin(value):
        value = sys.modules.get(value.__module__ or "", value.__self__)
    if not inspect.ismodule(value):
        return False
    package = value.__name__.partition(".")[0]
    is_compiled = str(vars(value).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
    return is_compiled and package not in LIBRARY_PACKAGES | sys.stdlib_module_names


def _calls_extension(frame: FrameType, line_number: int) -> bool:
    """Returns whether that line of `frame` calls a custom PyTorch operator or compiled module."""
    if frame.f_globals.get("__name__") == "torch._ops":
        operator = str(frame.f_locals.get("self"))
        return not operator.startswith(("aten.", "prims."))
    ranges = [range(a, b) for a, b, line in frame.f_code.co_lines() if line == line_number]
    namespace = frame.f_globals | dict(frame.f_locals)
    value = None
    for instruction in dis.get_instructions(frame.f_code):
        name = instruction.argval
        if not isinstance(name, str) or not any(instruction.offset in r for r in ranges):
            continue
        is_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        value = inspect.getattr_static(value, name, None) if is_attribute else namespace.get(name)
        if _is_extension(value):
            return True
    return False


def is_deliberate_refusal(error: BaseException, names: Iterable[str] = ()) -> bool:
    """Returns whether `error` is the kernel's own raise, or a check in its compiled code.

    A native error that cites one of the parameters in `names` also counts.
    """
    if isinstance(error, NotImplementedError):
        return True
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    if traceback is None:
        return False
    frame = traceback.tb_frame
    if frame.f_code.co_code[traceback.tb_lasti] == _RAISE:
        return frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARY_PACKAGES
    first_line = str(error).lower().partition("\n")[0]
    if not isinstance(error, RuntimeError | ValueError):
        return False
    is_requirement = _REQUIREMENT.search(first_line) and not _NATIVE_ACCIDENT.search(first_line)
    if is_requirement and _calls_extension(frame, traceback.tb_lineno):
        return True
    return any(name.lower() in first_line for name in names)
