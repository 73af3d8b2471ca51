"""The state that a kind uses to load a target: its device, module, declaration and arrays."""

from types import ModuleType

from attncheck.adapter import LoadError
from attncheck.arrays import Arrays, JaxArrays, NumpyArrays, TorchArrays, make_torch_arrays
from attncheck.contract import Contract
from attncheck.declaration import Declaration


class LoadContext:
    """Records the Arrays that a kind creates, so that the worker can add their constraints."""

    def __init__(
        self,
        device: str,
        module: ModuleType,
        declaration: Declaration,
        contract: Contract | None = None,
        is_forward_only: bool = False,
    ) -> None:
        self.device = device
        self.module = module  # contains the target
        self.declaration = declaration
        self.contract = contract
        self.is_forward_only = is_forward_only  # True if the run has no backward pass or dropout
        self.arrays: Arrays | None = None

    def prefer_cuda(self) -> None:
        """Selects the GPU, if there is one, for a target that cannot run on the CPU."""
        import torch

        if self.device == "cpu" and torch.cuda.is_available():
            self.device = "cuda"

    def make_torch_arrays(self) -> TorchArrays:
        arrays = self.arrays = make_torch_arrays(self.device)
        return arrays

    def make_numpy_arrays(self, is_for_jax: bool = False) -> NumpyArrays:
        if self.device != "cpu":
            raise LoadError(f"--device {self.device}: NumPy arrays are on the CPU only")
        arrays = self.arrays = JaxArrays() if is_for_jax else NumpyArrays()
        return arrays
