"""Tests of the library presets. Those that need a GPU run on the stand-ins in test_kernels."""

import functools
import sys

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import attncheck
from attncheck import abi
from attncheck.adapter import LoadError
from attncheck.contract import Contract
from attncheck.kinds import auto
from attncheck.load_context import LoadContext
from attncheck.probing import Probe, ProbeRequest

# For each stand-in: a fault that it can have.
FAULTS = {
    "release_2.py:flash_attn_func": "window",
    "release_4.py:flash_attn_func": "lse",
    "flash_attn_interface.py:flash_attn_func": "lse",
    "vllm_flash_attn.py:flash_attn_varlen_func": "lse",
    "vllm_triton.py:unified_attention": "window",
    "torch_varlen.py:varlen_attn": "lse",
    "flashinfer.py:single_prefill_with_kv_cache": "lse",
    "flashinfer.py:single_decode_with_kv_cache": "window",
    "flashinfer.py:BatchPrefillWithPagedKVCacheWrapper": "window",
    "flashinfer.py:BatchDecodeWithPagedKVCacheWrapper": "lse",
    "xformers_ops.py:memory_efficient_attention": "groups",
}
ONLY_ORACLE = ("--property", "matches-oracle")
FAULT_CONSTRAINTS = {"window": "with_window=1", "lse": "lse=1", "groups": "group>1"}


def load_adapter(target, contract=None):
    context = LoadContext("cpu", sys.modules[__name__], attncheck.backend(), contract)
    return auto.load_adapter(target, context), context


def test_every_stand_in_passes(check):
    run = check(*(f"stand_ins/{name}" for name in FAULTS), *ONLY_ORACLE, "--cases", "60")
    assert run.status == 0, run.text
    assert all(f"PASS stand_ins/{name}:" in run.text for name in FAULTS)
    for path in ("fa_version=3", "fa_version=4", "flash_attn_varlen_func seqused"):
        assert path in run.text
    assert "does not support tanh softcapping" in run.text


@pytest.mark.parametrize("fault", FAULT_CONSTRAINTS)
def test_every_stand_in_fails_with_a_fault(fault, check, monkeypatch):
    monkeypatch.setenv("ATTNCHECK_TEST_FAULT", fault)
    targets = [f"stand_ins/{name}" for name in FAULTS if FAULTS[name] == fault]
    run = check(
        *targets, *ONLY_ORACLE, "--no-shrink", "--cases", "40", "--where", FAULT_CONSTRAINTS[fault]
    )
    assert run.status == 1 and all(f"FAIL {target}:" in run.text for target in targets)


# For each stand-in with a backward pass: whether it has dropout.
TRAINABLE = {
    "stand_ins/release_2.py:flash_attn_func": True,
    "stand_ins/release_4.py:flash_attn_func": False,
    "stand_ins/flash_attn_interface.py:flash_attn_func": False,
    "stand_ins/torch_varlen.py:varlen_attn": False,
    "stand_ins/xformers_ops.py:memory_efficient_attention": True,
}


def test_stand_ins_fail_with_a_fault_in_training(check, monkeypatch):
    monkeypatch.setenv("ATTNCHECK_TEST_FAULT", "training")
    options = ("--no-shrink", "--cases", "6", "--property")
    run = check(*TRAINABLE, *options, "gradients-match")
    assert all("dk[" in report["failures"][0]["message"] for report in run.reports.values())
    run = check(*filter(TRAINABLE.get, TRAINABLE), *options, "dropout-matches")
    assert run.text.count("FAIL stand_ins") == 2 and "keeps are multiplied by 1" in run.text


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gets_masks_through_its_hooks():
    adapter, context = load_adapter(flex_attention)
    assert adapter.interface["kind"] == "library" and adapter.copies == abi.COPIES_OUTPUT
    assert {"softcap", "bool_mask", "additive_mask", "lse"} <= set(adapter.takes.split())
    probe = Probe(adapter.run, context.arrays, "")
    assert all(probe.is_request_honored(ProbeRequest(mask=value)) for value in (False, -2.0))

    @functools.wraps(flex_attention)
    def ignore_block_mask(*inputs, block_mask=None, **options):
        return flex_attention(*inputs, **options)

    adapter, context = load_adapter(ignore_block_mask)
    assert not Probe(adapter.run, context.arrays, "").is_request_honored(ProbeRequest(mask=False))


def test_a_contract_for_a_library_rejects_another_signature():
    with pytest.raises(LoadError, match="kind is library"):
        load_adapter(torch.add, Contract(interface={"kind": "library"}))
