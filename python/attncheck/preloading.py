"""Decides which of a target's imports a fork server may do once for all of its workers."""

import ast
import functools
import importlib.util
import os
import site
import sys
from collections.abc import Callable
from pathlib import Path

from attncheck import worker
from attncheck.contract import parse_contract
from attncheck.loading import find_target

SIDE_EFFECT_FREE_MODULES = sys.stdlib_module_names | {"attncheck", "numpy"}

ImportStatement = ast.Import | ast.ImportFrom


def get_location(target_name: str) -> str:
    return target_name.rpartition(":")[0] or target_name


def list_leading_imports(target_name: str) -> list[ImportStatement]:
    """Returns the target's absolute imports that precede all of its other code."""
    location = get_location(target_name)
    if not location.endswith(".py"):
        return [ast.Import([ast.alias(location.partition(".")[0])])]
    if Path(location).with_name("__init__.py").exists():
        return []
    try:
        statements = ast.parse(Path(location).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []
    imports: list[ImportStatement] = []
    for statement in statements:
        if isinstance(statement, ast.Import):
            imports += [ast.Import([alias]) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.level == 0:
            imports.append(statement)
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            break
    return imports


def get_package(statement: ImportStatement) -> str:
    module = statement.names[0].name if isinstance(statement, ast.Import) else statement.module
    return (module or "").partition(".")[0]


def imports_torch_first(target_name: str) -> bool:
    """Whether the target imports PyTorch before any code that could configure it."""
    packages = map(get_package, list_leading_imports(target_name))
    return next((name for name in packages if name not in SIDE_EFFECT_FREE_MODULES), "") == "torch"


def is_installed_package(name: str, target_directory: Path) -> bool:
    """Whether the target would import `name` from site-packages, and not from beside itself."""
    if (target_directory / name).is_dir() or (target_directory / f"{name}.py").exists():
        return False
    spec = importlib.util.find_spec(name)
    directories = (*site.getsitepackages(), site.getusersitepackages())
    return bool(spec and spec.origin and spec.origin.startswith(directories))


def import_libraries(arguments: worker.WorkerArguments) -> None:
    """Runs the target's leading imports, up to the first that is of the user's own code."""
    worker.import_kind(arguments.kind, bool(arguments.contract_text))
    directory = Path(get_location(arguments.target_name)).parent
    for statement in list_leading_imports(arguments.target_name):
        package = get_package(statement)
        if package in SIDE_EFFECT_FREE_MODULES:
            continue
        if not is_installed_package(package, directory):
            return
        # `from package import name` may load a submodule lazily, so the statement itself runs.
        exec(ast.unparse(statement), {})


def import_target(arguments: worker.WorkerArguments) -> None:
    worker.import_kind(arguments.kind, bool(arguments.contract_text))
    worker.preloaded_targets[arguments.target_name] = find_target(arguments.target_name)


def list_unshareable_resources() -> set[str]:
    """Lists threads, descriptors and child processes. A CUDA context has the first two."""
    threads = {f"thread {name}" for name in os.listdir("/proc/self/task")}
    descriptors = {f"descriptor {name}" for name in os.listdir("/proc/self/fd")}
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return threads | descriptors
    return threads | descriptors | {"child process"}


def preload_if_forkable(
    import_modules: Callable[[worker.WorkerArguments], None], arguments: worker.WorkerArguments
) -> bool:
    """Returns whether a fork of this process is equivalent to a process that did the imports."""
    resources = list_unshareable_resources()
    import_modules(arguments)
    return list_unshareable_resources() <= resources


def list_preloaders(arguments: worker.WorkerArguments) -> list[Callable[[], bool]]:
    """Returns alternatives, the most complete first. Each is to run in a process of its own."""
    contract = parse_contract(arguments.contract_text) if arguments.contract_text else None
    # A device is selected before the target's import, and a model is loaded on a thread pool.
    can_import_target = (
        worker.get_device(arguments.kind, arguments.device, contract) == "cpu"
        and arguments.kind != "model"
    )
    steps = [import_target, import_libraries] if can_import_target else [import_libraries]
    return [functools.partial(preload_if_forkable, step, arguments) for step in steps]
