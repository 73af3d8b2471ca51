"""Exports host buffers through DLPack, each as one axis of elements that the suite still owns.

The importer applies the shape and strides. That keeps a buffer's gaps and canaries inside the
array's storage, and gives a misaligned tensor a storage offset, which older PyTorch releases
do not derive from `byte_offset`.
"""

import ctypes
from typing import Any

from attncheck import dlpack_abi

UINT8 = 0x10801  # a DLDataType, packed as attncheck_tensor.dtype is

# Private prototypes, since other packages set the argument types of those in ctypes.pythonapi.
_make_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_allocate_zeroed = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)


class CapsuleFactory:
    """Makes capsules for one dtype. Each must be imported before the next is made.

    NumPy and PyTorch copy the address and the shape on import, and afterwards read only `device`
    and `deleter`, so one managed tensor serves every capsule. It is never freed, because a kernel
    may keep an array until the interpreter exits. Its deleter is NULL.
    """

    def __init__(self, dtype: int, is_versioned: bool = False) -> None:
        struct = dlpack_abi.DLManagedTensorVersioned if is_versioned else dlpack_abi.DLManagedTensor
        self._name = b"dltensor_versioned" if is_versioned else b"dltensor"
        self._address = _allocate_zeroed(1, ctypes.sizeof(struct))
        managed = struct.from_address(self._address)
        if is_versioned:
            managed.version.major = dlpack_abi.DLPACK_MAJOR_VERSION
        self._element_count = ctypes.c_int64()
        self._stride = ctypes.c_int64(1)
        tensor = self._tensor = managed.dl_tensor
        tensor.device.device_type = dlpack_abi.kDLCPU
        tensor.ndim = 1
        tensor.dtype = dlpack_abi.DLDataType(dtype & 0xFF, dtype >> 8 & 0xFF, dtype >> 16)
        tensor.shape = ctypes.addressof(self._element_count)
        tensor.strides = ctypes.addressof(self._stride)

    def make_capsule(self, address: int, element_count: int) -> Any:
        self._tensor.data = address
        self._element_count.value = element_count
        return _make_capsule(self._address, self._name, None)


class ByteRange:
    """Writable bytes at `address`, for numpy.from_dlpack() or numpy.asarray()."""

    _legacy_factory = CapsuleFactory(UINT8)
    _versioned_factory = CapsuleFactory(UINT8, is_versioned=True)

    def __init__(self, address: int, byte_count: int) -> None:
        self._address = address
        self._byte_count = byte_count

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: Any) -> Any:
        is_versioned = max_version is not None and max_version[0] >= dlpack_abi.DLPACK_MAJOR_VERSION
        factory = self._versioned_factory if is_versioned else self._legacy_factory
        return factory.make_capsule(self._address, self._byte_count)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_abi.kDLCPU, 0

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self._address, False)
        return {"version": 3, "typestr": "|u1", "shape": (self._byte_count,), "data": data}
