"""Kernels whose faults need particular values or sizes."""

import os

import torch

sdpa = torch.nn.functional.scaled_dot_product_attention


def attend(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    return sdpa(q, k, v, attn_mask, dropout_p, is_causal, scale=scale)


def drop_keys_past_128(q, k, v, is_causal=False):
    return sdpa(q, k[:, :, :128], v[:, :, :128], is_causal=is_causal)


def exponentiate_without_maximum(q, k, v):
    weights = (q @ k.mT / q.shape[-1] ** 0.5).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def fill_with_negative_infinity(q, k, v, attn_mask=None):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -torch.inf) if is_boolean else scores + attn_mask
    return scores.softmax(-1) @ v


def crash_on_marked_key(q, k, v):
    if k.shape[2] > 40 and (k == 77).any():
        os.abort()
    return sdpa(q, k, v)


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def omit_scale_from_dq(q, k, v, is_causal=False):
    return sdpa(ScaleGradient.apply(q, q.shape[-1] ** 0.5), k, v, is_causal=is_causal)
