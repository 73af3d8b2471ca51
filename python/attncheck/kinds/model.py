"""model: a PyTorch model from token ids to outputs, or a Hugging Face name or directory."""

import ctypes
import inspect
import os
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from attncheck import abi, loading, target_callbacks
from attncheck.adapter import Adapter, InvalidOutputError, LoadError
from attncheck.arrays import TorchArrays, read_integers
from attncheck.declaration import Declaration, get_declaration
from attncheck.length_limit import format_length_limit
from attncheck.load_context import LoadContext
from attncheck.models import ModelRequest, ModelRunner
from attncheck.models.attention_calls import CallRecorder
from attncheck.models.layers import LayerStack, find_layer_stack
from attncheck.models.max_length import find_max_length
from attncheck.models.plain import PlainModel
from attncheck.tables import list_float_dtypes

DTYPES = {
    getattr(torch, info.array_library_name): info.name
    for info in list_float_dtypes()
    if hasattr(torch, info.array_library_name)
}
LARGE_PARAMETER_COUNT = 5_000_000
IS_CPU_ONLY = True


@dataclass
class ModelTarget:
    model: Any
    attention: str | None  # from the suffix @NAME
    notes: list[str] = field(default_factory=list)


def find_target(target: str) -> tuple[ModuleType, ModelTarget]:
    torch.manual_seed(0)  # Every worker must initialize the same weights.
    os.environ["USE_HUB_KERNELS"] = "0"
    attention = None
    if not os.path.exists(target) and (match := re.fullmatch(r"(.+)@(\w+)", target)):
        target, attention = match.groups()
    if ":" in target or target.endswith(".py"):
        module, model = loading.find_target(target)
        declaration = get_declaration(model)
        if is_factory(model):
            model = model()
        if declaration == Declaration():
            declaration = get_declaration(model)
        return module, declaration(ModelTarget(model, attention))  # type: ignore[type-var]
    # transformers downloads and runs a hub's kernels through this package, so hide it.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        from attncheck.models.hugging_face import load_pretrained_model
    except ImportError as error:
        raise LoadError(
            f"expected FILE.py:NAME; a Hugging Face name or directory needs transformers "
            f"in {sys.executable} ({error})"
        ) from None
    model, notes = load_pretrained_model(target, attention)
    return sys.modules["transformers"], ModelTarget(model, attention, notes)


def is_factory(attribute: Any) -> bool:
    if not inspect.isclass(attribute) and not inspect.isfunction(attribute):
        return False
    parameters = inspect.signature(attribute).parameters.values()
    return all(p.default is not p.empty for p in parameters)


def make_runner(model: Any, attention: str | None) -> ModelRunner:
    transformers = sys.modules.get("transformers")
    if transformers and isinstance(model, transformers.PreTrainedModel):
        from attncheck.models.hugging_face import HuggingFaceModel

        return HuggingFaceModel(model, attention)
    if attention:
        raise LoadError(
            f"@{attention} selects the attention of a transformers model, and this is not one"
        )
    return PlainModel(model)


def probe_output_dtype(runner: ModelRunner, takes: set[str]) -> Any:
    """Returns the output dtype for a small padded batch, or None if a real token yields NaN."""
    has_pads = takes & {"pad_mask", "pad_id"}
    real = torch.tensor([[True] * 3, [True, True, not has_pads]])
    if "left_pads" in takes:
        real = real.flip(-1)
    ids = torch.where(real, (runner.pad_id + 1) % runner.vocabulary, runner.pad_id)
    out = runner.run_request(
        ModelRequest(ids, real, ids, real, want_weights="weights" in takes)
    ).out
    if not isinstance(out, torch.Tensor) or out.dtype not in DTYPES:
        result_type = getattr(out, "dtype", type(out).__name__)
        raise InvalidOutputError(
            f"the model returned {result_type}; expected a tensor of logits or hidden states"
        )
    if "cache" in takes:
        runner.run_request(
            ModelRequest(ids[:1, :1], real[:1, :1], ids[:1], real[:1], use_cache=True)
        )
    return None if (out[real] if out.shape[:2] == real.shape else out).isnan().any() else out.dtype


def select_widest_dtype(runner: ModelRunner, takes: set[str]) -> str:
    """Converts the model to float64, or to float32 if that fails. Returns the dtype's name."""
    is_module = isinstance(runner.model, torch.nn.Module)
    if is_module:
        runner.model.double()
        try:
            if dtype := probe_output_dtype(runner, takes):
                return DTYPES[dtype]
        except (RuntimeError, TypeError, AssertionError):
            pass  # The model has a tensor with a hard-coded dtype.
        runner.model.float()
    try:
        return DTYPES[probe_output_dtype(runner, takes) or torch.float32]
    except InvalidOutputError as error:
        raise LoadError(str(error)) from None
    except Exception:
        return "f32"  # The checks will reproduce and minimize this error.


class ForwardCallback:
    def __init__(
        self, runner: ModelRunner, recorder: CallRecorder, stack: LayerStack | None
    ) -> None:
        self.runner = runner
        self.recorder = recorder
        self.stack = stack
        self.arrays = TorchArrays()
        self.live_arrays: list[Any] = []

    def make_request(self, call: abi.ModelCall) -> ModelRequest:
        def read_tokens(tokens: abi.Tokens) -> tuple[Any, Any]:
            if not tokens.ids.data:
                return None, None
            return self.arrays.make_view(tokens.ids).long(), self.arrays.make_view(
                tokens.real
            ).clone()

        batch = call.tokens.ids.shape[2]
        order = torch.tensor(read_integers(call.order, batch)) if call.order else None
        tokens = (*read_tokens(call.tokens), *read_tokens(call.source))
        return ModelRequest(
            *tokens,
            bool(call.use_cache),
            call.past,
            order,
            bool(call.want_weights),
            call.capacity,
            call.variant,
            bool(call.use_eager),
        )

    def __call__(self, call_address: int, output_address: int) -> None:
        call = abi.ModelCall.from_address(call_address)
        request = self.make_request(call)
        output = abi.ModelOutput.from_address(output_address)
        live_arrays = self.live_arrays = []
        with ExitStack() as observers:
            if call.want_calls:
                observers.enter_context(self.recorder.record_calls())
            if call.isolate_layers and self.stack:
                observers.enter_context(self.stack.isolate_layers())
            result = self.runner.run_request(request)
        if call.want_calls:
            live_arrays.append(calls := self.recorder.make_call_array())
            output.calls, output.call_count = ctypes.addressof(calls), len(calls)
        if call.isolate_layers and self.stack:
            output.layer_outputs = target_callbacks.make_tensor_view(
                self.stack.stack_outputs(*request.ids.shape), live_arrays
            )
        output.out = target_callbacks.make_tensor_view(
            result.out[:, None] if result.out.ndim == 2 else result.out, live_arrays
        )
        if result.encoded is not None:
            output.encoded = target_callbacks.make_tensor_view(result.encoded, live_arrays)
        layers = (abi.Weights * len(result.weights))(
            *(
                abi.Weights(role, target_callbacks.make_tensor_view(layer, live_arrays))
                for role, layer in result.weights
            )
        )
        live_arrays.append(layers)
        output.weights, output.weights_count = ctypes.addressof(layers), len(layers)


def load_adapter(target: ModelTarget, context: LoadContext) -> Adapter:
    torch.set_num_threads(1)
    model, notes = target.model, target.notes
    runner = make_runner(model, target.attention)
    dtype = select_widest_dtype(runner, runner.takes | set(context.declaration.takes.split()))
    runner.probe_features()
    max_length = runner.max_length
    if not max_length and isinstance(runner, PlainModel):
        max_length = find_max_length(runner)
        notes += [f"accepts at most {max_length} tokens"] if max_length else []
    recorder = CallRecorder(runner)
    if recorder.probe_model(notes):
        runner.takes.add("attention_calls")
    stack = find_layer_stack(runner, notes)
    forward = ForwardCallback(runner, recorder, stack)
    parameter_count = (
        sum(p.numel() for p in model.parameters()) if isinstance(model, torch.nn.Module) else 0
    )
    return Adapter(
        target_callbacks.reject_kernel_call,
        takes=" ".join(sorted(runner.takes)),
        supports=f"dtype={dtype} {format_length_limit(max_length)}".strip(),
        unpassed_parameters=runner.unpassed_parameters,
        interpretations=notes,
        variants=runner.variants,
        declares=runner.declares,
        version=", ".join(filter(None, [runner.version, forward.arrays.version])),
        effort=0.1 if parameter_count > LARGE_PARAMETER_COUNT else 0.5,
        timeout=10 + parameter_count / LARGE_PARAMETER_COUNT,
        model=abi.Model(
            ctypes.sizeof(abi.Model),
            runner.vocabulary,
            runner.pad_id,
            abi.ModelForward(target_callbacks.make_target_callback(forward)),
            ctypes.addressof(stack.rules) if stack else None,
            len(stack.rules) if stack else 0,
        ),
    )
