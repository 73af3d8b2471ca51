"""In-process tests of the parameter name table and argument decoding."""

import ctypes
import sys

import numpy as np
import pytest

from attncheck import abi, parameter_matching, worker
from attncheck.arguments.tuning import Tuning
from attncheck.binding.signature import KernelParameter
from attncheck.declaration import Declaration
from attncheck.kinds import py
from attncheck.length_limit import find_length_limit
from attncheck.load_context import LoadContext
from attncheck.parameter_names import COMMON_NAMES, Role, get_role
from attncheck.probe_shapes import generate_probe_shapes
from attncheck.refusal import is_deliberate_refusal


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (Role.CAUSAL, "causal is_causal IS_CAUSAL isCausal use_causal_mask"),
        (Role.SCALE, "sm_scale softmax_scale SM_SCALE"),
        (Role.AMBIGUOUS_SCALE, "scale scaling scale_factor"),
        (Role.MASK, "mask attn_mask attention_mask attentionMask"),
        (Role.BIAS, "bias attn_bias"),
        (Role.WINDOW, "window window_size sliding_window SLIDING_WINDOW"),
        (Role.WINDOW_LEFT, "window_left window_size_left"),
        (Role.SOFTCAP, "softcap logits_soft_cap soft_cap"),
        (Role.NUM_SPLITS, "num_splits num_kv_splits n_splits split_k SPLIT_K"),
        (Role.TILE_SIZE, "block_m BLOCK_N block_q q_chunk_size BLOCK_SIZE_M"),
        (None, "temperature q_scale k_descale block_table block_mask _scale"),
    ],
)
def test_names_map_to_roles(role, names):
    assert {get_role(name) for name in names.split()} == {role}


def test_no_name_has_two_roles():
    assert all(get_role(name) is role for role, names in COMMON_NAMES.items() for name in names)


@pytest.mark.parametrize(
    ("name", "role"),
    [("local_window", "window"), ("attn_mask", "real"), ("seqLen", "size"), ("PAD_ID", "pad_id")],
)
def test_builders_and_models_accept_the_common_names(name, role):
    assert parameter_matching.parse_parameter_name(name)[0] == role


def load_adapter(function, takes=""):
    return py.load_adapter(
        function, LoadContext("cpu", sys.modules[__name__], Declaration(takes=takes))
    )


def test_unambiguous_names_cause_no_probe():
    calls = []

    def run_attention(q, k, v, is_causal, sm_scale, window_size=(-1, -1), mask=None, num_splits=0):
        calls.append(q)

    assert {"causal", "scale", "window", "num_splits"} <= set(
        load_adapter(run_attention).takes.split()
    )
    assert not calls


def test_unpassed_parameters_are_listed():
    def run_attention(
        q, k, v, causal=False, dropout_p=0.0, bias_=False, layout="HND", softcap=None
    ):
        return v

    adapter = load_adapter(run_attention, takes="-softcap")
    assert adapter.unpassed_parameters == ["dropout_p", "bias_", "layout", "softcap"]


def test_takes_does_not_force_a_keyword_that_the_callee_rejects():
    def run_attention(q, k, v):
        return v

    adapter = load_adapter(lambda *args, **kwargs: run_attention(*args, **kwargs), takes="causal")
    assert "causal" not in adapter.takes.split()


def test_copies_output_is_set_only_without_an_out_parameter():
    assert load_adapter(lambda q, k, v: v).copies == abi.COPIES_OUTPUT
    assert load_adapter(lambda q, k, v, out: None).copies == 0


def test_tuning_indices_are_distinct_and_start_with_the_defaults():
    tuning = Tuning()
    for name, default in (("BLOCK_M", 128), ("BLOCK_N", 32), ("pack_gqa", None)):
        assert tuning.add_parameter(KernelParameter(name, default))
    count = int(tuning.list_constraints()[0].removeprefix("tuning<"))
    settings = [tuning.decode_setting(abi.Call(tuning=index)) for index in range(count)]
    assert settings[0] == {} and len({str(setting) for setting in settings}) == count
    assert {s["BLOCK_N"] for s in settings if "BLOCK_N" in s} == {16, 64}
    assert any(len(setting) == 3 for setting in settings)


def raise_value_error():
    raise ValueError("unsupported tile size")


@pytest.mark.parametrize(
    ("function", "is_refusal"),
    [
        (raise_value_error, True),
        (lambda: 1 // 0, False),
        (lambda: np.split(np.zeros(5), 2), False),
    ],
)
def test_only_a_raise_in_the_kernel_is_a_refusal(function, is_refusal):
    with pytest.raises((ValueError, ZeroDivisionError)) as raised:
        function()
    assert is_deliberate_refusal(raised.value, ["num_splits"]) == is_refusal


def test_probe_shapes_satisfy_supports():
    shapes = generate_probe_shapes("dtype=bf16 head_dim=80,96 q_len=1 kv_len%48=0 causal=1")
    assert shapes and all(
        (s.dtype, s.head_dim, s.q_len, s.kv_len % 48, s.causal) == ("bfloat16", 80, 1, 0, True)
        for s in shapes
    )


@pytest.mark.parametrize("limit", [4, 16, 20, 64, 100, 512, 1000])
def test_length_limit_is_exact(limit):
    assert find_length_limit(lambda length: length <= limit, 1100) == limit


@pytest.mark.parametrize("accepts", [lambda n: True, lambda n: False, lambda n: n % 64 != 0])
def test_nonmonotonic_failures_are_not_a_length_limit(accepts):
    assert find_length_limit(accepts, 1100) is None


@pytest.mark.parametrize("has_field", [False, True])
def test_compile_seconds_is_written_only_if_the_reply_has_the_field(has_field):
    size = ctypes.sizeof(abi.Reply) if has_field else abi.Reply.compile_seconds.offset
    call, reply = abi.Call(), abi.Reply(size=size, compile_seconds=-1)
    run = worker.make_run_callback(worker.Adapter(lambda _: None, ""), None)
    assert run(0, ctypes.addressof(call), ctypes.addressof(reply)) == abi.OK
    assert reply.compile_seconds == (0 if has_field else -1)
