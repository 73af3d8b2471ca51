"""Reads each layer's window or chunk from a model's configuration, and isolates its layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from attncheck import abi
from attncheck.models import ModelRunner
from attncheck.models.plain import PlainModel

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
UNSPECIFIED = ""
PROBE_LENGTH = 5


def get_positive_integer(owner: Any, name: str) -> int:
    value = getattr(owner, name, None)
    return value if type(value) is int and value > 0 else 0


def list_layer_types(config: Any, layer_count: int) -> list[str]:
    """Returns `layer_types`, or derives it from the fields that preceded it in transformers."""
    if declared := getattr(config, "layer_types", None):
        return list(declared)
    indices = range(layer_count)
    if declared := getattr(config, "attention_layers", None):
        return [SLIDING if name == "local" else FULL for name in declared]
    if period := get_positive_integer(config, "global_attn_every_n_layers"):
        return [SLIDING if index % period else FULL for index in indices]
    is_gemma2 = getattr(config, "model_type", "") == "gemma2"
    if period := get_positive_integer(config, "sliding_window_pattern") or 2 * is_gemma2:
        return [SLIDING if (index + 1) % period else FULL for index in indices]
    if getattr(config, "use_sliding_window", True) is False:
        return [FULL] * layer_count
    # Qwen2's documentation gave the window to the layers below max_window_layers, and its code to
    # the others. If there are no others, only the documented meaning leaves a window.
    first_index = get_positive_integer(config, "max_window_layers")
    return [UNSPECIFIED if index < first_index < layer_count else SLIDING for index in indices]


def get_window_range(config: Any, runner: ModelRunner) -> tuple[int, int] | None:
    """Returns the least and the greatest distance that the configuration's window may mean."""
    if total := get_positive_integer(config, "local_attention"):
        return total // 2, total // 2
    name = "window_size" if hasattr(config, "attention_layers") else "sliding_window"
    if not (size := get_positive_integer(config, name)):
        return None
    # In a decoder of transformers, the size counts the query's own key. Elsewhere it may not, or
    # may count both sides.
    if runner.is_causal and not isinstance(runner, PlainModel):
        return size - 1, size - 1
    return (size - 1) // (1 if "decoder" in runner.takes else 2), size


def make_rules(
    layer_types: list[str], window: tuple[int, int] | None, chunk: int
) -> list[abi.Layer]:
    rules = {FULL: abi.Layer(max(window[1] + 1 if window else 0, chunk), -1, 0)}
    if window:
        rules[SLIDING] = abi.Layer(*window, 0)
    if chunk:
        rules[CHUNKED] = abi.Layer(chunk - 1, -1, chunk)
    return [rules.get(name, abi.Layer(0, -1, 0)) for name in layer_types]


def has_disabled_window(layer: Any) -> bool:
    return any(not getattr(module, "sliding_window", True) for module in layer.modules())


class LayerStack:
    def __init__(self, layers: Any, rules: list[abi.Layer]) -> None:
        self.layers = layers
        self.rules = (abi.Layer * len(rules))(*rules)
        self._outputs: list[Any] = []

    @contextlib.contextmanager
    def isolate_layers(self) -> Iterator[None]:
        """Gives every layer the first layer's input, and records each layer's output."""
        first_inputs: list[Any] = []
        self._outputs = []

        def replace_input(_layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not first_inputs:
                first_inputs.append((args[0] if args else kwargs["hidden_states"]).clone())
            if args:
                return (first_inputs[0].clone(), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": first_inputs[0].clone()}

        def record_output(_layer: Any, _args: Any, result: Any) -> None:
            self._outputs.append(
                (result[0] if isinstance(result, tuple | list) else result).clone()
            )

        with contextlib.ExitStack() as hooks:
            # A model that shares its weights may list one layer several times.
            for layer in set(self.layers):
                hooks.enter_context(
                    layer.register_forward_pre_hook(replace_input, with_kwargs=True)
                )
                hooks.enter_context(layer.register_forward_hook(record_output))
            yield

    def stack_outputs(self, batch: int, length: int) -> Any:
        """Returns [layers, batch, length, width]. Raises ValueError for another shape."""
        outputs = torch.stack(self._outputs)
        if outputs.shape[1:3] != (batch, length) and outputs.ndim == 5:
            outputs = outputs.movedim(1, 3)  # several parallel residual streams
        if outputs.shape[:3] != (len(self.layers), batch, length):
            raise ValueError(f"the layers returned the shape {tuple(outputs.shape)}")
        return outputs.flatten(3)


def find_config(model: Any) -> Any:
    config = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        return config.get_text_config()  # type: ignore[union-attr]
    return config if hasattr(config, "sliding_window") else model


def find_layer_stack(runner: ModelRunner, notes: list[str]) -> LayerStack | None:
    """Returns None if the model has no window or chunk, or adds a note if it cannot be checked."""
    config = find_config(runner.model)
    window = get_window_range(config, runner)
    chunk = get_positive_integer(config, "attention_chunk_size")
    if not (window or chunk) or not isinstance(runner.model, torch.nn.Module):
        return None
    if "source" in runner.takes:
        notes.append("windows are not checked in an encoder-decoder")
        return None
    layer_count = get_positive_integer(config, "num_hidden_layers")
    for layers in runner.model.modules():
        if not isinstance(layers, torch.nn.ModuleList | torch.nn.Sequential) or layer_count not in (
            0,
            len(layers),
        ):
            continue
        layer_types = list_layer_types(config, len(layers))
        if isinstance(runner, PlainModel) and not hasattr(config, "layer_types"):
            layer_types = [
                UNSPECIFIED if has_disabled_window(layer) else SLIDING for layer in layers
            ]
        stack = LayerStack(layers, make_rules(layer_types, window, chunk))
        # Another list of the same length may hold norms or embeddings, or belong to a vision tower.
        with contextlib.suppress(Exception):
            with stack.isolate_layers():
                runner.run_request(runner.make_request(PROBE_LENGTH))
            if len(stack.stack_outputs(1, PROBE_LENGTH)) == len(layer_types):
                return stack
    notes.append("windows are not checked: the model's list of layers was not found")
    return None
