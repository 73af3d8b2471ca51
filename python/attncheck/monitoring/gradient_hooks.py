"""Observes the gradients of one attention call under PyTorch's autograd."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


class WeakTensor:
    """Refers to a tensor's memory without keeping it alive, for activation checkpointing."""

    def __init__(self, tensor: Any) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def get_tensor(self) -> Any:
        """Returns None if the memory has been released."""
        storage = self._storage()
        if storage is None or storage.nbytes() == 0:
            return None
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(
            storage, *self._geometry
        )


def alias_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """Returns views whose gradients come from this call alone, even if an input has other uses."""
    return {
        role: tensor.view_as(tensor) if tensor.requires_grad else tensor
        for role, tensor in inputs.items()
    }


class GradientObserver:
    """Calls handle_gradients(tensors, gradients) when the call's backward pass has finished.

    `tensors` has q, k, v and, with `keeps_tensors`, out. Without it, the inputs are available only
    if the kernel has saved them. A tensor that was released or overwritten is None.
    """

    def __init__(
        self,
        aliases: dict[str, Any],
        out: Any,
        keeps_tensors: bool,
        handle_gradients: Callable[[dict[str, Any], dict[str, Any]], None],
    ) -> None:
        self._handle_gradients = handle_gradients
        self._weak_tensors = {role: WeakTensor(tensor) for role, tensor in aliases.items()}
        # A detached tensor does not refer to the graph, whose hooks refer to this object.
        kept_tensors = aliases | {"out": out} if keeps_tensors else {}
        self._tensors = {role: tensor.detach() for role, tensor in kept_tensors.items()}
        self._versions = {role: tensor._version for role, tensor in kept_tensors.items()}
        self._gradients: dict[str, Any] = {}
        differentiable_roles = [role for role, tensor in aliases.items() if tensor.requires_grad]
        self._gradient_count = 1 + len(differentiable_roles)
        out.register_hook(self._record_output_gradient)
        for role in differentiable_roles:
            aliases[role].register_hook(partial(self._record_input_gradient, f"d{role}"))

    def _record_output_gradient(self, gradient: Any) -> None:
        # The kernel releases its saved tensors before the gradients of the inputs arrive.
        self._tensors = {role: weak.get_tensor() for role, weak in self._weak_tensors.items()} | {
            role: tensor
            for role, tensor in self._tensors.items()
            if self._versions and tensor._version == self._versions[role]
        }
        self._versions = {}
        self._gradients = {"dout": gradient}

    def _record_input_gradient(self, name: str, gradient: Any) -> None:
        self._gradients[name] = gradient
        if len(self._gradients) < self._gradient_count:
            return
        tensors, gradients = self._tensors, self._gradients
        self._tensors, self._gradients = {}, {}
        if gradients.get("dout") is not None:
            self._handle_gradients(tensors, {n: g for n, g in gradients.items() if g is not None})
