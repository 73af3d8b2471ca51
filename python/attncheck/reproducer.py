"""Writes a script that repeats one call of the kernel, and checks it, without attncheck.

`attncheck replay` creates the directory in DIRECTORY_VARIABLE before it starts the worker that runs
the shrunk call. If no script can express the call, the command writes a generic one.
"""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from attncheck import abi
from attncheck.library import load_worker_library
from attncheck.oracle import is_tensor

DIRECTORY_VARIABLE = "ATTNCHECK_REPRODUCER_DIRECTORY"
DECLARATIONS_VARIABLE = "ATTNCHECK_REPRODUCER_DECLARATIONS"
SUITE_AXES = "bhld"
# Strides are kept unless the tensor then spans more than this many times its own elements.
MAX_SPAN_RATIO = 64
CHECK_FUNCTION = """

def check(name, result):
    result, expected, bound = {conversion}, t[f"expected_{{name}}"], t[f"{{name}}_bound"]
    is_wrong = (bound < float("inf")) & ~(abs(result - expected) <= bound)
    assert not is_wrong.any(), f"{{name}} is {{result[is_wrong]}}, not {{expected[is_wrong]}}"

"""

RunCallback = Callable[[int, int, int], int]
_active_writer: "ReproducerWriter | None" = None


def record_interface(kernel: Any) -> None:
    """Names the BoundKernel that is about to make a call."""
    if _active_writer:
        _active_writer.kernel = kernel


def call_kernel(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls the function under test. Every adapter does so through this function."""
    if _active_writer:
        _active_writer.record_arguments(function, args, kwargs)
    result = function(*args, **kwargs)
    if _active_writer:
        _active_writer.record_result(result)
    return result


def copy_array(array: Any) -> Any:
    if not is_tensor(array):
        return sys.modules["numpy"].array(array)
    span = 1 + sum(
        (size - 1) * stride for size, stride in zip(array.shape, array.stride(), strict=True)
    )
    if array.numel() == 0 or span > MAX_SPAN_RATIO * array.numel():
        return array.detach().contiguous().clone()
    storage = array.detach().as_strided([span], [1]).clone()
    return storage.as_strided(array.shape, array.stride()).requires_grad_(array.requires_grad)


def format_import(
    module: ModuleType, target_name: str, target: Any, function: Any
) -> tuple[str, str]:
    """Returns the statements that import `function`, and the expression that names it."""
    name = target_name.rpartition(":")[2] if target is not module else function.__name__
    module_name = module.__name__.removesuffix("_under_check")
    statements = f"from {module_name} import {name.partition('.')[0]}"
    if ".py" in target_name:
        root = Path(str(module.__file__)).parents[module_name.count(".")]
        statements = f"sys.path.insert(0, {str(root)!r})\n{statements}"
    compile(statements, "", "exec")  # A file's name need not be an identifier.
    if function is target or target is module:
        return statements, name
    if isinstance(target, type) and isinstance(function, target):
        return statements, f"{name}()"
    # An entry point of a module, or the `apply` of an autograd function.
    if getattr(target, function.__name__) != function:
        raise ValueError("an adapter wraps the target")
    return statements, f"{name}.{function.__name__}"


class ReproducerWriter:
    def __init__(
        self,
        directory: Path,
        module: ModuleType,
        target_name: str,
        target: Any,
        declares: str,
    ) -> None:
        self._directory = directory
        self._origin = (module, target_name, target)
        self.kernel: Any = None  # the BoundKernel that makes the call
        self._declares = f"{declares} {os.environ.get(DECLARATIONS_VARIABLE, '')}"
        self._imports = ""
        self._lines: list[str] = []
        self._arrays: dict[str, Any] = {}
        self._shapes: dict[str, Any] = {}  # of the results, in the kernel's own layout
        self._is_torch = False

    @contextlib.contextmanager
    def _update_script(self) -> Iterator[None]:
        """Writes the files afterwards. They are removed if the call cannot be expressed."""
        try:
            yield
            self._write_files()
        except Exception:
            self._lines = []
            for path in self._directory.glob("reproducer.*"):
                path.unlink()

    def _write_files(self) -> None:
        if not self._lines:
            raise ValueError("no call was recorded")
        if self._is_torch:
            sys.modules["torch"].save(self._arrays, self._directory / "reproducer.pt")
            library, conversion = "torch", "result.detach().double().cpu()"
            load = 'torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)'
        else:
            if any(array.dtype.kind not in "biuf" for array in self._arrays.values()):
                raise ValueError("a .npz file cannot hold this dtype")
            sys.modules["numpy"].savez(self._directory / "reproducer.npz", **self._arrays)
            library, conversion = "numpy", 'numpy.asarray(result, "float64")'
            load = 'dict(numpy.load(Path(__file__).with_suffix(".npz")))'
        has_check = any(line.startswith("check(") for line in self._lines)
        script = f"import sys\nfrom pathlib import Path\n\nimport {library}\n\n"
        script += f"{self._imports}\n\nt = {load}\n"
        script += CHECK_FUNCTION.format(conversion=conversion) + "\n" if has_check else ""
        (self._directory / "reproducer.py").write_text(script + "\n".join(self._lines) + "\n")

    def _format_argument(self, name: str, value: Any) -> str:
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            self._arrays[name] = copy_array(value)
            is_jax = type(value).__module__.startswith("jax")
            self._imports += (
                "\nimport jax.numpy" if is_jax and "import jax" not in self._imports else ""
            )
            return f'jax.numpy.asarray(t["{name}"])' if is_jax else f't["{name}"]'
        if repr(value).startswith("<") or "namespace(" in repr(value):
            raise ValueError(f"{name} has no literal")
        return repr(value)

    def record_arguments(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        with self._update_script():
            self._imports, expression = format_import(*self._origin, function)
            self._is_torch = any(map(is_tensor, (*args, *kwargs.values())))
            self._arrays = {}
            names = [*"qkv", *(f"argument_{index}" for index in range(3, len(args)))]
            arguments = [
                self._format_argument(name, value) for name, value in zip(names, args, strict=False)
            ]
            arguments += [
                f"{name}={self._format_argument(name, value)}" for name, value in kwargs.items()
            ]
            self._lines = [f"out = {expression}({', '.join(arguments)})"]
            self._shapes = {
                f"d{name}": self._arrays[name].shape for name in "qkv" if name in self._arrays
            }
            if name := self.kernel.names.get("out"):
                self._lines.append(f'out = t["{name}"]')
                self._shapes["out"] = self._arrays[name].shape

    def record_result(self, result: Any) -> None:
        if "out" in self._shapes or not self._lines:
            return
        with self._update_script():
            if isinstance(result, tuple | list):
                index = int(re.sub(r"\D", "", self.kernel.settings.get("result", "")) or 0)
                self._lines[-1] += f"[{index}]"
                result = result[index]
            self._shapes["out"] = result.shape

    def _convert_layout(self, array: Any, name: str) -> Any:
        """Returns `array`, which has the suite's axes, in the kernel's layout for result `name`."""
        kernel = self.kernel
        layouts = {"dq": kernel.layout, "dk": kernel.k_layout, "dv": kernel.kv_layout}
        layout = layouts.get(name, kernel.out_layout).axes
        axes = [axis for axis in SUITE_AXES if axis not in layout] + [
            axis for axis in layout if axis in SUITE_AXES
        ]
        converted = (
            array.transpose([SUITE_AXES.index(axis) for axis in axes])
            .reshape(self._shapes[name])
            .copy()
        )
        return sys.modules["torch"].from_numpy(converted) if self._is_torch else converted

    def _add_expected_results(self, call: abi.Call, names: list[str]) -> None:
        import numpy

        from attncheck.target_callbacks import make_tensor_view

        buffers: dict[str, list[Any]] = {name: [] for name in names}
        calls = [
            abi.Call(q=call.q, k=call.k, q_offsets=call.q_offsets, kv_offsets=call.kv_offsets)
            for _ in range(2)
        ]
        for name in names:
            for destination in calls:
                setattr(
                    destination,
                    name,
                    make_tensor_view(numpy.zeros(tuple(getattr(call, name).shape)), buffers[name]),
                )
        reply = abi.Reply()
        arguments = (
            ctypes.byref(call),
            ctypes.byref(abi.Tensor()),
            self._declares.encode(),
            ctypes.byref(reply),
        )
        if load_worker_library().attncheck_write_expected(*arguments, *map(ctypes.byref, calls)):
            raise ValueError(reply.message)
        for name, (values, bounds) in buffers.items():
            self._arrays[f"expected_{name}"] = self._convert_layout(values, name)
            self._arrays[f"{name}_bound"] = self._convert_layout(bounds, name)

    def _record_backward_pass(self, call: abi.Call) -> None:
        import numpy

        from attncheck.tables import get_dtype_info

        if not self._is_torch or call.dlse.data:
            raise ValueError("only PyTorch's backward pass from the output has a script")
        torch = sys.modules["torch"]
        dout = call.dout
        dtype = getattr(torch, get_dtype_info(dout.dtype).array_library_name)
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(dout.shape, dout.stride, strict=True)
        )
        memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(dout.data)
        values = torch.frombuffer(memory, dtype=dtype).as_strided(
            tuple(dout.shape), tuple(dout.stride)
        )
        self._arrays["dout"] = self._convert_layout(numpy.asarray(values.double()), "out").to(
            self._arrays["q"].device, dtype
        )
        names = [name for name in ("dq", "dk", "dv") if getattr(call, name).data]
        self._add_expected_results(call, names)
        self._lines += [
            'out.backward(t["dout"])',
            *(f'check("{name}", t["{name[1]}"].grad)' for name in names),
        ]

    def run_and_record(
        self, run_callback: RunCallback, context: int, call_address: int, reply_address: int
    ) -> int:
        global _active_writer
        call = abi.Call.from_address(call_address)
        if call.is_backward:
            with self._update_script():
                self._record_backward_pass(call)
            return run_callback(context, call_address, reply_address)
        _active_writer = self
        try:
            status = run_callback(context, call_address, reply_address)
        finally:
            _active_writer = None
        if status == abi.OK:
            with self._update_script():
                self._add_expected_results(call, ["out"])
                self._lines += ['check("out", out)'] if self._lines else []
        return status


def add_reproducer(
    run_callback: RunCallback,
    module: ModuleType,
    target_name: str,
    target: Any,
    declares: str,
) -> RunCallback:
    """Returns a callback that also writes the script, if `attncheck replay` has requested one."""
    directory = os.environ.get(DIRECTORY_VARIABLE, "")
    if not os.path.isdir(directory):
        return run_callback
    writer = ReproducerWriter(Path(directory), module, target_name, target, declares)
    return partial(writer.run_and_record, run_callback)
