"""Kernels for training as users write them: correct, faulty, or with no backward pass."""

import math

import torch
from torch.nn import functional

import attncheck

FLOAT32 = attncheck.backend(supports="dtype!=f64")


def compute_scores(q, k, causal, scale, bias=None):
    scores = q.float() @ k.float().mT * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    return scores


def compute_weights(q, k, causal=False):
    return compute_scores(q, k, causal, q.shape[-1] ** -0.5).softmax(-1)


@attncheck.backend(supports="dtype=bf16", declares="precision=rounded_scores")
def plain_bfloat16(q, k, v, causal=False):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    return scores.softmax(-1) @ v


def make_flash(fault=""):
    """The backward pass recomputes the weights from the log-sum-exp, and ignores dlse and bias."""

    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, bias, causal, scale):
            scores = compute_scores(q, k, causal, scale, bias)
            lse = scores.logsumexp(-1)
            weights = scores.softmax(-1).masked_fill(lse.isneginf()[..., None], 0)
            out = (weights @ v.float()).to(q.dtype)
            ctx.save_for_backward(q, k, v, bias, out, lse.nan_to_num(neginf=0))
            ctx.options = causal, scale
            Flash.last_lse = ctx.to_save[-1]
            return out, lse

        @staticmethod
        def backward(ctx, dout, dlse):
            q, k, v, bias, out, lse = ctx.saved_tensors
            causal, scale = ctx.options
            if fault == "limit":
                assert q.shape[-1] <= 64, "the backward pass needs head_dim <= 64"
            if fault == "accident":
                dout.view(-1)
            if fault == "global_state" and Flash.last_lse.shape == lse.shape:
                lse = Flash.last_lse
            scores = compute_scores(q, k, causal and fault != "ignores_causal", scale, bias)
            weights, do = (scores - lse[..., None]).exp(), dout.float()
            ds = weights * (do @ v.float().mT - (do * out.float()).sum(-1, keepdim=True))
            dq = ds @ k.float() * scale
            dk = ds.mT @ q.float() * (1 if fault == "unscaled_dk" else scale)
            dv = weights.mT @ do
            if fault == "unwritten" and causal:
                dv, seen = torch.empty_like(dv), dv[:, :, : q.shape[2]]
                dv[:, :, : q.shape[2]] = seen
            if fault == "changes_saved":
                lse *= math.log2(math.e)
            if fault == "no_dk" and causal:
                dk = None
            return dq, dk, dv, None, None, None

    @FLOAT32
    def attention(q, k, v, bias=None, causal=False, sm_scale=None):
        scale = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
        return Flash.apply(q, k, v, bias, causal, scale)

    return attention


flash = make_flash()
limited_backward = make_flash("limit")
FAULTS = (
    *("ignores_causal", "unscaled_dk", "unwritten", "changes_saved"),
    *("no_dk", "accident", "global_state"),
)
globals().update({fault: make_flash(fault) for fault in FAULTS})


@FLOAT32
def detached(q, k, v, bias=None, causal=False, sm_scale=None):
    out, lse = flash(q, k, v, bias, causal, sm_scale)
    return out.detach(), lse


@FLOAT32
def differentiable_extras(q, k, v, bias=None, sinks=None):
    """Takes [batch, length, heads, size]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = compute_scores(q, k, False, q.shape[-1] ** -0.5, bias)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)[..., : k.shape[2]]
    lse = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
    return (weights @ v.float()).to(q.dtype).transpose(1, 2), lse


@FLOAT32
def in_place_softmax(q, k, v):
    weights = compute_scores(q, k, False, q.shape[-1] ** -0.5)
    weights.sub_(weights.amax(-1, keepdim=True)).exp_()
    return (weights.div_(weights.sum(-1, keepdim=True)) @ v.float()).to(q.dtype)


@FLOAT32
def through_numpy(q, k, v):
    return torch.from_numpy(compute_weights(q, k).numpy() @ v.float().numpy()).to(q.dtype)


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        return (compute_weights(q, k) @ v.float()).to(q.dtype)


class WithOutputDropout(torch.nn.Module):
    def __init__(self, has_fault=False):
        super().__init__()
        self.dropout, self.has_fault = torch.nn.Dropout(0.1), has_fault

    def forward(self, q, k, v):
        k = k.detach() if self.has_fault and self.training else k
        return self.dropout(compute_weights(q, k) @ v.float()).to(q.dtype)


module_with_dropout = FLOAT32(WithOutputDropout())
wrong_when_training = FLOAT32(WithOutputDropout(has_fault=True))


@FLOAT32
def fixed_dropout_rate(q, k, v, training=False):
    return functional.dropout(compute_weights(q, k) @ v.float(), 0.1, training).to(q.dtype)


@FLOAT32
def dropout_with_flag(q, k, v, dropout_p=0.0, training=False):
    return (functional.dropout(compute_weights(q, k), dropout_p, training) @ v.float()).to(q.dtype)


@FLOAT32
def dropout_as_module(query, key, value, dropout=None):
    weights = compute_weights(query, key)
    return ((weights if dropout is None else dropout(weights)) @ value.float()).to(query.dtype)


@FLOAT32
def dropout_with_seed(q, k, v, p_drop=0.0, seed=0):
    weights = compute_weights(q, k)
    is_kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) >= p_drop
    return (weights * is_kept / (1 - p_drop) @ v.float()).to(q.dtype)


@FLOAT32
def unused_dropout(q, k, v, dropout_p=0.0):
    return (compute_weights(q, k) @ v.float()).to(q.dtype)


@FLOAT32
def unscaled_dropout(q, k, v, dropout_p=0.0):
    weights = compute_weights(q, k)
    return (weights * (torch.rand(weights.shape) >= dropout_p) @ v.float()).to(q.dtype)


@FLOAT32
def dropout_shared_by_heads(q, k, v, dropout_p=0.0):
    weights = compute_weights(q, k)
    factors = functional.dropout(torch.ones_like(weights[:, :1]), dropout_p)
    return (weights * factors @ v.float()).to(q.dtype)
