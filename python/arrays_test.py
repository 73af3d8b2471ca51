"""Arrays that are imported through DLPack alias the suite's buffers, in every layout."""

import ctypes
import gc
import mmap

import numpy as np
import pytest
import torch

from attncheck import abi
from attncheck.arrays import DeviceArrays, NumpyArrays, TorchArrays
from attncheck.dlpack import ByteRange
from attncheck.tables import (
    get_dtype_info,
    list_dtypes,
)

DTYPE_NAMES = {info.code: info.array_library_name for info in list_dtypes()}
MAP_NORESERVE = 0x4000  # The mmap module has it from Python 3.13.
SHAPE = (1, 2, 3, 4)
STRIDES = {
    "contiguous": (24, 12, 4, 1),
    "transposed": (7, 1, 2, 9),
    "broadcast": (0, 0, 5, 0),
    "far": (0, 2**32 + 8, 4, 1),
}


def allocate_tensor(dtype, shape, strides, offset=0):
    """Returns a zeroed mapping, and a tensor that starts `offset` elements into it."""
    element_count = offset + 2 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    size = element_count * get_dtype_info(dtype).byte_count
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE)
    storage = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    data = storage + offset * get_dtype_info(dtype).byte_count
    return mapping, abi.Tensor(data, dtype, 4, shape, strides, storage, size)


def get_address_and_strides(array):
    if isinstance(array, torch.Tensor):
        return array.data_ptr(), array.stride()
    return array.ctypes.data, tuple(stride // array.itemsize for stride in array.strides)


@pytest.fixture(params=["numpy", "numpy with read-only imports", "torch"])
def arrays(request, monkeypatch):
    def import_read_only_array(source):
        return np.broadcast_to(np.asarray(source), source.__array_interface__["shape"])

    if "read-only" in request.param:
        monkeypatch.setattr(np, "from_dlpack", import_read_only_array)
    return TorchArrays() if request.param == "torch" else NumpyArrays()


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("layout", STRIDES)
@pytest.mark.parametrize("dtype", DTYPE_NAMES, ids=DTYPE_NAMES.values())
def test_view_is_writable_and_keeps_address_dtype_and_strides(arrays, dtype, layout, offset):
    if isinstance(arrays, NumpyArrays) and not hasattr(np, DTYPE_NAMES[dtype]):
        pytest.importorskip("ml_dtypes")
    strides = STRIDES[layout]
    mapping, tensor = allocate_tensor(dtype, SHAPE, strides, offset)
    view = arrays.make_view(tensor)
    assert tuple(view.shape) == SHAPE
    assert str(view.dtype).removeprefix("torch.") == DTYPE_NAMES[dtype]
    assert get_address_and_strides(view) == (tensor.data, strides)
    view[0, 1, 2, 3] = 1
    size = get_dtype_info(dtype).byte_count
    start = (offset + strides[1] + 2 * strides[2] + 3 * strides[3]) * size
    assert any(mapping[start : start + size]) and not any(mapping[start + size :])


def test_empty_tensor_keeps_its_shape(arrays):
    _mapping, tensor = allocate_tensor(abi.F32, SHAPE, STRIDES["contiguous"])
    tensor.shape[2] = tensor.storage_bytes = 0
    assert tuple(arrays.make_view(tensor).shape) == (1, 2, 0, 4)
    assert tuple(DeviceArrays("cpu").make_view(tensor).shape) == (1, 2, 0, 4)


def test_view_is_unchanged_by_a_later_import(arrays):
    _first_mapping, first = allocate_tensor(abi.F32, SHAPE, STRIDES["contiguous"])
    _second_mapping, second = allocate_tensor(abi.F32, (1, 1, 1, 2), (2, 2, 2, 1))
    view = arrays.make_view(first)
    arrays.make_view(second)[...] = 5
    gc.collect()
    assert get_address_and_strides(view)[0] == first.data
    assert tuple(view.shape) == SHAPE and not view.any()


def test_misaligned_tensor_has_a_storage_offset_and_storage_for_its_canaries():
    _mapping, tensor = allocate_tensor(abi.F16, SHAPE, STRIDES["contiguous"], offset=3)
    view = TorchArrays().make_view(tensor)
    assert view.storage_offset() == 3
    assert view.untyped_storage().nbytes() == tensor.storage_bytes


@pytest.mark.parametrize(
    ("max_version", "name"), [(None, "dltensor"), ((1, 0), "dltensor_versioned")]
)
def test_capsule_is_versioned_only_if_the_importer_supports_it(max_version, name):
    buffer = ctypes.create_string_buffer(b"abc")
    source = ByteRange(ctypes.addressof(buffer), 3)
    assert f'"{name}"' in repr(source.__dlpack__(max_version=max_version))
    assert np.from_dlpack(source).tobytes() == b"abc"
