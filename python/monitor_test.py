"""attncheck.monitor()."""

import gc
import os
import random
import subprocess
import weakref

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import attncheck
from attncheck.monitoring import checker
from test_kernels import data_dependent_kernels as kernels

sdpa = torch.nn.functional.scaled_dot_product_attention
pytestmark = pytest.mark.filterwarnings("error::attncheck.MonitorWarning")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate_inputs(shape=(2, 3, 20, 8), requires_grad=False):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_(requires_grad) for _ in "qkv"]


def run_training_step(function):
    torch.manual_seed(1)
    random.seed(1)
    inputs = generate_inputs(requires_grad=True)
    out = function(*inputs, dropout_p=0.3, is_causal=True)
    (out.square().sum() + inputs[0].sum()).backward()
    return [out, *(x.grad for x in inputs), torch.rand(1), torch.tensor(random.random())]


def test_results_and_random_state_are_unchanged_under_dropout():
    wrapper = attncheck.monitor(sdpa, every=1)
    assert all(map(torch.equal, run_training_step(wrapper), run_training_step(sdpa)))
    assert (wrapper.checked_count, wrapper.backward_checked_count, wrapper.failure) == (1, 1, None)


def test_sampling_reaches_a_layer_whose_period_divides_every():
    inputs = generate_inputs((1, 1, 4, 8))

    def attend(q, k, v, layer):
        return sdpa(q, k, v, scale=1.0 if layer == 3 else None)

    wrapper = attncheck.monitor(attend, every=10, raises=True)
    with pytest.raises(attncheck.MonitorError, match="cause: the scale is missing"):
        for index in range(50):
            wrapper(*inputs, index % 5)
    assert wrapper.checked_count == 4


def test_unsampled_non_finite_output_is_saved_for_replay():
    q, k, v = generate_inputs()
    wrapper = attncheck.monitor(kernels.exponentiate_without_maximum, path="call.safetensors")
    wrapper(q, k, v)
    q[1, 2, 7] = k[1, 2, 3] = 9
    with pytest.warns(attncheck.MonitorWarning, match="(?s)call 1 .*maximum is not subtracted"):
        assert wrapper(q, k, v).isnan().any()
    command = [os.environ["ATTNCHECK"], "replay", "tiled", "call.safetensors"]
    text = " ".join(subprocess.check_output(command, text=True).split())
    assert "own result is wrong" in text and "out[b=1, h=2, q=7" in text


def test_non_finite_input_is_not_a_failure():
    q, k, v = generate_inputs()
    q[0, 0, 0, 0] = torch.nan
    wrapper = attncheck.monitor(sdpa)
    with pytest.warns(attncheck.MonitorWarning, match="an input is not finite"):
        wrapper(q, k, v)
    assert (wrapper.failure, wrapper.checked_count) == (None, 0)


def test_wrong_gradient_fails_the_backward_pass():
    wrapper = attncheck.monitor(kernels.omit_scale_from_dq, raises=True)
    out = wrapper(*generate_inputs(requires_grad=True), is_causal=True)
    with pytest.raises(attncheck.MonitorError, match=r"backward pass of call 0 is wrong: dq\["):
        out.square().sum().backward()


def test_unsampled_non_finite_gradient_is_checked():
    factors = [1.0, torch.nan]

    def attend(q, k, v):
        return sdpa(q, k, v) + 0 * kernels.ScaleGradient.apply(v, factors[wrapper.call_count - 1])

    wrapper = attncheck.monitor(attend, raises=True)
    wrapper(*generate_inputs(requires_grad=True)).sum().backward()
    with pytest.raises(attncheck.MonitorError, match=r"backward pass of call 1 is wrong: dv\["):
        wrapper(*generate_inputs(requires_grad=True)).sum().backward()


def test_unsampled_call_does_not_keep_checkpointed_inputs():
    wrapper = attncheck.monitor(sdpa)
    x = generate_inputs(requires_grad=True)[0]
    storages = []

    def run_layer(x):
        q = 2 * x
        storages.append(weakref.ref(q.untyped_storage()))
        return wrapper(q, q, q)

    out = checkpoint(run_layer, checkpoint(run_layer, x, use_reentrant=False), use_reentrant=False)
    gc.collect()
    assert storages[1]() is None
    out.sum().backward()
    assert wrapper.backward_checked_count == 1


def test_context_manager_watches_every_reference_and_restores_it():
    q, k, v = generate_inputs(requires_grad=True)
    original = sdpa
    bias = causal_lower_right(5, 20)
    expected = sdpa(q[:, :, :5], k, v, bias)
    with attncheck.monitor(every=1) as watcher:
        kernels.attend(q, k, v, is_causal=True)
        with torch.autocast("cpu", torch.bfloat16):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        out.sum().backward()
        assert (watcher.checked_count, watcher.backward_checked_count) == (2, 1)
        with pytest.warns(attncheck.MonitorWarning, match="subclass"):
            assert torch.equal(sdpa(q[:, :, :5], k, v, bias), expected)
    assert kernels.sdpa is torch.nn.functional.scaled_dot_product_attention is original


def test_layout_and_implicit_causality_are_inferred_and_then_enforced():
    is_causal = True

    def attend(q, k, v):
        q, k, v = (torch.from_numpy(x).transpose(1, 2) for x in (q, k, v))
        return sdpa(q, k, v, is_causal=is_causal).transpose(1, 2).numpy()

    inputs = [x.numpy() for x in generate_inputs((2, 20, 3, 8))]
    wrapper = attncheck.monitor(attend, every=1, raises=True)
    assert isinstance(wrapper(*inputs), np.ndarray)
    is_causal = False
    with pytest.raises(attncheck.MonitorError, match="the causal mask is ignored"):
        wrapper(*inputs)


def attend_packed(q, k, v, cu_seqlens, causal, factor):
    parts = zip(
        *(x.transpose(0, 1).tensor_split(cu_seqlens[1:-1], 1) for x in (q, k, v)), strict=True
    )
    return factor() * torch.cat([sdpa(*part, is_causal=causal) for part in parts], 1).transpose(
        0, 1
    )


def attend_bottom_right(q, k, v, kv_lens, causal, factor):
    j = torch.arange(k.shape[2])
    last_keys = kv_lens[:, None, None, None] - torch.arange(q.shape[2], 0, -1)[:, None]
    mask = j <= last_keys if causal else j < kv_lens[:, None, None, None]
    return factor() * sdpa(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
def test_samples_of_a_large_call_keep_their_positions(monkeypatch, causal, is_packed):
    monkeypatch.setattr(checker, "SAMPLE_SCORES", 2000)
    q, k, v = generate_inputs((150, 4, 8) if is_packed else (2, 4, 90, 8), requires_grad=True)
    if is_packed:
        function, arguments = attend_packed, (q, k, v, torch.tensor([0, 70, 150]))
    else:
        function, arguments = (
            attend_bottom_right,
            (q[:, :, :50], k[:, :2], v[:, :2], torch.tensor([90, 61])),
        )
    wrapper = attncheck.monitor(function, every=1, raises=True)
    for _ in range(15):
        wrapper(*arguments, causal, lambda: 1).square().sum().backward()
    assert (wrapper.checked_count, wrapper.backward_checked_count) == (15, 15)
    with pytest.raises(attncheck.MonitorError):
        wrapper(*arguments, causal, lambda: 1.01)
