"""The long-row bound accepts correct kernels on correlated data, and rejects small errors."""

import functools
import math

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attncheck

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def generate_normal_tensor(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def is_output_accepted(out, *inputs, **options):
    """Returns False for a wrong value. A vacuous comparison raises."""
    try:
        attncheck.assert_close(out, *inputs, **options)
    except AssertionError as error:
        if "but should be" not in str(error):
            raise
        return False
    return True


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kv_len", "dim"), [(1024, 128), (16384, 128), (131072, 128), (2**18, 64)])
def test_small_errors_are_rejected_at_every_length(dtype, kv_len, dim):
    q = generate_normal_tensor(1, 2, 1, dim, seed=1).to(dtype)
    k, v = (generate_normal_tensor(1, 1, kv_len, dim, seed=seed).to(dtype) for seed in (2, 3))

    def compute_exact_output(key_count):
        keys, values = k[:, :, :key_count].float(), v[:, :, :key_count].float()
        return ((q.float() @ keys.mT / math.sqrt(dim)).softmax(-1) @ values).to(dtype)

    exact = compute_exact_output(kv_len)
    assert is_output_accepted(exact, q, k, v)
    assert is_output_accepted(sdpa(q, k, v, enable_gqa=True), q, k, v)
    assert not is_output_accepted(exact * 0.9, q, k, v)
    assert not is_output_accepted(compute_exact_output(kv_len - kv_len // 100), q, k, v)


def test_assert_close_applies_exactly_the_bound_of_reference():
    q, k, v = (generate_normal_tensor(n, 32, seed=n).bfloat16() for n in (3, 8192, 8192))
    exact, bound = attncheck.reference(q, k, v, out_dtype=torch.float64)
    assert is_output_accepted(exact + 0.99 * bound, q, k, v)
    exact[2, 5] += 1.01 * bound[2, 5]
    assert not is_output_accepted(exact, q, k, v)


def test_causal_prefill_is_checked_in_its_last_row():
    q, k, v = (generate_normal_tensor(1, 1, 2048, 32, seed=seed).bfloat16() for seed in range(3))
    out = sdpa(q, k, v, is_causal=True)
    assert is_output_accepted(out, q, k, v, is_causal=True)
    out[0, 0, -1] *= 0.9
    assert not is_output_accepted(out, q, k, v, is_causal=True)


# Each kernel maps float32 scores [query, key] and V [key, column] to a float32 output.


def round_to_dtype(values, dtype):
    return values.to(dtype).float()


def compute_weights(scores):
    return (scores - scores.amax(-1, keepdim=True)).exp()


def attend_with_rounded_probabilities(scores, v):
    return round_to_dtype(scores.softmax(-1), v.dtype) @ v.float()


def attend_with_rounded_denominator(scores, v):
    weights = round_to_dtype(compute_weights(scores), v.dtype)
    return weights @ v.float() / weights.sum(-1, keepdim=True)


def attend_with_fast_exp(scores, v):
    error = torch.finfo(v.dtype).eps / 16 * torch.sin(scores * (2 * math.pi / math.log(2)))
    weights = compute_weights(scores) * (1 + error)
    return round_to_dtype(weights, v.dtype) @ v.float() / weights.sum(-1, keepdim=True)


def attend_with_sequential_sums(scores, v, is_reversed=False):
    weights, values = compute_weights(scores), v.float()
    if is_reversed:
        weights, values = weights.flip(-1), values.flip(0)
    # NumPy's cumsum adds in order, in float32.
    numerator = np.cumsum((round_to_dtype(weights, v.dtype)[..., None] * values).numpy(), 1)[:, -1]
    return torch.from_numpy(numerator / np.cumsum(weights.numpy(), 1)[:, -1:])


def attend_with_online_softmax(scores, v):
    """Rounds each weight relative to the running maximum of tiles of 64 keys."""
    maxima = scores.unflatten(-1, (-1, 64)).amax(-1).cummax(-1).values.repeat_interleave(64, -1)
    weights = round_to_dtype((scores - maxima).exp(), v.dtype) * compute_weights(maxima)
    return weights @ v.float() / compute_weights(scores).sum(-1, keepdim=True)


def attend_in_splits(scores, v, split_size=None, interleave=None):
    """Rounds the weights, and each split's normalized result, to V's dtype."""
    keys = torch.arange(len(v))
    keys = keys.view(-1, interleave).T if interleave else keys.view(-1, split_size)
    split_scores = scores[:, keys].transpose(0, 1)
    weights = compute_weights(split_scores)
    partials = round_to_dtype(weights, v.dtype) @ v.float()[keys] / weights.sum(-1, keepdim=True)
    split_weights = split_scores.logsumexp(-1, keepdim=True).softmax(0)
    return (split_weights * round_to_dtype(partials, v.dtype)).sum(0)


KERNELS = {
    "rounded probabilities": attend_with_rounded_probabilities,
    "rounded denominator": attend_with_rounded_denominator,
    "fast exp": attend_with_fast_exp,
    "online": attend_with_online_softmax,
    "sequential": attend_with_sequential_sums,
    "reversed": functools.partial(attend_with_sequential_sums, is_reversed=True),
    **{f"splits of {n}": functools.partial(attend_in_splits, split_size=n) for n in (16, 48, 512)},
    **{f"{n} interleaved": functools.partial(attend_in_splits, interleave=n) for n in (2, 8)},
}


def generate_scores(pattern, kv_len, seed):
    noise, index = generate_normal_tensor(kv_len, seed=seed), torch.arange(kv_len)
    return {
        "normal": noise,
        "flat": 0 * noise,
        "nearly flat": noise * 5e-4,
        "two values": (noise > 0) * 0.37,
        "few values": noise.round(),
        "periodic": noise[index % 96],
        "rising": index * (4 / kv_len),
        "steps": (index % 2) * 0.3 + (index >= kv_len // 2) * (index % 16 == 0) * 0.11,
        "float16 underflow": torch.where(index == 0, 17.4, noise / 10),
        "late dominant key": torch.where(index == kv_len // 2, 17.4, noise / 2),
        "float32 stagnation": torch.where(index == 0, 16.75, 0),
    }[pattern]


def generate_values(scores, seed):
    """Each column depends on the scores, or on the key's index, in a different way."""
    kv_len = len(scores)
    noise, index = generate_normal_tensor(kv_len, seed=seed), torch.arange(kv_len)
    centered = scores - scores.median()
    signs = [1 - 2 * (index // run % 2) for run in (1, 16, 48, 512, kv_len // 2)]
    weights = scores.softmax(0)
    columns = [
        noise,
        noise.abs(),
        0 * noise + 1.3,
        (index > 0) * 1.0,
        centered / (centered.std() + 1e-9),
        centered.sign(),
        torch.sin(scores * (2 * math.pi / math.log(2))),
        centered.sign() * signs[-1],
        *(noise[index % period] for period in (32, 96, 1024)),
        *(sign * 1.1 + noise / 64 for sign in signs),
    ]
    # An output near zero has no relative term to hide a correlated error.
    centered_columns = [column - weights @ column for column in columns]
    tail_columns = [column * (scores < scores.max()) for column in columns]
    return torch.stack(columns + centered_columns + tail_columns, 1)


def measure_error_ratios(pattern, dtype, kv_len, seed):
    """Returns each kernel's largest error over the bound."""
    k = generate_scores(pattern, kv_len, seed).to(dtype)[:, None]
    q = torch.tensor([[1.0], [0.97], [0.61]]).to(dtype)
    v = generate_values(k[:, 0].float(), seed + 1).to(dtype)
    exact, bound = attncheck.reference(q, k, v, scale=1.0)
    outputs = {name: kernel(q.float() @ k.float().T, v) for name, kernel in KERNELS.items()}
    outputs["PyTorch"] = sdpa(q[None, None], k[None, None], v[None, None], scale=1.0)[0, 0]
    return {
        name: ((out.to(dtype) - exact).abs() / bound).max().item() for name, out in outputs.items()
    }


SCORE_PATTERNS = [
    "normal",
    "flat",
    "nearly flat",
    "two values",
    "few values",
    "periodic",
    "rising",
    "steps",
    "float16 underflow",
    "late dominant key",
    "float32 stagnation",
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", SCORE_PATTERNS)
@pytest.mark.parametrize(("kv_len", "seed"), [(1536, 0), (6144, 50), (24576, 0)])
def test_correlated_rounding_errors_are_within_the_bound(pattern, dtype, kv_len, seed):
    ratios = measure_error_ratios(pattern, dtype, kv_len, seed)
    assert all(ratio <= 1 for ratio in ratios.values()), ratios


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_hardware_tanh_is_accepted_with_a_mask_and_a_sink(dtype, has_bias):
    kv_len, softcap, sink = 16384, 30.0, 7.0
    q, k = (generate_normal_tensor(n, 16, seed=n).to(dtype) for n in (1, kv_len))
    capped = softcap * torch.tanh(q.float() @ k.float().T / 4 / softcap)
    bias = generate_normal_tensor(1, kv_len, seed=4) * has_bias
    bias[:, 1::3] = -math.inf
    v = torch.cat(
        [generate_values(capped[0], 5), generate_normal_tensor(kv_len, 32, seed=6)], 1
    ).to(dtype)
    scores = capped * (1 + 2**-11 * torch.sin(capped * (2 * math.pi / math.log(2)))) + bias
    weights = torch.cat([scores, torch.tensor([[sink]])], 1).softmax(-1)[:, :-1]
    out = (round_to_dtype(weights, dtype) @ v.float()).to(dtype)
    options = {"bias": bias, "softcap": softcap, "sinks": [sink]}
    assert is_output_accepted(out, q, k, v, **options)
    assert not is_output_accepted(0.9 * out[:, -32:], q, k, v[:, -32:], **options)
