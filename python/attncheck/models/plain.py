"""Runs any callable from token ids to outputs. Parameter names determine its arguments."""

from typing import Any

import torch

from attncheck.abi import CROSS, ENCODER, SELF
from attncheck.adapter import InvalidOutputError, LoadError
from attncheck.models import ModelRequest, ModelResult, ModelRunner
from attncheck.parameter_matching import (
    ROLES,
    Parameter,
    find_integer_attribute,
    invoke_function,
    list_unpassed_parameters,
    match_parameters,
)

USAGE = "(ids, attention_mask=None) or (src, tgt, src_padding_mask=None, tgt_padding_mask=None)"
SUPPORTED_ROLES = {"ids", "real", "pads", "lengths", "weights"}
LENGTH_NAMES = r"max_?(seq_)?len(gth)?|context_length"
WEIGHT_ROLES = {"encoder": ENCODER, "decoder": SELF, "cross": CROSS}


def match_model_parameters(function: Any, roles: set[str], usage: str) -> list[Parameter]:
    # `mask` or `src_mask` usually means a [queries, keys] mask, which the model must build.
    parameters = match_parameters(function, roles, usage)
    ambiguous = [
        p for p in parameters if p.role == "real" and "attention_mask" not in p.name.lower()
    ]
    if required := [p.name for p in ambiguous if not p.is_optional]:
        raise LoadError(
            f"parameter '{required[0]}' is ambiguous; build the mask in the function, or accept "
            "attention_mask (1 is real) or padding_mask (True is a pad)"
        )
    return [p for p in parameters if p not in ambiguous]


def get_vocabulary_size(model: Any) -> int:
    if declared := find_integer_attribute(model, r"(src_|tgt_)?vocab(_size)?|n_?vocab"):
        return declared
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    for module in modules:
        if isinstance(module, torch.nn.Embedding):
            return module.num_embeddings
    raise LoadError("the model has no nn.Embedding; set its vocab_size attribute")


def flatten_layer_weights(weights: Any, role: int = SELF) -> list[tuple[int, Any]]:
    if isinstance(weights, dict):
        if unknown := weights.keys() - WEIGHT_ROLES.keys():
            raise InvalidOutputError(
                f"unknown weights keys {unknown}; expected {list(WEIGHT_ROLES)}"
            )
        return [
            pair
            for key in weights
            for pair in flatten_layer_weights(weights[key], WEIGHT_ROLES[key])
        ]
    if isinstance(weights, torch.Tensor):
        return [(role, weights[:, None] if weights.ndim == 3 else weights)]
    return [pair for layer in weights or () for pair in flatten_layer_weights(layer, role)]


class PlainModel(ModelRunner):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.parameters = match_model_parameters(model, SUPPORTED_ROLES, USAGE)
        roles = {p.role for p in self.parameters}
        pad_id = find_integer_attribute(model, ROLES["pad_id"])
        self.vocabulary = get_vocabulary_size(model)
        self.pad_id = pad_id or 0
        self.max_length = find_integer_attribute(model, LENGTH_NAMES, searches_file=False)
        has_source = any(p.side == "source" for p in self.parameters)
        capabilities = {
            "source": has_source,
            "encoded": has_source and hasattr(model, "encode"),
            "pad_mask": bool(roles & {"real", "pads", "lengths"}),
            "pad_id": pad_id is not None,
            "weights": "weights" in roles,
            "cache": hasattr(model, "step"),
            "decoder": hasattr(model, "step"),
            "reorder": hasattr(model, "reorder"),
        }
        self.takes = {name for name, is_supported in capabilities.items() if is_supported}
        unpassed = list_unpassed_parameters(model, self.parameters)
        if "cache" in self.takes:
            self.step_parameters = match_model_parameters(
                model.step, {*SUPPORTED_ROLES, "cache", "past"}, "step(ids, cache)"
            )
            unpassed += [
                f"step.{n}" for n in list_unpassed_parameters(model.step, self.step_parameters)
            ]
        if "encoded" in self.takes:
            self.encode_parameters = match_model_parameters(
                model.encode, SUPPORTED_ROLES, "encode(src)"
            )
            names = list_unpassed_parameters(model.encode, self.encode_parameters)
            unpassed += [f"encode.{name}" for name in names]
        self.unpassed_parameters = unpassed
        self.cache: Any = None

    def get_argument(self, p: Parameter, request: ModelRequest) -> Any:
        in_source = p.side == "source"
        real = request.source_real if in_source else request.real
        values = {
            "ids": request.source_ids if in_source else request.ids[:, request.past :],
            "real": real.long(),
            "pads": ~real,
            "lengths": real.sum(-1),
            "weights": request.want_weights,
            "cache": self.cache,
            "past": request.past,
        }
        return values[p.role]

    def run_cached_step(self, request: ModelRequest) -> ModelResult:
        if request.past == 0:
            self.cache = None
        elif request.order is not None:
            self.cache = self.model.reorder(self.cache, request.order)
        result = invoke_function(
            self.model.step, self.step_parameters, lambda p: self.get_argument(p, request)
        )
        # A model may instead store its cache internally, and reset it when `past` is 0.
        out, self.cache = result if isinstance(result, tuple) else (result, None)
        return ModelResult(out)

    def run_request(self, request: ModelRequest) -> ModelResult:
        if request.use_cache:
            return self.run_cached_step(request)
        result = invoke_function(
            self.model, self.parameters, lambda p: self.get_argument(p, request)
        )
        parts = result if isinstance(result, tuple) else (result,)
        model_result = ModelResult(parts[0])
        if request.want_weights and len(parts) > 1:
            model_result.weights = flatten_layer_weights(parts[-1])
        if "encoded" in self.takes:
            source = ModelRequest(request.source_ids, request.source_real)
            model_result.encoded = invoke_function(
                self.model.encode, self.encode_parameters, lambda p: self.get_argument(p, source)
            )
        return model_result
