"""A common interface to the calling conventions of PyTorch models."""

from abc import ABC, abstractmethod
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class ModelRequest:
    """attncheck_model_call with PyTorch tensors. model.h documents each field."""

    ids: Any
    real: Any
    source_ids: Any = None
    source_real: Any = None
    use_cache: bool = False
    past: int = 0
    order: Any = None
    want_weights: bool = False
    capacity: int = 0
    variant: int = 0
    use_eager: bool = False


@dataclass
class ModelResult:
    out: Any
    encoded: Any = None
    weights: list[tuple[int, Any]] = field(default_factory=list)  # (role, weights) per layer


@dataclass
class AttentionFunction:
    """`namespace[name]` is a function with the signature of transformers' AttentionInterface."""

    namespace: MutableMapping[str, Any]
    name: str
    defines_model: bool  # It is the architecture's own, and may differ from the spec by design.


class ModelRunner(ABC):
    model: Any
    takes: set[str]
    vocabulary: int
    pad_id: int
    max_length: int | None  # as declared by the model
    unpassed_parameters: Sequence[str] = ()
    version = ""
    declares = ""
    variants = ""
    is_causal = True

    def make_request(self, length: int) -> ModelRequest:
        """Returns a request for one unpadded sequence of `length`, used as the source too."""
        ids = torch.full((1, length), (self.pad_id + 1) % self.vocabulary)
        real = torch.ones(1, length, dtype=torch.bool)
        return ModelRequest(ids, real, ids, real)

    def list_attention_functions(self) -> list[AttentionFunction]:
        """Returns the functions to observe, apart from PyTorch's scaled_dot_product_attention."""
        return []

    def probe_features(self) -> None:  # noqa: B027
        """Finds out what only a call can show, such as whether the weights are readable."""

    @abstractmethod
    def run_request(self, request: ModelRequest) -> ModelResult: ...
