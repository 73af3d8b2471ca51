"""Reverse-mode differentiation of a kernel call, with PyTorch's autograd or JAX's vjp."""

import contextlib
import ctypes
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from attncheck.adapter import InvalidOutputError
from attncheck.arrays import Arrays, TorchArrays

# Arrays keyed by the name of a tensor of attncheck_call.
NamedArrays = dict[str, Any]
# Maps the gradients of outputs to those of the leaves. A leaf that gets none maps to None.
Pullback = Callable[[NamedArrays], NamedArrays]
# Calls the kernel on the leaves. Returns its outputs, and the inputs in the kernel's own layout.
ForwardFunction = Callable[[NamedArrays], tuple[NamedArrays, NamedArrays]]

# The errors with which PyTorch and JAX report an operation that they cannot differentiate.
_NO_DERIVATIVE = re.compile(
    r"requires? grad|requires_grad=True|automatic differentiation|no autograd formula"
    r"|derivative for .* is not implemented|is not differentiable|You must implement"
    r"|[Ii]nference tensors|view .* is being modified inplace|Reverse-mode differentiation"
    r"|(not|n't) support (JVP|transpos)|cannot be differentiated|Linearization failed"
    r"|(Differentiation|Transpose|JVP) rule .*not implemented|called on traced array"
)
_OVERWRITTEN_OPERAND = "has been modified by an inplace operation"
_M_PERTURB = -6
# glibc fills each new block with the complement of this value's low byte, which is NaN.
_PERTURB_WITH_NAN = 0x100
_MAX_PERTURBED_BYTES = 2**28  # A larger tensor is sparse, and a fill would commit all of it.


class NoDerivativeError(NotImplementedError):
    """The kernel uses an operation that its library cannot differentiate."""


@contextlib.contextmanager
def convert_derivative_errors(extra_text: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        text = str(error)
        if _NO_DERIVATIVE.search(text) or (extra_text and extra_text in text):
            raise NoDerivativeError(text.strip().partition("\n")[0][:200]) from None
        raise


class TorchAutodiff:
    def __init__(self, arrays: TorchArrays) -> None:
        self._torch = arrays.torch
        self._device = arrays.device
        self._set_malloc_option = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)

    def run_forward(
        self, function: ForwardFunction, views: NamedArrays
    ) -> tuple[NamedArrays, Pullback]:
        leaves = {name: view.detach().requires_grad_() for name, view in views.items()}
        with self._torch.enable_grad(), convert_derivative_errors():
            outputs, inputs = function(leaves)
        return outputs, lambda gradients: self._run_backward(leaves, inputs, outputs, gradients)

    def _list_custom_nodes(self, roots: list[Any]) -> list[Any]:
        """Returns the nodes of the user's autograd.Functions in the graph of `roots`."""
        nodes = {root.grad_fn for root in roots} - {None}
        pending = list(nodes)
        while pending:
            for node, _ in pending.pop().next_functions:
                if node is not None and node not in nodes:
                    nodes.add(node)
                    pending.append(node)
        # torch.compile reuses the memory of saved tensors on purpose.
        return [
            node
            for node in nodes
            if isinstance(node, self._torch.autograd.function.BackwardCFunction)
            and not type(node).__name__.startswith("CompiledFunction")
        ]

    def _view_bits(self, tensor: Any) -> Any:
        torch = self._torch
        dtypes = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        return tensor.detach().view(dtypes[tensor.element_size()])

    def _make_snapshots(self, tensors: NamedArrays, nodes: list[Any]) -> list[tuple[str, Any, Any]]:
        """Returns the name, the bits and a copy of the bits of each read-only tensor."""
        named = list(tensors.items())
        for node in nodes:
            with contextlib.suppress(RuntimeError):  # The backward pass raises it again.
                owner = type(node).__name__.removesuffix("Backward")
                named += [
                    (f"saved tensor {index} of {owner}", tensor)
                    for index, tensor in enumerate(node.saved_tensors)
                ]
        views: dict[Any, tuple[str, Any]] = {}
        for name, tensor in named:
            if type(tensor) is self._torch.Tensor and tensor.layout == self._torch.strided:
                key = tensor.data_ptr(), tensor.shape, tensor.stride()
                views.setdefault(key, (name, self._view_bits(tensor)))
        return [(name, bits, bits.clone()) for name, bits in views.values()]

    @contextlib.contextmanager
    def _fill_new_memory(self, leaves: NamedArrays) -> Iterator[None]:
        """Makes `torch.empty` return NaN, so that an unwritten gradient cannot be zero by luck."""
        torch = self._torch
        if self._device.type != "cpu":
            # The caching allocator returns these blocks for the next requests of their sizes.
            blocks = [
                torch.full(leaf.shape, torch.nan, dtype=dtype, device=self._device)
                for leaf in leaves.values()
                for dtype in (leaf.dtype, leaf.dtype, torch.float32)
            ]
            del blocks
        sizes = [leaf.untyped_storage().nbytes() for leaf in leaves.values()]
        self._set_malloc_option(_M_PERTURB, _PERTURB_WITH_NAN * (max(sizes) < _MAX_PERTURBED_BYTES))
        try:
            yield
        finally:
            self._set_malloc_option(_M_PERTURB, 0)

    def _run_backward(
        self, leaves: NamedArrays, inputs: NamedArrays, outputs: NamedArrays, gradients: NamedArrays
    ) -> NamedArrays:
        names = [name for name in gradients if getattr(outputs[name], "requires_grad", False)]
        if not names:
            return dict.fromkeys(leaves)
        roots = [outputs[name] for name in names]
        nodes = self._list_custom_nodes(roots)
        read_only = inputs | outputs | {f"d{name}": gradients[name] for name in names}
        snapshots = self._make_snapshots(read_only, nodes) if nodes else []
        # Without a backward function of its own, such a kernel was written for inference.
        in_place_error = "" if nodes else _OVERWRITTEN_OPERAND
        with convert_derivative_errors(in_place_error), self._fill_new_memory(leaves):
            self._torch.autograd.backward(roots, [gradients[name] for name in names])
        for name, bits, copy in snapshots:
            if not self._torch.equal(bits, copy):
                raise InvalidOutputError(f"the backward pass wrote to {name}")
        return {name: leaf.grad for name, leaf in leaves.items()}


class JaxAutodiff:
    def __init__(self) -> None:
        self._jax: Any = sys.modules["jax"]

    def run_forward(
        self, function: ForwardFunction, views: NamedArrays
    ) -> tuple[NamedArrays, Pullback]:
        jax = self._jax
        leaves = {name: jax.device_put(view.copy()) for name, view in views.items()}
        with convert_derivative_errors():
            outputs, compute_vjp = jax.vjp(lambda traced: function(traced)[0], leaves)

        def run_backward(gradients: NamedArrays) -> NamedArrays:
            cotangents = {
                name: jax.numpy.array(gradients[name], output.dtype)
                if name in gradients
                else jax.numpy.zeros_like(output)
                for name, output in outputs.items()
            }
            with convert_derivative_errors():
                (results,) = compute_vjp(cotangents)
            # JAX returns zeros for a leaf that gets no gradient.
            arrays = {name: jax.device_get(result) for name, result in results.items()}
            return {name: array if array.any() else None for name, array in arrays.items()}

        return outputs, run_backward


def make_autodiff(arrays: Arrays) -> TorchAutodiff | JaxAutodiff:
    """A JAX function may also be called with NumPy arrays."""
    if isinstance(arrays, TorchArrays):
        return TorchAutodiff(arrays)
    if "jax" not in sys.modules:
        raise NoDerivativeError("a NumPy kernel has no backward pass")
    return JaxAutodiff()
