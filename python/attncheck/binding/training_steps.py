"""Runs the two calls of a training step, and keeps the graph between them."""

from typing import TYPE_CHECKING, Any

from attncheck.abi import Call, Tensor
from attncheck.binding.autodiff import NamedArrays, Pullback, make_autodiff
from attncheck.tables import get_tensor_info, list_input_gradients

if TYPE_CHECKING:
    from attncheck.binding.bound_kernel import BoundKernel


class TrainingSteps:
    def __init__(self, bound: "BoundKernel") -> None:
        self._bound = bound
        self._arrays = bound.arrays
        self._pending: dict[int, tuple[NamedArrays, Pullback]] = {}  # keyed by step_slot
        self.missing_gradients: list[str] = []  # the inputs that got none in the last backward pass

    def _get_input_tensor(self, call: Call, name: str) -> Tensor:
        if get_tensor_info(name).is_array:
            return self._arrays.describe_array(call, name)
        tensor: Tensor = getattr(call, name)
        return tensor

    def run_forward(self, call: Call) -> None:
        bound, arrays = self._bound, self._arrays
        self._pending.pop(call.step_slot, None)
        names = [i.gradient_of for i in list_input_gradients() if call.gradients & i.gradient_bit]
        tensors = {name: self._get_input_tensor(call, name) for name in names if name}

        def compute_outputs(leaves: NamedArrays) -> tuple[NamedArrays, NamedArrays]:
            with arrays.substitute_views([(tensors[name], leaves[name]) for name in leaves]):
                outputs = bound.select_outputs(call, bound.invoke_kernel(call))
            return outputs, dict(zip(bound.signature.input_roles, bound.last_inputs, strict=True))

        with arrays.substitute_views([]):
            views = {name: arrays.make_view(tensor) for name, tensor in tensors.items()}
        outputs, pullback = make_autodiff(arrays).run_forward(compute_outputs, views)
        bound.store_outputs(call, outputs)
        self._pending[call.step_slot] = outputs, pullback

    def _make_output_gradient(self, call: Call, name: str, output: Any) -> Any:
        bound = self._bound
        layout = bound.out_layout if name == "out" else bound.lse_layout
        view = self._arrays.make_view(getattr(call, f"d{name}"))
        gradient = layout.convert_views(self._arrays, view).reshape(output.shape)
        return gradient * bound.lse_factor if name == "lse" else gradient

    def run_backward(self, call: Call) -> None:
        arrays = self._arrays
        outputs, pullback = self._pending.pop(call.step_slot)
        names = [name for name in ("out", "lse") if getattr(call, f"d{name}").data]
        gradients = pullback({n: self._make_output_gradient(call, n, outputs[n]) for n in names})
        self.missing_gradients = [name for name in gradients if gradients[name] is None]
        for info in list_input_gradients():
            if info.gradient_of not in gradients:
                continue
            destination = arrays.make_output_view(getattr(call, info.name))
            gradient = gradients[info.gradient_of]
            if gradient is None:  # The oracle decides whether zeros are correct.
                destination[...] = 0
            else:
                arrays.store_result(gradient.reshape(destination.shape), destination, info.name)
