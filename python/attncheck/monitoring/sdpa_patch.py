"""Replaces PyTorch's scaled_dot_product_attention wherever a module has imported it.

A TorchFunctionMode would slow down every operator, and would disable PyTorch's fused paths.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

SDPA_NAME = "scaled_dot_product_attention"
Function = Callable[..., Any]


def list_references(function: Function) -> list[tuple[dict[str, Any], str]]:
    """Returns the globals that hold `function`, outside PyTorch's own modules."""
    references = [(vars(sys.modules["torch.nn.functional"]), SDPA_NAME)]
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not module_name.startswith("torch."):
            namespace = vars(module)
            references += [
                (namespace, n) for n, value in list(namespace.items()) if value is function
            ]
    return references


class SdpaPatch:
    def __init__(self) -> None:
        self._original: Any = None
        self._references: list[tuple[dict[str, Any], str]] = []
        self._is_installed = False

    def _assign_function(self, function: Function) -> None:
        for namespace, name in self._references:
            namespace[name] = function

    def install_wrapper(self, make_wrapper: Callable[[Function], Function]) -> None:
        import torch

        if self._is_installed:
            raise RuntimeError(f"{SDPA_NAME} is already watched by this monitor")
        original = torch.nn.functional.scaled_dot_product_attention
        if original is not self._original:
            self._original, self._references = original, list_references(original)
        wrapper = make_wrapper(original)

        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            # A module that was imported while the patch was installed keeps this function.
            if torch.compiler.is_compiling() or not self._is_installed:
                return original(*args, **kwargs)
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            if mask is None or type(mask) in (torch.Tensor, torch.nn.Parameter):
                return wrapper(*args, **kwargs)
            # CausalBias recognizes the function by comparing it with torch.nn.functional's.
            self._assign_function(original)
            try:
                return wrapper(*args, **kwargs)
            finally:
                self._assign_function(dispatch_call)

        self._assign_function(dispatch_call)
        self._is_installed = True

    def remove_wrapper(self) -> None:
        self._assign_function(self._original)
        self._is_installed = False
