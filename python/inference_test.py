"""Tests of targets that have no kind."""

import functools
import math
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attncheck
from attncheck import command
from attncheck.adapter import LoadError
from attncheck.binding.refusals import RefusalClassifier
from attncheck.contract import Contract
from attncheck.declaration import get_declaration
from attncheck.inference.limits import fit_constraints
from attncheck.kinds import auto
from attncheck.load_context import LoadContext
from attncheck.probing import Probe, ProbeRequest

sys.path.append(str(Path(__file__).parent / "test_kernels"))
import styled_kernels
import unusual_kernels

# For each kernel: lines of its interface, and a fault that it can have.
STYLES = {
    "position_major": ("library=torch layout=blhd align=bottom_right", "groups"),
    "tiled": ("layout=bhld align=top_left result=tuple[0] lse=tuple[1] lse_base=2", "rescale"),
    "SelfAttention": ("always_causal=yes limits=q_len=kv_len", "diagonal"),
    "single_head_numpy": ("library=numpy layout=ld mask_axes=qk result_dtype=wider", "scale"),
    "batched_with_weights": ("layout=bld mask_polarity=true_hidden weights=tuple[1]", "mask"),
    "merged_heads": ("layout=bl(hd) key_padding_mask_axes=bk", "mask"),
    "packed_qkv": ("layout=bl3hd qkv_parameter=qkv", "diagonal"),
    "varlen": ("packed=yes layout=lhd align=bottom_right", "groups"),
    "shared_offsets": ("packed=yes offsets_parameter=cu_seqlens", "diagonal"),
    "paged_decode": ("paged=yes layout=bhd kv_layout=blhd", "pages"),
    "output_buffer": ("layout=lhd kv_layout=lh(2d) window_meaning=left+1", "scale"),
    "eager_attention_forward": ("out_layout=blhd mask_polarity=none mask_additive=yes", "groups"),
    "AutogradAttention": ("mask_required=yes mask_axes=bk", "mask"),
}
UNUSUAL_STYLES = {
    "fills_buffers": ("layout=blhd lse=buffer lse_layout=blh", "diagonal"),
    "returns_dictionary": ("result=dict[context] lse=dict[lse] weights=dict[probs]", "mask"),
    "returns_dataclass": ("result=dict[hidden_states] q_lens_parameter=q_lens", "scale"),
    "csr_prefill": ("kv_layout=b2lhd page_offsets_parameter=kv_indptr packed=yes", "pages"),
    "token_pool_decode": ("layout=bhd paged=yes page_indices_parameter=kv_indices", "groups"),
    "numpy_with_statistics": ("layout=ld result=tuple[2]", "scale"),
}
MODULES = dict.fromkeys(STYLES, styled_kernels) | dict.fromkeys(UNUSUAL_STYLES, unusual_kernels)
TARGETS = {name: f"{module.__name__}.py:{name}" for name, module in MODULES.items()}
STYLES |= UNUSUAL_STYLES
SHORT_RUN = ("--cases", "12", "--forward-only")


def load_adapter(target, contract=None):
    context = LoadContext("cpu", sys.modules[__name__], get_declaration(target), contract)
    return auto.load_adapter(target, context)


def list_lines(adapter):
    return {f"{key}={value}" for key, value in adapter.interface.items()}


@pytest.mark.parametrize("name", STYLES)
def test_interface_is_inferred_and_survives_a_contract(name):
    adapter = load_adapter(getattr(MODULES[name], name))
    assert set(STYLES[name][0].split()) <= list_lines(adapter)
    interface = {key: value for key, value in adapter.interface.items() if key != "limits"}
    contract = Contract(adapter.takes, adapter.supports, adapter.declares, interface)
    restored = load_adapter(getattr(MODULES[name], name), contract)
    assert isinstance(restored.run, RefusalClassifier)
    assert restored.unpassed_parameters == adapter.unpassed_parameters


def test_a_fault_does_not_change_the_layout(monkeypatch):
    def infer_layouts():
        names = [name for name in STYLES if name not in UNUSUAL_STYLES]
        interfaces = [load_adapter(getattr(styled_kernels, name)).interface for name in names]
        return [{k: v for k, v in interface.items() if "layout" in k} for interface in interfaces]

    expected = infer_layouts()
    for fault in ("scale", "mask", "diagonal", "groups", "tail", "rescale"):
        monkeypatch.setattr(styled_kernels, "FAULT", fault)
        assert infer_layouts() == expected, fault


def test_every_style_passes(check):
    run = check(*TARGETS.values(), *SHORT_RUN)
    assert run.status == 0, run.text
    assert all(f"PASS {TARGETS[name]}:" in run.text for name in STYLES)


def test_every_differentiable_style_passes_in_training(check):
    run = check(*TARGETS.values(), "--cases", "8", "--property", "matches-oracle,gradients-match")
    assert run.status == 0, run.text
    assert run.text.count("scope forward and backward") == 13


@pytest.mark.parametrize("fault", sorted({fault for _, fault in STYLES.values()} | {"tail"}))
def test_every_style_fails_with_a_fault(fault, check, monkeypatch):
    monkeypatch.setenv("ATTNCHECK_TEST_FAULT", fault)
    names = [name for name in STYLES if STYLES[name][1] == fault] or ["tiled"]
    run = check(*(TARGETS[name] for name in names), *SHORT_RUN, "--no-shrink")
    assert run.status == 1
    assert all(f"FAIL {TARGETS[name]}:" in run.text for name in names)


def test_assertions_are_limits():
    def run_attention(q, k, v, causal=False):
        assert q.dtype != torch.float64 and q.stride(-1) == 1
        if q.shape[3] % 8 or q.shape[3] > 128 or k.shape[2] % 64:
            raise ValueError("unsupported shape")
        assert not causal or q.shape[2] <= k.shape[2]
        return sdpa(q, k, v, is_causal=causal)

    adapter = load_adapter(run_attention)
    limits = adapter.interface["limits"].split()
    assert limits[0].startswith("dtype=") and "f64" not in limits[0]
    assert limits[1:] == [
        *("head_dim%8=0", "head_dim<=128", "with_causal=0|q_len<=kv_len", "kv_len%64=0"),
        "with_inner_strides=0",
    ]
    assert set(limits) <= set(adapter.supports.split())


def test_the_maximum_length_of_self_attention_is_a_limit(monkeypatch):
    monkeypatch.setattr("attncheck.inference.limits.MAX_PROBE_SECONDS", 1000)

    def run_attention(q, k, v):
        assert q.shape[2] == k.shape[2] <= 1024
        return sdpa(q, k, v, is_causal=True)

    assert "kv_len<=1024" in load_adapter(run_attention).interface["limits"].split()


def test_accidents_are_not_limits():
    def run_attention(q, k, v):
        k.reshape(*k.shape[:2], -1, 64, k.shape[3])
        return sdpa(q, k, v) * (1 // min(1, q.shape[3] // 16))

    assert "limits" not in load_adapter(run_attention).interface


def test_only_an_assertion_on_the_arguments_is_a_refusal():
    def run_attention(q, k, v, softmax_scale=None):
        assert softmax_scale is None, "no scale"
        assert not q.any(), "a value is wrong"
        return sdpa(q, k, v)

    context = LoadContext("cpu", sys.modules[__name__], attncheck.backend())
    probe = Probe(auto.load_adapter(run_attention, context).run, context.arrays, "")
    assert type(probe.run_request(ProbeRequest(scale=0.5))) is NotImplementedError
    assert type(probe.run_request(ProbeRequest(has_scores=True))) is AssertionError


@pytest.mark.parametrize(
    ("accepted", "refused", "expected"),
    [
        ([16, 32, 48], [8, 24, 64], ["n%16=0", "n<=48"]),
        ([16, 32, 64], [8, 48], ["n=16,32,64"]),
        ([3, 4, 8], [1, 2], ["n>=3"]),
        ([1, 2], [], []),
    ],
)
def test_constraints_separate_accepted_from_refused_values(accepted, refused, expected):
    assert fit_constraints("n", accepted, refused) == expected


def test_names_outrank_probes():
    def ignore_flag(q, k, v, causal=False):
        return sdpa(q, k, v, is_causal=True)

    def attend_top_left(q, k_cache, v_cache, causal=False):
        return sdpa(q, k_cache, v_cache, is_causal=causal)

    def causal_attention(q, k, v):
        return sdpa(q, k, v)

    assert "always_causal" not in load_adapter(ignore_flag).interface
    assert load_adapter(attend_top_left).interface["align"] == "bottom_right"
    assert load_adapter(causal_attention).interface["always_causal"] == "yes"


@pytest.mark.parametrize("convert_mask", [torch.logical_not, torch.Tensor.float])
def test_pytorch_names_fix_the_mask_polarity(convert_mask):
    def run_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False):
        is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
        return sdpa(q, k, v, convert_mask(attn_mask) if is_boolean else attn_mask, 0, is_causal)

    assert load_adapter(run_attention).interface["mask_polarity"] == "true_visible"


def test_a_name_that_states_the_polarity_outranks_the_probes():
    def run_attention(q, k, v, keep_mask=None):
        return sdpa(q, k, v, None if keep_mask is None else ~keep_mask)

    assert load_adapter(run_attention).interface["mask_polarity"] == "true_visible"


def test_the_value_that_disables_a_softcap_is_probed():
    def run_attention(q, k, v, softcap):
        scores = q @ k.mT / q.shape[3] ** 0.5
        scores = scores if softcap is None else softcap * (scores / softcap).tanh()
        return scores.softmax(3) @ v

    assert load_adapter(run_attention).interface["softcap_off"] == "none"


def test_a_head_index_that_overruns_is_not_support_for_grouped_heads():
    def run_attention(q, k, v):
        def read_query_heads(x):
            padded = torch.cat([x.flatten(), x.new_zeros(x.numel())])
            return padded.as_strided((*x.shape[:2], *q.shape[2:3], x.shape[3]), x.stride())

        inputs = (x.transpose(1, 2) for x in (q, read_query_heads(k), read_query_heads(v)))
        return sdpa(*inputs).transpose(1, 2)

    adapter = load_adapter(run_attention)
    assert adapter.interface["layout"] == "blhd" and "groups" not in adapter.takes


def test_a_leak_between_heads_keeps_the_head_axis():
    def run_attention(q, k, v):
        return sdpa(q, k, v if v.ndim < 4 else v[:, :1].expand_as(v))

    assert load_adapter(run_attention).interface["layout"] == "bhld"


@pytest.mark.parametrize("fill", [0, math.nan])
def test_a_constant_output_is_left_to_the_checks(fill):
    assert load_adapter(lambda q, k, v: torch.full_like(q, fill)).interface["layout"] == "bhld"


def test_one_array_of_lengths_may_end_the_queries_too():
    def run_attention(q, k, v, seq_lens):
        out = torch.zeros_like(q)
        for b, length in enumerate(seq_lens.tolist()):
            out[b, :, :length] = sdpa(*(x[b, :, :length] for x in (q, k, v)))
        return out

    assert {"kv_lens", "q_lens"} <= set(load_adapter(run_attention).takes.split())


def test_a_required_block_size_is_a_tuning_argument():
    adapter = load_adapter(lambda q, k, v, block_size: sdpa(q, k, v) * (block_size > 0))
    assert adapter.interface["tile_size_parameter"] == "block_size"


def test_probes_stay_within_the_decorator():
    @attncheck.backend(supports="dtype=f64 head_dim=20")
    def run_attention(q, k, v):
        if q.dtype != torch.float64 or q.shape[-1] != 20:
            pytest.fail("a probe is outside `supports`")
        return sdpa(q, k, v)

    assert load_adapter(run_attention).interface["layout"] == "bhld"


def test_flash_entry_points_use_the_flash_kind():
    def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
        return q

    assert load_adapter(flash_attn_func).interface["kind"] == "flash"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda q, k, v, temperature: v, "'temperature'.*give it a default"),
        (lambda x: x, "expected inputs named q, k and v"),
        (lambda q, k, v: 1 // 0, "(?s)every probe call failed.*ZeroDivisionError.*supports="),
        (torch.nn.MultiheadAttention, "add `attention = MultiheadAttention"),
        (torch.nn.MultiheadAttention(8, 2), "learned weights"),
        (math, "add :NAME"),
    ],
)
def test_load_error_says_what_to_add(target, message):
    with pytest.raises(LoadError, match=message):
        load_adapter(target)


def test_check_infers_only_signatures_that_no_kind_documents():
    assert command.infer_kind(functools.partial(lambda q, k, v, is_causal=False: v)) == "sdpa"
    assert command.infer_kind(lambda q, k, v, *, scale, causal=False: v) == "py"
    assert command.infer_kind(lambda q, k, v, softmax_scale=None, causal=False: v) == "flash"
    assert command.infer_kind(lambda q, k, v, causal=False: torch.clone(v)) == ""
    for name in ("position_major", "packed_qkv", "eager_attention_forward", "SelfAttention"):
        assert command.infer_kind(getattr(styled_kernels, name)) == ""
