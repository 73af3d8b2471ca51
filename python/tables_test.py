"""The exported tables agree with the ctypes structs, and the adapters derive their keywords."""

import ctypes

import pytest

from attncheck import abi, tables
from attncheck.arrays import DeviceArrays
from attncheck.kinds import py


def test_tensor_table_has_a_row_for_each_tensor_and_pointer_of_a_call():
    members = {
        name: (getattr(abi.Call, name).offset, member_type is ctypes.c_void_p)
        for name, member_type in abi.Call._fields_
        if member_type in (abi.Tensor, ctypes.c_void_p)
    }
    rows = tables.list_tensors() + tables.list_backward_tensors() + tables.list_serving_tensors()
    assert {info.name: (info.offset, info.is_array) for info in rows} == members


def test_every_axis_of_the_tensor_table_has_a_size():
    for info in tables.list_tensors():
        assert len(tables.compute_array_shape(abi.Call(), info)) == len(info.shape)


def test_dtype_codes_match_the_header_and_an_unknown_dtype_raises():
    for info in tables.list_dtypes():
        assert getattr(abi, info.name.upper()) == info.code
    with pytest.raises(KeyError, match="unknown dtype"):
        tables.get_dtype_info(0)


def test_py_keywords_are_grouped_by_capability():
    assert py.INPUT_GROUPS["kv_lens"] == ["kv_end"]
    assert py.INPUT_GROUPS["paged"] == ["page_table", "kv_end"]
    assert py.INPUT_GROUPS["append"] == ["k_new", "v_new", "kv_end"]


def test_device_arrays_exclude_the_far_layout_of_each_tensor():
    arrays = DeviceArrays("cpu")
    names = ("q", "k", "v", "mask", "dout")
    assert arrays.supports == " ".join(f"{name}_layout!=far" for name in names)
    assert arrays.output_supports == "out_layout!=far"
