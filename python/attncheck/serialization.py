"""Makes a Python object importable by workers: by its name if it has one, or else as a pickle."""

import functools
import inspect
import io
import marshal
import os
import pickle
import sys
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

from attncheck.loading import find_target

FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__dict__")
TARGET_FILE = '''"""Loads a target that was passed to attncheck.check(), for workers and replays."""

import sys
from pathlib import Path

from attncheck.serialization import load_pickled_target

sys.path[:0] = {search_path!r}
target = load_pickled_target(Path(__file__).with_suffix(".pickle"))
'''


def find_name_in_module(module: ModuleType | None, target: Any) -> str | None:
    names = [name for name, value in vars(module or object).items() if value is target]
    attribute: Any = module
    qualified_name: str = getattr(target, "__qualname__", "")
    for part in qualified_name.split("."):
        attribute = getattr(attribute, part, None)
    return qualified_name if attribute is target else next(iter(names), None)


def get_import_path(module: ModuleType) -> str:
    """Returns the module name for a package member, and otherwise the relative file path."""
    file: str | None = getattr(module, "__file__", None)
    if file and file.endswith(".py") and (not module.__package__ or module.__name__ == "__main__"):
        return os.path.relpath(file)
    if module.__name__ == "__main__":
        raise TypeError(
            "attncheck cannot import from a notebook or REPL; define the target in a file"
        )
    return module.__name__


def find_specifier(target: Any, caller: ModuleType | None) -> str | None:
    """Returns the FILE.py:NAME or MODULE:NAME with which a worker imports `target`, if any."""
    if inspect.ismodule(target):
        return get_import_path(target)
    # The __module__ of PyTorch's scaled_dot_product_attention is private.
    module_names = ("torch.nn.functional", getattr(target, "__module__", ""))
    for module in (*map(sys.modules.get, module_names), caller):
        if module and (name := find_name_in_module(module, target)):
            return f"{get_import_path(module)}:{name}"
    return None


@functools.cache
def import_location(location: str) -> ModuleType:
    return find_target(location)[0]


def import_attribute(module: ModuleType, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), module)


def make_function(module: ModuleType, code_bytes: bytes, cells: tuple[CellType, ...]) -> Any:
    return FunctionType(marshal.loads(code_bytes), vars(module), closure=cells)


def make_cell() -> CellType:
    return CellType()


def set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(instance, name, value)


class ClosurePickler(pickle.Pickler):
    """Also pickles local functions, with their cells. Their globals are imported, not copied."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType):
            is_script = obj.__name__ == "__main__"
            return import_location, (
                os.path.abspath(get_import_path(obj)) if is_script else obj.__name__,
            )
        if isinstance(obj, CellType):
            # The contents are state, so that a function may refer to itself.
            return make_cell, (), {"cell_contents": obj.cell_contents}, None, None, set_attributes
        if not isinstance(obj, FunctionType | type):
            return NotImplemented
        module = sys.modules.get(obj.__module__)
        if module and (name := find_name_in_module(module, obj)):
            is_in_script = obj.__module__ == "__main__"
            return (import_attribute, (module, name)) if is_in_script else NotImplemented
        if isinstance(obj, type):
            return NotImplemented
        arguments = (
            sys.modules[obj.__globals__["__name__"]],
            marshal.dumps(obj.__code__),
            obj.__closure__ or (),
        )
        attributes = {name: getattr(obj, name) for name in FUNCTION_ATTRIBUTES}
        # Adapters read only the text of an annotation.
        attributes["__annotations__"] = {k: str(v) for k, v in obj.__annotations__.items()}
        return make_function, arguments, attributes, None, None, set_attributes


def load_pickled_target(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def write_target_file(target: Any, directory: Path) -> str:
    """Saves `target` in `directory`, and returns the FILE.py:NAME that loads it."""
    contents = io.BytesIO()
    try:
        ClosurePickler(contents).dump(target)
    except (pickle.PicklingError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise TypeError(
            f"attncheck runs {target!r} in worker processes, so it needs a module-level name, or "
            f"everything that it captures must be picklable: {error}"
        ) from None
    path = directory / "checked_target.py"
    path.with_suffix(".pickle").write_bytes(contents.getvalue())
    search_path = [os.path.abspath(entry) for entry in sys.path]
    path.write_text(TARGET_FILE.format(search_path=search_path), encoding="utf-8")
    return f"{path}:target"
