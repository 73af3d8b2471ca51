"""The worker process of a Python backend. It registers one callback with the worker library."""

import ctypes
import importlib
import math
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn

from attncheck import abi, command, oracle
from attncheck.adapter import Adapter, InvalidOutputError, LoadError
from attncheck.arrays import Arrays, select_device
from attncheck.compilation import monitor
from attncheck.contract import Contract, parse_contract
from attncheck.declaration import get_declaration
from attncheck.library import load_worker_library
from attncheck.load_context import LoadContext
from attncheck.loading import find_target, format_exception
from attncheck.reproducer import add_reproducer

# One worker runs per core, so idle threads must not busy-wait.
THREAD_ENVIRONMENT = {
    "OMP_WAIT_POLICY": "PASSIVE",
    "KMP_BLOCKTIME": "0",
    "OPENBLAS_NUM_THREADS": "1",
}
COMPILING_TIMEOUT = 120
LARGE_CALL_ELEMENT_COUNT = 2**26
COMPILE_SECONDS_END = abi.Reply.compile_seconds.offset + abi.Reply.compile_seconds.size
UNCOMPILED_MESSAGE = "torch.compile failed, and suppress_errors would run the call uncompiled"


def encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace").replace(b"\0", b" ")


def encode_truncated_text(text: str, buffer_size: int) -> bytes:
    """Truncates at a character boundary, and leaves room for the terminator."""
    return encode_text(text)[: buffer_size - 1].decode(errors="ignore").encode()


def is_out_of_memory_on_large_call(error: BaseException, call: abi.Call) -> bool:
    """A correct kernel that materializes its scores cannot run the largest production shapes."""
    is_out_of_memory = (
        type(error).__name__ == "OutOfMemoryError"  # PyTorch
        or str(error).startswith("RESOURCE_EXHAUSTED: Out of memory")  # JAX
    )
    element_count = math.prod(call.q.shape[:3]) * (call.k.shape[2] + call.q.shape[3])
    repeated_key_count = math.prod(call.k.shape) * call.q.shape[1] // max(1, call.k.shape[1])
    return is_out_of_memory and element_count + repeated_key_count >= LARGE_CALL_ELEMENT_COUNT


def make_run_callback(adapter: Adapter, arrays: Arrays | None) -> Callable[[int, int, int], int]:
    def run_call(_context: int, call_address: int, reply_address: int) -> int:
        call = abi.Call.from_address(call_address)
        reply = abi.Reply.from_address(reply_address)
        status, message = abi.OK, ""
        monitor.begin_call()
        try:
            if arrays:
                arrays.begin_call(call)
            if path := adapter.run(call):
                reply.path = encode_truncated_text(path, abi.Reply.path.size)
            message = adapter.get_note(call)
        except NotImplementedError as error:
            status, message = abi.UNSUPPORTED, str(error).strip().partition("\n")[0]
        except InvalidOutputError as error:
            status, message = abi.ERROR, str(error)
        except BaseException as error:  # No exception may propagate into C++, including SystemExit.
            status, message = abi.ERROR, format_exception(error)
            if monitor.is_suppressed_error(error):
                status, message = abi.UNSUPPORTED, UNCOMPILED_MESSAGE
            elif is_out_of_memory_on_large_call(error, call):
                status, message = abi.UNSUPPORTED, "the device has too little memory for this call"
        try:
            if arrays:
                arrays.end_call()
        except Exception as error:
            status, message = abi.FATAL, message if status == abi.ERROR else format_exception(error)
        if status != abi.UNSUPPORTED and (tuning_text := adapter.get_tuning_text()):
            message = f"{message}\ncalled with {tuning_text}".lstrip()
        if message:
            reply.message = encode_truncated_text(message, abi.Reply.message.size)
        compile_seconds = monitor.end_call()
        if reply.size >= COMPILE_SECONDS_END:
            reply.compile_seconds = compile_seconds
        return status

    return run_call


@dataclass(frozen=True)
class WorkerArguments:
    kind: str
    target_name: str
    device: str
    mode: str = "default"  # "shapes" with --shapes, or "eager" to disable torch.compile
    passes: str = "all"  # "forward" if the run has no backward pass or dropout
    contract_text: str = ""


def get_device(kind: str, device: str, contract: Contract | None) -> str:
    if contract and kind == "auto" and device == "cpu":
        return contract.interface.get("device", device)
    return device


def import_kind(kind: str, has_contract: bool) -> ModuleType:
    """Returns the module of `kind`, and prepares this process to import the user's code."""
    del sys.argv[1:]  # The user's module may parse sys.argv on import.
    command.in_worker = True
    oracle.is_disabled = has_contract
    monitor.install_hooks()
    return importlib.import_module(f"attncheck.kinds.{kind}")


# The targets that a fork server imported before it forked this process.
preloaded_targets: dict[str, tuple[ModuleType, Any]] = {}


def load_backend(
    kind: str,
    target_name: str,
    device: str,
    compiles: bool,
    contract: Contract | None = None,
    is_forward_only: bool = False,
) -> abi.Backend:
    device = get_device(kind, device, contract)
    loader = import_kind(kind, contract is not None)
    if device != "cpu":
        if getattr(loader, "IS_CPU_ONLY", False):
            raise LoadError(f"--device {device}: {kind}: targets are checked on the CPU only")
        select_device(device)
    find_kind_target = getattr(loader, "find_target", find_target)
    module, target = preloaded_targets.get(target_name) or find_kind_target(target_name)
    declaration = contract.make_declaration() if contract else get_declaration(target)
    context = LoadContext(device, module, declaration, contract, is_forward_only)
    with monitor.suspend_compilation():
        adapter: Adapter = loader.load_adapter(target, context)
    declaration, arrays = context.declaration, context.arrays
    versions = [declaration.version, adapter.version, arrays.version if arrays else ""]
    versions.append(f"Python {platform.python_version()}")
    takes = f"{arrays.takes if arrays else ''} {adapter.takes} {declaration.takes}"
    supports = f"{arrays.supports if arrays else ''} {adapter.supports} {declaration.supports}"
    # Workers that share a device would be serialized by it.
    worker_limit = "" if context.device == "cpu" else "workers=1"
    declares = f"{worker_limit} {adapter.declares} {declaration.declares}"
    if contract:
        takes, supports, declares = contract.takes, contract.supports, contract.declares
    run_callback = add_reproducer(
        make_run_callback(adapter, arrays), module, target_name, target, declares
    )
    return abi.Backend(
        size=ctypes.sizeof(abi.Backend),
        abi_version=abi.ABI_VERSION,
        version=encode_text(
            "; ".join([", ".join(filter(None, versions)), *adapter.interpretations])
        ),
        takes=encode_text(takes),
        supports=encode_text(supports),
        declares=encode_text(declares),
        variants=encode_text(adapter.variants),
        effort=declaration.effort or adapter.effort,
        timeout=declaration.timeout or (COMPILING_TIMEOUT if compiles else adapter.timeout),
        run=abi.BackendRun(run_callback),
        mask_builder=adapter.mask_builder and ctypes.addressof(adapter.mask_builder),
        model=adapter.model and ctypes.addressof(adapter.model),
        unpassed_parameters=encode_text(" ".join(adapter.unpassed_parameters)),
        copies=adapter.copies | (arrays.copies if arrays else 0),
        interface=encode_text("".join(f"{k}={v}\n" for k, v in adapter.interface.items())),
    )


def main(argument_list: list[str]) -> NoReturn:
    arguments = WorkerArguments(*argument_list)
    for name, value in THREAD_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    library = load_worker_library()
    try:
        contract = parse_contract(arguments.contract_text) if arguments.contract_text else None
        backend = load_backend(
            arguments.kind,
            arguments.target_name,
            arguments.device,
            arguments.mode == "shapes",
            contract,
            arguments.passes == "forward",
        )
        if arguments.mode == "eager":
            monitor.disable_compilation()
    except LoadError as error:
        os._exit(library.attncheck_worker_refuse(encode_text(str(error))))
    except Exception as error:
        os._exit(
            library.attncheck_worker_refuse(
                encode_text(f"in {sys.executable}: {format_exception(error)}")
            )
        )
    os._exit(library.attncheck_worker_serve(ctypes.byref(backend)))
