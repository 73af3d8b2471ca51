"""Locates the installed files, and loads the worker library."""

import ctypes
from functools import cache
from pathlib import Path


def get_install_prefix() -> Path:
    """Returns the directory that contains bin/, lib/ and include/. In a wheel it is the package."""
    package = Path(__file__).parent
    return package if (package / "bin").is_dir() else package.parents[3]


@cache
def load_worker_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(get_install_prefix() / "lib" / "attncheck" / "libattncheck_worker.so"))
