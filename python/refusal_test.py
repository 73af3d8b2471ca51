"""Tests of how an exception from compiled code is classified."""

import importlib.util
import os
import subprocess
import sysconfig

import pytest
import torch

from attncheck.refusal import is_deliberate_refusal

SOURCE = """
#include <Python.h>
static PyObject* raise_error(PyObject* self, PyObject* message) {
  PyErr_SetObject(PyExc_RuntimeError, message);
  return NULL;
}
static PyMethodDef methods[] = {{"raise_error", raise_error, METH_O, ""}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "extension", "", -1, methods};
PyMODINIT_FUNC PyInit_extension(void) { return PyModule_Create(&definition); }
"""


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    path = tmp_path_factory.mktemp("extension") / "extension.so"
    options = ["-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-o", path, "-xc", "-"]
    subprocess.run([os.environ.get("CC", "cc"), *options], input=SOURCE, text=True, check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))


def is_refused(function):
    with pytest.raises(RuntimeError) as raised:
        function()
    return is_deliberate_refusal(raised.value)


@pytest.mark.parametrize(
    ("message", "is_refusal"),
    [
        ("head_dim must be 64 or 128", True),
        ("Expected q.is_contiguous() to be true, but got false.", True),
        ("This build does not support softcap.", True),
        ("shape '[2, 64]' is invalid for input of size 100", False),
        ("CUDA error: operation not supported", False),
    ],
)
def test_only_a_requirement_of_an_extension_is_a_refusal(extension, message, is_refusal):
    raise_error = extension.raise_error
    assert is_refused(lambda: extension.raise_error(message)) == is_refusal
    assert is_refused(lambda: raise_error(message)) == is_refusal


def test_a_requirement_of_a_custom_operator_is_a_refusal(extension):
    library = torch.library.Library("attncheck_test", "DEF")
    library.define("refuse(str message) -> ()")
    library.impl("refuse", extension.raise_error, "CompositeImplicitAutograd")
    assert is_refused(lambda: torch.ops.attncheck_test.refuse("head_dim must be 64"))


@pytest.mark.parametrize("bmm", [torch.bmm, torch.ops.aten.bmm, torch.ops.aten.bmm.default])
def test_a_requirement_of_pytorch_is_an_accident(bmm):
    assert not is_refused(lambda: bmm(torch.ones(2), torch.ones(2)))
