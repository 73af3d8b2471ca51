"""PyTorch's three fused CUDA kernels, one at a time, for `attncheck check sdpa:FILE:NAME`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attncheck

# PyTorch's errors for a call that the selected kernel does not support, on GPU and CPU.
_UNSUPPORTED_MESSAGES = ("No available kernel", "No viable backend")


def _restrict_to_backend(backend: SDPBackend) -> Callable[..., torch.Tensor]:
    # PyTorch documents that these backward passes are not deterministic by default.
    @attncheck.backend(declares="unrepeatable=dq")
    def compute_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
        try:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(*args, **kwargs)
        except RuntimeError as error:
            if any(message in str(error) for message in _UNSUPPORTED_MESSAGES):
                raise NotImplementedError(f"{backend.name} does not support this call") from error
            raise

    return compute_attention


flash = _restrict_to_backend(SDPBackend.FLASH_ATTENTION)
efficient = _restrict_to_backend(SDPBackend.EFFICIENT_ATTENTION)
cudnn = _restrict_to_backend(SDPBackend.CUDNN_ATTENTION)
