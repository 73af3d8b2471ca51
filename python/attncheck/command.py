"""Runs the attncheck command from Python: as a console script, and as check() for pytest."""

import inspect
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from attncheck.declaration import get_declaration
from attncheck.library import get_install_prefix
from attncheck.serialization import find_specifier, write_target_file

# True in a worker, which imports the user's file: a check() call at import must not recurse.
in_worker = False


class CheckFailed(AssertionError):
    """The backend violates the spec. The message is the command's report."""


class CheckError(RuntimeError):
    """The check could not run, or its verdict is incomplete."""


def get_executable_path() -> str:
    return str(get_install_prefix() / "bin" / "attncheck")


def main(program: str | None = None) -> NoReturn:
    environment = {**os.environ, "ATTNCHECK_PYTHON": sys.executable}
    # argv[0] is the prefix of printed replay commands.
    os.execve(get_executable_path(), [program or sys.argv[0], *sys.argv[1:]], environment)


def has_documented_names(parameters: list[inspect.Parameter]) -> bool:
    """Returns whether the parameters are q, k and v, followed by the keywords of one kind."""
    from attncheck.arguments.tuning import BASE_VALUES
    from attncheck.binding.roles import find_role
    from attncheck.kinds import flash, py, sdpa

    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if any(find_role(name) not in (role, None) for name, role in zip(named, "qkv", strict=False)):
        return False
    keywords = set(named[3:])
    flash_keywords = set(flash.DOCUMENTED).union(*(e.keywords for e in flash.ENTRY_POINTS))
    # An optional parameter with no role, or a tuning argument, suits every kind.
    required = {p.name for p in parameters if p.default is p.empty}
    tuning_roles = {role.name.lower() for role in BASE_VALUES}
    keywords = {
        n for n in keywords if find_role(n) not in tuning_roles and (find_role(n) or n in required)
    }
    has_flash_names = "softmax_scale" in keywords and keywords <= flash_keywords
    return has_flash_names or keywords <= sdpa.DEFAULTS.keys() or keywords <= py.KEYWORDS


def infer_kind(target: Any) -> str:
    """Returns the kind whose documented signature `target` has, or "" to infer its interface."""
    from attncheck.inference.libraries import list_referenced_packages
    from attncheck.kinds import py, sdpa

    if inspect.ismodule(target):
        return "flash"
    if inspect.isclass(target):
        return ""
    try:
        parameters = inspect.signature(getattr(target, "forward", target)).parameters
    except ValueError:  # C extension functions have no signature.
        return "sdpa"
    names = parameters.keys()
    if not has_documented_names(list(parameters.values())):
        return ""
    if "softmax_scale" in names:
        return "flash"
    if names & (sdpa.DEFAULTS.keys() - py.KEYWORDS):
        return "sdpa"
    if get_declaration(target).arrays:
        return "py"
    if names & (py.KEYWORDS - sdpa.DEFAULTS.keys()):
        # Without an annotation, py: would pass NumPy arrays to a PyTorch kernel.
        is_annotated = "Tensor" in str(next(iter(parameters.values())).annotation)
        uses_torch = "torch" in list_referenced_packages(target)
        return "" if uses_torch and not is_annotated else "py"
    return "sdpa" if "torch" in getattr(target, "__globals__", sys.modules) else "py"


def format_flags(options: dict[str, Any]) -> list[str]:
    arguments = []
    for name, option in options.items():
        flag = "--" + name.replace("_", "-")
        for value in option if isinstance(option, list | tuple) else [option]:
            if value is not None and value is not False:
                arguments.append(flag if value is True else f"{flag}={value}")
    return arguments


def check(target: Any, *, kind: str | None = None, **options: Any) -> str:
    """Runs `attncheck check` and returns its report, or raises CheckFailed with it.

    `target` is a callable, such as a function, a closure or a partial; a module; or a BACKEND as
    the command takes it. `kind` is "sdpa", "flash", "py" and so on; "" infers the interface, and
    by default the signature decides. Each other keyword is an option:
    cases=100, where="dtype=f32", declare=[...], fail_fast=True.
    """
    __tracebackhide__ = True
    if in_worker:
        return ""
    if isinstance(target, str | os.PathLike):
        return run_check(os.fspath(target), options)
    prefix = f"{infer_kind(target) if kind is None else kind}:".removeprefix(":")
    caller = sys.modules.get(sys._getframe(1).f_globals.get("__name__", ""))
    if specifier := find_specifier(target, caller):
        return run_check(prefix + specifier, options)
    directory = Path(tempfile.mkdtemp(prefix="attncheck-"))
    is_needed_for_replay = False
    try:
        return run_check(prefix + write_target_file(target, directory), options)
    except CheckFailed:
        is_needed_for_replay = True
        raise
    finally:
        if not is_needed_for_replay:
            shutil.rmtree(directory)


def run_check(backend: str, options: dict[str, Any]) -> str:
    __tracebackhide__ = True
    process = subprocess.run(
        [
            get_executable_path(),
            "check",
            backend,
            *format_flags({"python": sys.executable, **options}),
        ],
        # Workers need the same sys.path, including the directories that pytest adds.
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    report = process.stdout.strip()
    if process.returncode != 0:
        raise (CheckFailed if process.returncode == 1 else CheckError)("\n" + report)
    return report
