"""Imports the object that FILE.py:NAME or MODULE:NAME specifies."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from attncheck.adapter import LoadError

MAX_MESSAGE_LINES = 12
MAX_FRAMES = 8


def format_exception(error: BaseException) -> str:
    """Formats `error` and its frames outside attncheck. The first line groups failures."""
    internal_prefixes = (
        str(Path(__file__).parent),
        "<frozen ",
        str(Path(importlib.__file__).parent),
    )
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if not f.filename.startswith(internal_prefixes)
    ]
    # Keep the outermost frame, which is in the user's code, and the innermost frames.
    del frames[1 : 1 - MAX_FRAMES]
    message = f"{type(error).__name__}: {str(error).strip()[:1500]}".removesuffix(": ")
    lines = message.splitlines()[:MAX_MESSAGE_LINES]
    if frames:
        lines.append("Traceback (most recent call last):")
    for frame in frames:
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        lines += [f"    {frame.line}"] if frame.line else []
    return "\n".join(lines)


def import_file(path: Path) -> ModuleType:
    """Imports `path` within its package, if any, and adds its directory to sys.path."""
    if not path.is_file():
        raise LoadError(f"file not found: {path}")
    path = path.absolute()
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path[1:1] = [str(root)]
    if root != path.parent:
        sys.path.append(str(path.parent))
        if path.stem.isidentifier():
            return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_under_check"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find_target(target: str) -> tuple[ModuleType, Any]:
    """Returns the module and its attribute NAME, or the module twice if NAME is omitted."""
    location, _, name = target.rpartition(":")
    if not location or name.endswith(".py"):
        location, name = target, ""
    if not location:
        raise LoadError("expected KIND:FILE.py:NAME or KIND:MODULE:NAME")
    if "/" in location and not location.endswith(".py"):
        raise LoadError(f"{location} is neither a .py file nor the name of a module")
    try:
        is_file = location.endswith(".py")
        module = (
            import_file(Path(location).expanduser())
            if is_file
            else importlib.import_module(location)
        )
    except LoadError:
        raise
    except BaseException as error:
        raise LoadError(
            f"{sys.executable} cannot import {location}: {format_exception(error)}"
        ) from None
    attribute = module
    for part in name.split(".") if name else ():
        if not hasattr(attribute, part):
            raise LoadError(f"{location} has no attribute '{name}'")
        attribute = getattr(attribute, part)
    return module, attribute
