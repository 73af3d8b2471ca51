"""Records the attention calls inside a model, for the checks to compare with the oracle."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from attncheck import abi
from attncheck.models import AttentionFunction, ModelRunner
from attncheck.monitoring.call_reader import CallReader, UncheckableCallError
from attncheck.monitoring.sdpa_patch import SDPA_NAME, SdpaPatch
from attncheck.oracle import OracleCall, make_oracle_call

PROBE_LENGTH = 5
MAX_FILL = -65504  # A mask value at or below this hides its key.


@dataclass
class RecordedCall:
    name: bytes
    arguments: dict[str, Any]
    oracle_call: OracleCall


def merge_masks(arguments: dict[str, Any]) -> None:
    """Leaves one mask in `arguments`, with -inf in place of a finite fill."""
    if "bias" in arguments:
        bias = arguments.pop("bias")
        is_visible = (bias > MAX_FILL) & arguments.pop("mask", True)
        arguments["bias"] = torch.where(is_visible, bias, -torch.inf)


class CallRecorder:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._functions = runner.list_attention_functions()
        self._sdpa_patch = SdpaPatch()
        self._calls: list[RecordedCall] = []

    def _make_recording_function(self, function: Any, name: str) -> Callable[..., Any]:
        reader = CallReader(function, "sdpa" if name == SDPA_NAME else "transformers")

        def call_and_record(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            with contextlib.suppress(UncheckableCallError, TypeError, ValueError):
                call = reader.read_call(args, kwargs)
                arguments = call.make_arguments(reader.interpretations[0], result)
                merge_masks(arguments)
                # The model may overwrite its cache or the output before they are compared.
                copies = {k: v.clone() if torch.is_tensor(v) else v for k, v in arguments.items()}
                if not call.has_dropout():
                    self._calls.append(
                        RecordedCall(name.encode(), copies, make_oracle_call(copies))
                    )
            return result

        return call_and_record

    @contextlib.contextmanager
    def _patch_function(self, function: AttentionFunction) -> Iterator[None]:
        original = function.namespace[function.name]
        function.namespace[function.name] = self._make_recording_function(original, function.name)
        try:
            yield
        finally:
            function.namespace[function.name] = original

    @contextlib.contextmanager
    def record_calls(self) -> Iterator[None]:
        self._calls = []
        with contextlib.ExitStack() as patches:
            self._sdpa_patch.install_wrapper(
                lambda sdpa: self._make_recording_function(sdpa, SDPA_NAME)
            )
            patches.callback(self._sdpa_patch.remove_wrapper)
            for function in self._functions:
                patches.enter_context(self._patch_function(function))
            yield

    def make_call_array(self) -> Any:
        for recorded in self._calls:
            if recorded.oracle_call.bias.data:
                recorded.oracle_call.call.mask = recorded.oracle_call.bias
        # Attention functions of transformers compute their softmax in float32.
        calls = [
            abi.AttentionCall(
                ctypes.addressof(c.oracle_call.call), c.name, c.name != SDPA_NAME.encode()
            )
            for c in self._calls
        ]
        return (abi.AttentionCall * len(calls))(*calls)

    def _has_nonstandard_call(self) -> bool:
        for recorded in self._calls:
            rounded = {
                name: value.float() if getattr(value, "dtype", None) == torch.float64 else value
                for name, value in recorded.arguments.items()
            }
            mismatch = make_oracle_call(rounded).find_mismatch("", diagnoses=False)
            if mismatch and mismatch.is_failure:
                return True
        return False

    def probe_model(self, notes: list[str]) -> bool:
        """Returns whether the model makes attention calls that the spec describes."""
        request = self._runner.make_request(PROBE_LENGTH)
        request.ids = (request.ids + torch.arange(PROBE_LENGTH)) % self._runner.vocabulary
        with contextlib.suppress(Exception):  # The checks reproduce and report the exception.
            with self.record_calls():
                self._runner.run_request(request)
            if any(f.defines_model for f in self._functions) and self._has_nonstandard_call():
                notes.append(
                    "its eager attention is not the spec's, so it is not compared with the oracle"
                )
                return False
        return bool(self._calls)
