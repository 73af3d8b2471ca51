"""Tests of assert_close() with quantized inputs, qv, sparse patterns and rotary embeddings."""

import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attncheck

sys.path.append(str(Path(__file__).parent / "test_kernels/stand_ins"))
from cpu_attention import rotate

E4M3 = torch.float8_e4m3fn


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.randn(2, 4, 3, 64), torch.randn(2, 2, 9, 64), torch.randn(2, 2, 9, 64)


def attend(q, k, v, mask=None):
    return sdpa(q, k, v, mask, enable_gqa=True)


def assert_distinguishes(correct, wrong, *inputs, **options):
    attncheck.assert_close(correct, *inputs, **options)
    with pytest.raises(AssertionError, match="should be"):
        attncheck.assert_close(wrong, *inputs, **options)


@pytest.mark.parametrize(
    ("dtype", "shape", "descale_dtype"),
    [
        (E4M3, (), torch.float32),
        (torch.float8_e5m2, (2, 2), torch.float32),
        (torch.int8, (2, 2, 9), torch.float32),
        (torch.int8, (2, 2, 9, 2), torch.float16),
        (E4M3, (2, 2, 9, 2), torch.float8_e8m0fnu),
    ],
)
def test_quantized_keys_and_values(inputs, dtype, shape, descale_dtype):
    q, k, v = inputs
    k, v = (4 * k).to(dtype), (4 * v).to(dtype)
    descale = (0.1 + 0.3 * torch.rand(shape)).to(descale_dtype)
    factors = descale.float().reshape((*shape, 1, 1, 1, 1)[:4])
    factors = factors.repeat_interleave(64 // factors.shape[3], 3)
    correct, wrong = (attend(q, x, v.float() * factors) for x in (k.float() * factors, k.float()))
    descale = descale if shape else descale.item()
    assert_distinguishes(correct, wrong, q, k, v, k_descale=descale, v_descale=descale)


def test_fp8_queries(inputs):
    q, k, v = (x.abs().to(E4M3) for x in inputs)
    correct, wrong = (attend(q.float() / 4, k.float(), v.float() * s).bfloat16() for s in (2, 1))
    assert_distinguishes(correct, wrong, q, k, v, q_descale=0.25, k_descale=1.0, v_descale=2.0)


def test_latent_attention(inputs):
    q, k, v = inputs
    qv = torch.randn(q.shape)
    correct = attend(torch.cat([q, qv], 3), torch.cat([k, v], 3), v)
    assert_distinguishes(correct, attend(q, k, v), q, k, v, qv=qv)
    assert_distinguishes(attend(q, k, k[..., :32]), attend(q, k, k[..., 32:]), q, k, k[..., :32])


def test_sparse_patterns(inputs):
    keys, dense = torch.arange(9), attend(*inputs)
    indices = torch.tensor([5, -1, 2, 9], dtype=torch.int32).expand(2, 2, 3, 4)
    correct = attend(*inputs, ((keys == 5) | (keys == 2))[None])
    assert_distinguishes(correct, dense, *inputs, indices=indices)
    blocks = {"block_mask": torch.tensor([[False, True, True]]), "q_block": 4, "kv_block": 4}
    assert_distinguishes(attend(*inputs, (keys >= 4)[None]), dense, *inputs, **blocks)
    tree = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    correct = attend(*inputs, torch.cat([torch.ones(3, 6).bool(), tree], 1))
    assert_distinguishes(correct, dense, *inputs, tree_mask=tree.expand(2, 1, 3, 3))


def test_rotary_embeddings_and_cache_indices(inputs):
    q, k, v = inputs
    k_new, v_new, angles = torch.randn(2, 2, 3, 64), torch.randn(2, 2, 3, 64), torch.randn(9, 16)
    tables, slots = (angles.cos(), angles.sin()), torch.arange(6, 9)

    def run_kernel(is_interleaved):
        query, key = (
            torch.stack([rotate(x.transpose(0, 1), slots, *tables, is_interleaved) for x in rows])
            for rows in (q, k_new)
        )
        keys = torch.cat([k.flip(0)[:, :, :6], key.transpose(1, 2)], 2)
        values = torch.cat([v.flip(0)[:, :, :6], v_new], 2)
        return attend(query.transpose(1, 2), keys, values, torch.ones(3, 9).tril(6).bool())

    assert_distinguishes(
        run_kernel(False), run_kernel(True), q, k, v, k_new=k_new, v_new=v_new, causal=True,
        bottom_right=True, rotary_cos=tables[0], rotary_sin=tables[1], rotary_interleaved=False,
        cache_batch_idx=[1, 0],
    )  # fmt: skip


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k_descale": 0.5}, "k_descale needs a k of fp8 or int8 codes"),
        ({"qv": torch.ones(2, 4, 3, 8)}, r"qv has shape \[2, 4, 3, 8\]; expected \[2, 4, 3, 64\]"),
        ({"indices": torch.zeros(2, 2, 3, 2).int()}, "lists a key twice"),
        ({"indices": torch.zeros(2, 2, 3, 2)}, "expected int32"),
        ({"block_mask": torch.ones(1, 1).bool(), "q_block": 2, "kv_block": 2}, "cover the queries"),
        ({"rotary_cos": torch.ones(9, 4)}, "needs rotary_cos, rotary_sin, k_new and v_new"),
        ({"cache_batch_idx": [0, 2]}, "outside the first axis of k"),
    ],
)
def test_an_inconsistent_argument_is_named(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attncheck.reference(*inputs, **options)
