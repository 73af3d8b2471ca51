"""Tests of quantized inputs, latent attention, lists of keys and rotary embeddings in Python."""

import sys
from pathlib import Path

import pytest

from attncheck.contract import Contract
from attncheck.declaration import get_declaration
from attncheck.kinds import auto
from attncheck.load_context import LoadContext

sys.path.append(str(Path(__file__).parent / "test_kernels"))
import serving_kernels as kernels

FA2 = "stand_ins/release_2.py:flash_attn_with_kvcache"
FA3 = "stand_ins/flash_attn_interface.py:flash_attn_func"
MLA_DECODE = "stand_ins/flash_mla.py:flash_mla_with_kvcache"
MLA_SPARSE = "stand_ins/flash_mla.py:flash_mla_sparse_fwd"
QUANTIZED = ("scales_for_tensor", "int8_scales_for_token", "full_fp8")
# For each fault: the cases that have its feature, and the targets that it affects.
FAULTS = {
    "descale": ("quantized=1", [FA3, *(f"serving_kernels.py:{name}" for name in QUANTIZED)]),
    "qv": ("latent=qv", [FA3]),
    "rotary": ("rotary!=none", [FA2]),
    "indices": ("sparse=indices", [MLA_DECODE, MLA_SPARSE, "serving_kernels.py:top_k"]),
}
OPTIONS = ("--property", "matches-oracle", "--cases", "25", "--no-shrink")


def load_adapter(name, contract=None):
    target = getattr(kernels, name)
    context = LoadContext("cpu", kernels, get_declaration(target), contract, is_forward_only=True)
    return auto.load_adapter(target, context)


@pytest.mark.parametrize(
    ("name", "takes", "interface"),
    [
        ("scales_for_tensor", "e4m3 e5m2 int8 tensor_descale", "descale=float"),
        ("int8_scales_for_token", "int8 token_descale", "descale=token required_format=int8"),
        ("full_fp8", "e4m3 fp8_q head_descale", "descale=batch_head"),
        ("top_k", "indices groups", "indices_layout=bhld"),
    ],
)
def test_serving_arguments_are_inferred_and_survive_a_contract(name, takes, interface):
    adapter = load_adapter(name)
    assert set(takes.split()) <= set(adapter.takes.split()) and not adapter.unpassed_parameters
    assert {tuple(line.split("=")) for line in interface.split()} <= adapter.interface.items()
    settings = {key: value for key, value in adapter.interface.items() if key != "limits"}
    restored = load_adapter(name, Contract(adapter.takes, adapter.supports, "", settings))
    assert type(restored.run) is type(adapter.run)


def test_parameters_that_are_never_read_are_reported_as_unpassed():
    adapter = load_adapter("unused_parameters")
    assert adapter.unpassed_parameters == ["qv", "k_descale", "v_descale"]
    assert not {"qv", "e4m3"} & set(adapter.takes.split())


@pytest.mark.parametrize("fault", FAULTS)
def test_correct_kernels_pass_and_faulty_ones_fail(fault, check, monkeypatch):
    where, targets = FAULTS[fault]
    run = check(*targets, *OPTIONS, "--where", where)
    assert run.status == 0 and all(f"PASS {target}:" in run.text for target in targets), run.text
    monkeypatch.setenv("ATTNCHECK_TEST_FAULT", fault)
    run = check(*targets, *OPTIONS, "--where", where)
    assert all(f"FAIL {target}:" in run.text for target in targets), run.text


def test_py_passes_the_tensors_of_the_header(check):
    where = "quantized=1|latent=qv|sparse=blocks"
    run = check("py:serving_kernels.py:spec_arguments", *OPTIONS, "--where", where)
    assert run.status == 0 and run.count_cases("passed") > 20, run.text
