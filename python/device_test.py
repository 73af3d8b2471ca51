"""Tests --device with host memory substituted for device memory."""

import sys

import pytest
import torch

from attncheck import abi, arrays, worker
from attncheck.declaration import Declaration
from attncheck.kinds import py
from attncheck.load_context import LoadContext
from attncheck.probing import Probe, ProbeRequest

RECORDS_DEVICE = """
import torch
torch.cuda.set_device("import")
def run_attention(q, k, v): return v
"""


def test_device_is_current_before_the_import_and_in_each_call(monkeypatch, tmp_path):
    selections = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", selections.append)
    (tmp_path / "records_device.py").write_text(RECORDS_DEVICE)
    backend = worker.load_backend(
        "py", f"{tmp_path}/records_device.py:run_attention", "cuda:2", compiles=False
    )
    assert selections[:2] == [2, "import"] and set(selections[2:]) <= {2}  # Probes select it too.
    assert backend.copies == abi.COPIES_INPUTS | abi.COPIES_OUTPUT | abi.COPIES_TO_GPU
    selections.clear()
    arrays.DeviceArrays("cuda:2").begin_call(abi.Call(threads=1))
    assert selections == [2]


def test_out_buffer_is_copied_back_and_excludes_the_far_layout(monkeypatch):
    def run_attention(q: torch.Tensor, k, v, out):
        out.copy_(torch.nn.functional.scaled_dot_product_attention(q, k, v))

    monkeypatch.setattr("attncheck.load_context.make_torch_arrays", arrays.DeviceArrays)
    context = LoadContext("cpu", sys.modules[__name__], Declaration())
    adapter = py.load_adapter(run_attention, context)
    assert "out_layout!=far" in adapter.supports and adapter.copies == 0
    assert Probe(adapter.run, context.arrays, "").is_request_honored(ProbeRequest(has_scores=True))


@pytest.mark.parametrize("backend", ["mask:unused.py:build", "model:unused.py:Model"])
def test_cpu_only_kind_rejects_the_device_option(check, backend):
    run = check(backend, "--device", "cuda", "--expect", "decoder")
    assert run.status == 2 and "on the CPU only" in run.text
