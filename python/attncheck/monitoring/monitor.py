"""attncheck.monitor(): checks sampled attention calls of a running program."""

import contextlib
import functools
import math
import os
import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import Any

from attncheck.declaration import get_declaration
from attncheck.monitoring.call_reader import (
    Arguments,
    CallReader,
    FunctionCall,
    UncheckableCallError,
    get_output,
    is_plain_array,
    replace_arguments,
)
from attncheck.monitoring.checker import CallChecker, Failure
from attncheck.monitoring.sdpa_patch import SDPA_NAME, SdpaPatch
from attncheck.oracle import NonFiniteInputError, is_tensor, make_oracle_call, validate_declarations

SDPA_TARGET = f"sdpa:torch.nn.functional:{SDPA_NAME}"
NON_FINITE_INPUT = "an input is not finite, so the fault lies before the attention call"


class MonitorWarning(UserWarning):
    """A monitored call failed, or could not be checked."""


class MonitorError(AssertionError):
    """A monitored call failed, and the monitor has raises=True."""


def is_finite(array: Any) -> bool:
    """May also return False if the elements are large, which costs only an additional check."""
    if not is_tensor(array):
        return bool((abs(array) < math.inf).all())
    torch = sys.modules["torch"]
    return math.isfinite(
        array.detach().sum(dtype=torch.float32 if array.dtype == torch.float16 else None).item()
    )


def needs_gradients(inputs: list[Any]) -> bool:
    return all(is_tensor(x) and is_plain_array(x) for x in inputs) and any(
        x.requires_grad for x in inputs
    )


def is_tracing() -> bool:
    """Returns whether PyTorch is recording a graph, in which values cannot be read."""
    torch = sys.modules.get("torch")
    if not torch:
        return False
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def format_target(function: Any) -> str:
    """Returns the name under which `attncheck replay` loads `function`, as far as it is known."""
    name = getattr(function, "__qualname__", "<")
    if getattr(function, "__name__", "") == SDPA_NAME and getattr(
        function, "__module__", ""
    ).startswith("torch"):
        return SDPA_TARGET
    if "<" in name or isinstance(function, MethodType):
        return "TARGET"
    module = function.__module__
    location = getattr(sys.modules.get(module), "__file__", None) if "." not in module else None
    return f"{location or module}:{name}"


def get_autocast_dtype(q: Any, out: Any) -> Any:
    """Returns the dtype to which autocast has converted the inputs inside the call, or None."""
    is_converted = (
        is_tensor(q)
        and is_tensor(out)
        and q.device.type != "meta"
        and sys.modules["torch"].is_autocast_enabled(q.device.type)
    )
    return out.dtype if is_converted else None


class Monitor:
    """The result of attncheck.monitor(). docs/saved-tensors.md describes its attributes."""

    def __init__(self, function: Callable[..., Any] | None, options: dict[str, Any]) -> None:
        if function is not None:
            functools.update_wrapper(self, function, updated=())
        self.call_count = 0
        self.checked_count = 0
        self.backward_checked_count = 0
        self.unchecked: Counter[str] = Counter()
        self.failure: str | None = None
        self.path = Path(options["path"] or f"attncheck-call-{os.getpid()}.safetensors").absolute()
        self._function: Any = function
        self._options = options
        self._patch = None if function is not None else SdpaPatch()
        self._reader = CallReader(function, "" if function is not None else "sdpa")
        interpretations = self._reader.interpretations
        for name in ("layout", "bottom_right"):
            if options[name] is not None:
                changes = {name: options[name]} | (
                    {"kv_layout": options[name]} if name == "layout" else {}
                )
                interpretations = [
                    replace(interpretation, **changes) for interpretation in interpretations
                ]
        self._checker = CallChecker(
            interpretations, f"{get_declaration(function).declares} {options['declares']}"
        )

    def __repr__(self) -> str:
        outcome = "failed" if self.failure else "no failure"
        reasons = "".join(
            f"; {count} unchecked: {reason}" for reason, count in self.unchecked.items()
        )
        return (
            f"<Monitor: {outcome}; of {self.call_count} calls, {self.checked_count} forward and "
            f"{self.backward_checked_count} backward passes were checked{reasons}>"
        )

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and hasattr(self._function, "__get__")
        return MethodType(self, instance) if is_method else self

    def __enter__(self) -> "Monitor":
        if not self._patch:
            raise TypeError("a monitor with a function is called, not entered")

        def watch_function(function: Callable[..., Any]) -> Callable[..., Any]:
            self._function = function
            return self._run_call

        self._patch.install_wrapper(watch_function)
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        assert self._patch
        self._patch.remove_wrapper()
        if error_type is None and self.call_count == 0:
            self._warn(
                f"no call of {SDPA_NAME} was seen outside compiled code, so nothing was checked"
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._patch:
            return Monitor(args[0], self._options)  # used as a decorator
        return self._run_call(*args, **kwargs)

    def _warn(self, message: str) -> None:
        # A backward hook has no line of the user's to name.
        warnings.warn_explicit(message, MonitorWarning, "attncheck.monitor", 0)

    def _record_unchecked_call(self, reason: str) -> None:
        self.unchecked[reason] += 1
        if self.unchecked[reason] == 1:
            self._warn(f"a call was not checked: {reason}")

    @contextlib.contextmanager
    def _record_errors(self) -> Iterator[None]:
        """An error of the monitor must not end the monitored program."""
        try:
            yield
        except (MonitorError, MonitorWarning):
            raise
        except NonFiniteInputError:
            self._record_unchecked_call(NON_FINITE_INPUT)
        except Exception as error:
            self._record_unchecked_call(str(error).partition("\n")[0] or type(error).__name__)

    def _is_sampled(self, index: int) -> bool:
        # The offset within each block advances. A fixed one would always select the same layers.
        block, offset = divmod(index, self._options["every"])
        return bool(offset == block % self._options["every"])

    def _run_call(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() or self.failure:
            return self._function(*args, **kwargs)
        index = self.call_count
        self.call_count += 1
        is_sampled = self._is_sampled(index)
        torch = sys.modules.get("torch")
        call = None
        if torch and torch.is_grad_enabled():
            with contextlib.suppress(UncheckableCallError):
                call = self._reader.read_call(args, kwargs)
        is_training = call is not None and needs_gradients([call.values[role] for role in "qkv"])
        if call and is_training:
            from attncheck.monitoring.gradient_hooks import alias_inputs

            aliases = alias_inputs({role: call.values[role] for role in "qkv"})
            args, kwargs = replace_arguments(call, args, kwargs, aliases)
        result = self._function(*args, **kwargs)
        with self._record_errors():
            # Reading a tensor subclass may start a collective operation.
            is_suspect = is_plain_array(get_output(result)) and not is_finite(get_output(result))
            if is_sampled or is_suspect:
                self._check_pass(index, args, kwargs, result, {}, is_suspect)
            if call and is_training and getattr(get_output(result), "requires_grad", False):
                self._observe_gradients(index, call, args, kwargs, aliases, get_output(result))
        return result

    def _observe_gradients(
        self,
        index: int,
        call: FunctionCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        aliases: dict[str, Any],
        out: Any,
    ) -> None:
        from attncheck.monitoring.gradient_hooks import GradientObserver

        # The hooks must not keep the inputs alive.
        args, kwargs = replace_arguments(call, args, kwargs, dict.fromkeys("qkv"))
        call = replace(call, values={})
        is_sampled = self._is_sampled(index)
        device_type, autocast_dtype = out.device.type, get_autocast_dtype(aliases["q"], out)

        def check_gradients(tensors: dict[str, Any], gradients: Arguments) -> None:
            with self._record_errors():
                is_suspect = not all(
                    is_finite(g) for name, g in gradients.items() if name != "dout"
                )
                # Loss scaling overflows by design.
                if (
                    self.failure
                    or not (is_sampled or is_suspect)
                    or not is_finite(gradients["dout"])
                ):
                    return
                inputs = {role: tensors[role] for role in "qkv"}
                if any(tensor is None for tensor in inputs.values()):
                    raise UncheckableCallError(
                        "a gradient is not finite, but the inputs were released; use every=1"
                    )
                with sys.modules["torch"].autocast(
                    device_type, autocast_dtype, autocast_dtype is not None
                ):
                    self._check_pass(
                        index,
                        *replace_arguments(call, args, kwargs, inputs),
                        tensors.get("out"),
                        gradients,
                        is_suspect,
                    )

        GradientObserver(aliases, out, is_sampled, check_gradients)

    def _repeat_call(
        self,
        call: FunctionCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        gradients: Arguments,
    ) -> tuple[Any, Arguments]:
        """Repeats the call without dropout. Returns its output, and the same set of gradients."""
        changes: dict[str, Any] = {"dropout": 0.0} if call.has_dropout() else {}
        q = call.values["q"]
        if not is_tensor(q):
            raise UncheckableCallError("the call has dropout")
        torch = sys.modules["torch"]
        changes |= {r: call.values[r].detach().requires_grad_(f"d{r}" in gradients) for r in "qkv"}
        args, kwargs = replace_arguments(call, args, kwargs, changes)
        devices = [] if q.device.type == "cpu" else [q.device]
        with (
            torch.random.fork_rng(devices, device_type=q.device.type),
            torch.set_grad_enabled(bool(gradients)),
        ):
            out = get_output(self._function(*args, **kwargs))
            roles = [role for role in "qkv" if f"d{role}" in gradients]
            if roles and call.has_dropout():
                repeated = torch.autograd.grad(out, [changes[r] for r in roles], gradients["dout"])
                gradients = gradients | {f"d{r}": g for r, g in zip(roles, repeated, strict=True)}
        return out, gradients

    def _check_pass(
        self,
        index: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        gradients: Arguments,
        is_suspect: bool,
    ) -> None:
        call = self._reader.read_call(args, kwargs)
        if call.has_dropout() or (gradients and result is None):
            result, gradients = self._repeat_call(call, args, kwargs, gradients)
        if dtype := get_autocast_dtype(call.values["q"], get_output(result)):
            for values in (call.values, gradients := dict(gradients)):
                for name in values.keys() & {"q", "k", "v", "mask", "dq", "dk", "dv"}:
                    if values[name].is_floating_point():
                        values[name] = values[name].detach().to(dtype)
        failure = self._checker.check_call(call, result, gradients, is_suspect)
        if gradients:
            self.backward_checked_count += 1
        else:
            self.checked_count += 1
        if failure:
            self._report_failure(
                f"the {'backward' if gradients else 'forward'} pass of call {index}", failure
            )
        elif is_suspect and call.has_dropout():
            raise UncheckableCallError(
                "a result is not finite with dropout, and is correct without it"
            )

    def _report_failure(self, subject: str, failure: Failure) -> None:
        self.failure = f"{subject} is wrong: {failure.message}"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            make_oracle_call(failure.arguments).save_call(self.path)
            command = ["attncheck", "replay", format_target(self._function), str(self.path)]
            command += [f"--declare={entry}" for entry in self._options["declares"].split()]
            self.failure += f"\nreplay: {shlex.join(command)}"
        except (OSError, ValueError) as error:
            self.failure += f"\nthe call was not saved: {error}"
        if self._options["raises"]:
            raise MonitorError(self.failure)
        self._warn(self.failure)


def monitor(
    function: Callable[..., Any] | None = None,
    every: int = 100,
    *,
    path: str | os.PathLike[str] | None = None,
    declares: str = "",
    raises: bool = False,
    layout: str | None = None,
    bottom_right: bool | None = None,
) -> Monitor:
    """Returns a wrapper of `function` that checks one call in `every`, and any non-finite result.

    Without `function`, it is a context manager that watches scaled_dot_product_attention, or a
    decorator. The first failing call is saved at `path`, and reported with a MonitorWarning, or
    with a MonitorError if `raises` is set. `declares` holds the kernel's conventions. `layout`,
    such as "blhd", and `bottom_right` are inferred from the first results unless they are given.
    """
    if function is not None and not callable(function):
        raise TypeError(f"function must be callable, not {function!r}; pass every=N by keyword")
    if type(every) is not int or every < 1:
        raise ValueError(f"every must be a positive integer, not {every!r}")
    if layout is not None and not (
        layout.endswith("d") and set(layout) <= set("bhld") and len(set(layout)) == len(layout)
    ):
        raise ValueError(
            f"layout must list axes from b, h and l, and then d, as in 'blhd'; got {layout!r}"
        )
    validate_declarations(declares)
    options = {
        "every": every,
        "path": path,
        "declares": declares,
        "raises": raises,
        "layout": layout,
        "bottom_right": bottom_right,
    }
    return Monitor(function, options)
