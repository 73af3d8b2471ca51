"""Orders the array libraries that a target may use, without calling it."""

import inspect
import sys
from typing import Any

from attncheck.arrays import Arrays
from attncheck.binding.signature import KernelSignature
from attncheck.load_context import LoadContext

# For each library, the text that identifies it in an annotation. JAX and PyTorch import NumPy.
ANNOTATIONS = {"torch": "Tensor", "jax": "jax", "numpy": "ndarray"}


def list_referenced_packages(function: Any) -> set[str]:
    function = inspect.unwrap(getattr(function, "forward", getattr(function, "func", function)))
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    namespace = getattr(function, "__globals__", {})
    modules = [
        namespace[name].__name__ if inspect.ismodule(namespace.get(name)) else name
        for name in names
    ]
    return {module.partition(".")[0] for module in modules}


def list_libraries(signature: KernelSignature, context: LoadContext) -> list[str]:
    """Returns at least one library, with the likeliest first."""
    if context.declaration.arrays or context.device != "cpu":
        return [context.declaration.arrays or "torch"]
    referenced = list_referenced_packages(signature.function)
    libraries = [name for name in ANNOTATIONS if name in sys.modules or name in referenced]
    libraries.sort(
        key=lambda name: (
            ANNOTATIONS[name] not in signature.query_annotation,
            name not in referenced,
        )
    )
    return libraries or ["torch", "numpy"]


def make_arrays(library: str, context: LoadContext) -> Arrays:
    if library == "torch":
        return context.make_torch_arrays()
    return context.make_numpy_arrays(is_for_jax=library == "jax")
