"""A stand-in for xformers.ops."""

import torch

import cpu_attention as cpu
from xformers.ops.fmha.attn_bias import BlockDiagonalMask


def memory_efficient_attention(
    query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None, output_dtype=None
):
    if query.shape[2:-1] != key.shape[2:-1]:
        raise ValueError("Query/Key/Value should have the same number of heads")
    if query.dtype == torch.float64 or query.shape[-1] % 8 or query.stride(-1) != 1:
        raise NotImplementedError("No operator found for `memory_efficient_attention_forward`")
    q, k, v = (x.flatten(2, -2) for x in (query, key, value))
    if cpu.FAULT == "groups" and key.ndim == 5:
        k, v = key[:, :, :, 0], value[:, :, :, 0]
    options = {name: getattr(attn_bias, name, False) for name in ("causal", "top_left")}
    options["dropout_p"] = p
    if isinstance(attn_bias, BlockDiagonalMask):
        lengths = attn_bias.q_seqlen, attn_bias.kv_seqlen, attn_bias.kv_seqlen
        blocks = zip(*(x[0].split(n) for x, n in zip((q, k, v), lengths, strict=True)), strict=True)
        out = torch.cat([cpu.attend(*block, scale, **options)[0] for block in blocks])
    elif isinstance(attn_bias, torch.Tensor):
        if attn_bias.shape != (len(q), *query.shape[2:-1], q.shape[1], k.shape[1]):
            raise ValueError("Invalid shape for attention bias")
        if attn_bias.stride(-2) % 8 or attn_bias.dtype != q.dtype:
            raise NotImplementedError("attn_bias.stride(-2) % 8 != 0")
        sequences = zip(q, k, v, attn_bias.flatten(1, -3), strict=True)
        out = torch.stack([cpu.attend(*s[:3], scale, bias=s[3], dropout_p=p)[0] for s in sequences])
    else:
        out = cpu.attend_batch(q, k, v, scale, **options)[0]
    return out.reshape(*query.shape[:-1], value.shape[-1])
