"""Exposes a call's buffers as NumPy or PyTorch arrays, with the same memory and strides."""

import contextlib
import ctypes
import math
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attncheck.abi import COPIES_INPUTS, COPIES_TO_GPU, E4M3, E5M2, E8M0, I8, Call, Tensor
from attncheck.adapter import InvalidOutputError, LoadError
from attncheck.dlpack import ByteRange, CapsuleFactory
from attncheck.tables import (
    compute_array_shape,
    get_dtype_info,
    get_tensor_info,
    list_backward_tensors,
    list_dtypes,
    list_float_dtypes,
    list_tensors,
)

# attncheck_tensor. One unpack is faster than reading each member through ctypes.
_TENSOR_LAYOUT = struct.Struct("PIi4q4qPN")


def read_integers(address: int, count: int) -> list[int]:
    return memoryview(ctypes.string_at(address, 4 * count)).cast("i").tolist()


class Arrays(ABC):
    """Array operations for one library and device."""

    version = ""  # the library's name and version
    takes = ""  # appended to the adapter's `takes`
    supports = ""  # excludes cases that the library cannot represent
    output_supports = ""  # additional constraints if the kernel writes `out`
    copies = 0  # bits of attncheck_backend.copies
    _dtypes: dict[int, Any]
    _substitutes: dict[bytes, Any] | None = None  # keyed by the bytes of an attncheck_tensor

    def make_view(self, tensor: Tensor) -> Any:
        """Returns a view of `tensor` with `tensor.rank` dimensions."""
        if self._substitutes and (key := bytes(tensor)) in self._substitutes:
            return self._substitutes[key]
        return self._import_tensor(tensor)

    @contextlib.contextmanager
    def substitute_views(self, leaves: Sequence[tuple[Tensor, Any]]) -> Iterator[None]:
        """Within a training step, make_view() returns `leaves`, and caches no other view."""
        self._substitutes = {bytes(tensor): leaf for tensor, leaf in leaves}
        try:
            yield
        finally:
            self._substitutes = None

    @abstractmethod
    def _import_tensor(self, tensor: Tensor) -> Any: ...

    @abstractmethod
    def is_traceable(self) -> bool:
        """Returns whether a library is loaded that can differentiate a function of these arrays."""

    @abstractmethod
    def make_generator(self, seed: int) -> Any:
        """Returns the library's random generator, or its key."""

    @abstractmethod
    def convert_result(self, result: Any) -> Any:
        """Converts `result` to this library's array type. Returns None if it is not an array."""

    @abstractmethod
    def make_filled_array(self, shape: tuple[int, ...], value: float, dtype: int) -> Any:
        """Returns a new array that holds `value` in every element."""

    @abstractmethod
    def copy_with_broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        """Returns a contiguous copy of `array`, broadcast to `shape`."""

    @abstractmethod
    def convert_dtype(self, array: Any, dtype: int) -> Any:
        """Returns `array` converted to `dtype`."""

    @abstractmethod
    def permute_axes(self, array: Any, order: Sequence[int]) -> Any:
        """Returns a view whose axis `i` is axis `order[i]` of `array`."""

    @abstractmethod
    def stack_arrays(self, arrays: Sequence[Any]) -> Any:
        """Joins `arrays` along a new first axis."""

    @abstractmethod
    def is_contiguous(self, array: Any) -> bool:
        """Returns whether `array` is dense in row-major order."""

    @abstractmethod
    def is_native_array(self, value: Any) -> bool:
        """Returns whether `value` has the array type that this library's functions return."""

    @abstractmethod
    def make_int32_array(self, values: Sequence[int]) -> Any:
        """Returns a new array with one axis."""

    @abstractmethod
    def shares_address(self, first: Any, second: Any) -> bool:
        """Returns whether two arrays start at the same address."""

    def make_contiguous(self, array: Any) -> Any:
        return array if self.is_contiguous(array) else self.copy_with_broadcast(array, array.shape)

    def convert_argument(self, value: Any) -> Any:
        """Converts a view to the array type that the kernel takes. Other values are unchanged."""
        return value

    def _register_dtypes(self, find_dtype: Callable[[str], Any]) -> None:
        """Excludes from `supports` each dtype for whose name `find_dtype` returns None."""
        found = {info.code: find_dtype(info.array_library_name) for info in list_dtypes()}
        self._dtypes = {code: dtype for code, dtype in found.items() if dtype is not None}
        fields = dict.fromkeys(info.dtype_field for info in list_tensors() if info.dtype_field)
        missing = [info.name for info in list_float_dtypes() if info.code not in self._dtypes]
        self.supports = " ".join(f"{field}!={name}" for name in missing for field in fields)

    def has_dtype(self, code: int) -> bool:
        return code in self._dtypes

    def get_library_dtype(self, code: int) -> Any:
        return self._dtypes[code]

    def begin_call(self, call: Call) -> None:  # noqa: B027
        """Prepares the library for `call`."""

    def end_call(self) -> None:  # noqa: B027
        """Runs after every call, even a failed one. An exception here is fatal to the worker."""

    def make_array_view(self, call: Call, name: str) -> Any:
        """Returns a view of the array that member `name` of `call` points to, or None if NULL."""
        return self.make_view(self.describe_array(call, name)) if getattr(call, name) else None

    def describe_array(self, call: Call, name: str) -> Tensor:
        address, info = getattr(call, name), get_tensor_info(name)
        dtype, shape = get_dtype_info(info.dtype or ""), compute_array_shape(call, info)
        sizes = (1, 1, 1, *shape)[-4:]
        strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(4))
        byte_count = math.prod(shape) * dtype.byte_count
        return Tensor(address, dtype.code, len(shape), sizes, strides, address, byte_count)

    def make_output_view(self, tensor: Tensor) -> Any:
        """Like make_view(), for a tensor that only store_result() writes."""
        return self.make_view(tensor)

    def store_result(self, result: Any, destination: Any, name: str = "the output") -> None:
        """Copies `result` into `destination`, an output view. Raises InvalidOutputError."""
        array = self.convert_result(result)
        if array is None:
            raise InvalidOutputError(f"{name} is a {type(result).__name__}, not an array")
        if array.shape != destination.shape:
            raise InvalidOutputError(
                f"{name} has the wrong shape\ngot {tuple(array.shape)}, "
                f"expected {tuple(destination.shape)}"
            )
        if array.dtype != destination.dtype:
            raise InvalidOutputError(
                f"{name} has the wrong dtype\ngot {array.dtype}, expected {destination.dtype}"
            )
        self._copy_array(array, destination)

    def _copy_array(self, array: Any, destination: Any) -> None:
        destination[...] = array


def select_numpy_importer(numpy: Any) -> Callable[[ByteRange], Any]:
    """Kernels write `out` and caches, but from_dlpack() is read-only in 1.x and early 2.x."""
    sample = ctypes.c_char()
    from_dlpack = getattr(numpy, "from_dlpack", None)
    is_writable = (
        from_dlpack and from_dlpack(ByteRange(ctypes.addressof(sample), 1)).flags.writeable
    )
    importer: Callable[[ByteRange], Any] = numpy.from_dlpack if is_writable else numpy.asarray
    return importer


class NumpyArrays(Arrays):
    def __init__(self) -> None:
        import numpy

        self._numpy = numpy
        numpy.seterr(all="ignore")  # Generated cases overflow or contain NaN by design.
        self.version = f"NumPy {numpy.__version__}"
        self._import_bytes = select_numpy_importer(numpy)
        self._register_dtypes(self._find_dtype)

    def _find_dtype(self, name: str) -> Any:
        with contextlib.suppress(TypeError):
            return self._numpy.dtype(name)
        with contextlib.suppress(ImportError, AttributeError):
            import ml_dtypes

            return self._numpy.dtype(getattr(ml_dtypes, name))
        return None

    def is_traceable(self) -> bool:
        return "jax" in sys.modules

    def make_generator(self, seed: int) -> Any:
        return self._numpy.random.default_rng(seed)

    def _get_namespace(self, *arrays: Any) -> Any:
        """In a training step, the leaves are JAX tracers."""
        is_traced = not all(isinstance(array, self._numpy.ndarray) for array in arrays)
        return sys.modules["jax.numpy"] if is_traced else self._numpy

    def _import_tensor(self, tensor: Tensor) -> Any:
        dtype = self._dtypes[tensor.dtype]
        first_axis = 4 - tensor.rank
        strides = [stride * dtype.itemsize for stride in tensor.stride[first_axis:]]
        # As bytes, since NumPy's DLPack importer has no bfloat16.
        byte_count = tensor.storage + tensor.storage_bytes - tensor.data
        buffer = self._import_bytes(ByteRange(tensor.data, byte_count))
        return self._numpy.ndarray(tensor.shape[first_axis:], dtype, buffer, 0, strides)

    def convert_result(self, result: Any) -> Any:
        if hasattr(result, "__array__"):
            return self._numpy.asarray(result)
        return self._numpy.from_dlpack(result) if hasattr(result, "__dlpack__") else None

    def make_filled_array(self, shape: tuple[int, ...], value: float, dtype: int) -> Any:
        return self._numpy.full(shape, value, self._dtypes[dtype])

    def copy_with_broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return self._get_namespace(array).broadcast_to(array, shape).copy()

    def convert_dtype(self, array: Any, dtype: int) -> Any:
        return array.astype(self._dtypes[dtype])

    def permute_axes(self, array: Any, order: Sequence[int]) -> Any:
        return array.transpose(order)

    def stack_arrays(self, arrays: Sequence[Any]) -> Any:
        return self._get_namespace(*arrays).stack(arrays)

    def is_contiguous(self, array: Any) -> bool:
        return not isinstance(array, self._numpy.ndarray) or bool(array.flags.c_contiguous)

    def shares_address(self, first: Any, second: Any) -> bool:
        return bool(first.ctypes.data == second.ctypes.data)

    def is_native_array(self, value: Any) -> bool:
        return isinstance(value, self._numpy.ndarray)

    def make_int32_array(self, values: Sequence[int]) -> Any:
        return self._numpy.array(values, self._numpy.int32)


class JaxArrays(NumpyArrays):
    """Builds arguments with NumPy, and copies each to a JAX array for the call."""

    copies = COPIES_INPUTS

    def __init__(self) -> None:
        import jax

        self._jax = jax
        super().__init__()
        self.version = f"JAX {jax.__version__}"
        if jax.default_backend() != "cpu":
            self.copies |= COPIES_TO_GPU

    def _find_dtype(self, name: str) -> Any:
        # Unless jax_enable_x64 is set, JAX silently converts float64 to float32.
        is_truncated = name == "float64" and not self._jax.config.jax_enable_x64
        return None if is_truncated else super()._find_dtype(name)

    def is_native_array(self, value: Any) -> bool:
        return isinstance(value, self._jax.Array)

    def make_generator(self, seed: int) -> Any:
        return self._jax.random.PRNGKey(seed)

    def convert_argument(self, value: Any) -> Any:
        is_array = isinstance(value, self._numpy.ndarray)
        return self._jax.device_put(value.copy()) if is_array else value


class TorchArrays(Arrays):
    takes = "threads"
    _STORAGE_ALIGNMENT = 64
    _MAX_CACHED_VIEWS = 64

    def __init__(self) -> None:
        import torch

        self.torch: Any = torch
        self.device = torch.device("cpu")
        self.version = f"PyTorch {torch.__version__}"
        self._register_dtypes(lambda name: getattr(torch, name, None))
        self._capsule_factories = {code: CapsuleFactory(code) for code in self._dtypes}
        self._threads = 0
        self._views: dict[tuple[int, int, int], Any] = {}
        torch.set_grad_enabled(False)

    def begin_call(self, call: Call) -> None:
        if call.threads != self._threads:
            self._threads = call.threads
            self.torch.set_num_threads(call.threads)

    def is_traceable(self) -> bool:
        return True

    def make_generator(self, seed: int) -> Any:
        return self.torch.Generator(self.device).manual_seed(seed)

    def _import_tensor(self, tensor: Tensor) -> Any:
        members = _TENSOR_LAYOUT.unpack(tensor)
        data, code, rank, storage = members[0], members[1], members[2], members[11]
        shape, strides, end = members[7 - rank : 7], members[11 - rank : 11], storage + members[12]
        dtype = self._dtypes[code]
        if data == end:
            return self.torch.empty(shape, dtype=dtype)
        # Reuse the tensor object, as a caller that updates a static cache or mask in place does.
        cache_key = (data, end, code)
        is_cached = self._substitutes is None  # A new version would invalidate a pending graph.
        view = self._views.get(cache_key) if is_cached else None
        if view is not None and view.shape == shape and view.stride() == strides:
            self.torch.autograd.graph.increment_version(view)
            return view
        # PyTorch aligns every storage, so a tensor that is not aligned has a storage offset.
        start = max(storage, data - data % self._STORAGE_ALIGNMENT)
        itemsize = dtype.itemsize
        flat = self._import_buffer(start, (end - start) // itemsize, code)
        view = flat.as_strided(shape, strides, (data - start) // itemsize)
        if not is_cached:
            return view.detach()
        if len(self._views) == self._MAX_CACHED_VIEWS:
            self._views.clear()
        self._views[cache_key] = view
        return view

    def _import_buffer(self, address: int, element_count: int, dtype: int) -> Any:
        if dtype in (E4M3, E5M2, E8M0):  # Most releases have no DLPack import for these.
            return self._import_buffer(address, element_count, I8).view(self._dtypes[dtype])
        capsule = self._capsule_factories[dtype].make_capsule(address, element_count)
        return self.torch.from_dlpack(capsule)

    def convert_result(self, result: Any) -> Any:
        if isinstance(result, self.torch.Tensor):
            return result
        return self.torch.from_dlpack(result) if hasattr(result, "__dlpack__") else None

    def make_filled_array(self, shape: tuple[int, ...], value: float, dtype: int) -> Any:
        return self.torch.full(shape, value, dtype=self._dtypes[dtype], device=self.device)

    def copy_with_broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.expand(shape).contiguous()

    def convert_dtype(self, array: Any, dtype: int) -> Any:
        return array.to(self._dtypes[dtype])

    def permute_axes(self, array: Any, order: Sequence[int]) -> Any:
        return array.permute(*order)

    def stack_arrays(self, arrays: Sequence[Any]) -> Any:
        return self.torch.stack(list(arrays))

    def is_contiguous(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def shares_address(self, first: Any, second: Any) -> bool:
        return bool(first.data_ptr() == second.data_ptr())

    def is_native_array(self, value: Any) -> bool:
        return isinstance(value, self.torch.Tensor)

    def make_int32_array(self, values: Sequence[int]) -> Any:
        return self.torch.tensor(values, dtype=self.torch.int32, device=self.device)

    def _copy_array(self, array: Any, destination: Any) -> None:
        destination.copy_(array)


class DeviceArrays(TorchArrays):
    """Copies each input's whole buffer to the device, and back after the call.

    The copy includes gaps and canaries, so strides and alignment are preserved and out-of-bounds
    writes are detected.
    """

    takes = ""
    copies = COPIES_INPUTS | COPIES_TO_GPU
    _ALIGNMENT = 256

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = self.torch.device(device)
        self._copies: list[tuple[Any, Any]] = []
        # The `far` layout spans more memory than a device has.
        limits = {"input": self.supports.split(), "output": []}
        gradients = [info for info in list_backward_tensors() if info.role == "output_gradient"]
        for info in (*list_tensors(), *gradients):
            if info.layout_field:
                role = "output" if info.role == "output" else "input"
                limits[role].append(f"{info.layout_field}!=far")
        self.supports = " ".join(limits["input"])
        self.output_supports = " ".join(limits["output"])

    def begin_call(self, call: Call) -> None:
        super().begin_call(call)
        if self.device.index is not None:  # An earlier call may have selected another device.
            self.torch.cuda.set_device(self.device.index)

    def _import_tensor(self, tensor: Tensor) -> Any:
        torch = self.torch
        dtype = self._dtypes[tensor.dtype]
        first_axis = 4 - tensor.rank
        if tensor.storage_bytes == 0:
            return torch.empty(tensor.shape[first_axis:], dtype=dtype, device=self.device)
        itemsize = dtype.itemsize
        host = self._import_buffer(tensor.storage, tensor.storage_bytes // itemsize, tensor.dtype)
        padding = tensor.storage % self._ALIGNMENT // itemsize
        copy = torch.empty(padding + len(host), dtype=dtype, device=self.device)
        self._copies.append((host, copy[padding:].copy_(host)))
        offset = padding + (tensor.data - tensor.storage) // itemsize
        view = copy.as_strided(tensor.shape[first_axis:], tensor.stride[first_axis:], offset)
        return view.detach()

    def make_output_view(self, tensor: Tensor) -> Any:
        return super()._import_tensor(tensor)

    def end_call(self) -> None:
        copies, self._copies = self._copies, []
        for host, copy in copies:
            host.copy_(copy)


def select_device(device: str) -> None:
    """Makes `device` current, so that the user's code allocates and launches on it."""
    import torch

    index = torch.device(device).index
    if torch.cuda.device_count() <= (index or 0):
        raise LoadError(f"--device {device}: PyTorch {torch.__version__} finds no such device")
    if index is not None:
        torch.cuda.set_device(index)


def make_torch_arrays(device: str) -> TorchArrays:
    return TorchArrays() if device == "cpu" else DeviceArrays(device)
