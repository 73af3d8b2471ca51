"""The arithmetic of the stand-ins, which imitate GPU libraries' signatures, checks and conventions.

ATTNCHECK_TEST_FAULT=window widens each left window by one key, `groups` assigns the wrong key
heads, and `lse` returns the log-sum-exp in the other base. `training` halves dk, and
omits dropout's rescaling. `descale` uses the first sequence's descales, `qv` omits that term,
`rotary` uses the other pairing, and `indices` reads an invalid index as the last key.
"""

import itertools
import math
import os

import torch

FAULT = os.environ.get("ATTNCHECK_TEST_FAULT", "")


def check(condition, message):
    """Stands in for TORCH_CHECK."""
    if not condition:
        raise RuntimeError(message)


def check_flash_inputs(q, k, v, takes_fp8=False):
    dtypes = (torch.float16, torch.bfloat16, *[torch.float8_e4m3fn] * takes_fp8)
    check(q.dtype in dtypes, "only fp16 and bf16 are supported")
    check(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    check(q.shape[-1] % 8 == 0 and q.shape[-1] <= 256, "unsupported head_size")
    for x in (q, k, v):
        if x.data_ptr() % 16 or any(x.stride(i) % 8 for i in range(x.ndim - 1) if x.shape[i] > 1):
            raise MemoryError("misaligned address")


def dequantize(codes, descale):
    """`descale` has one element for each key head."""
    if descale is None:
        return codes.float()
    return codes.float() * descale.repeat_interleave(codes.shape[1] // len(descale))[:, None]


def select_sequence(options, index, query_rows=None):
    """Returns the options of attend() for one sequence."""
    selected = dict(options)
    if options.get("qv") is not None:
        selected["qv"] = options["qv"][index if query_rows is None else query_rows]
    if "descales" in options:
        row = 0 if FAULT == "descale" else index
        selected["descales"] = [None if x is None else x[row] for x in options["descales"]]
    return selected


def rotate(rows, positions, cosines, sines, is_interleaved):
    count = cosines.shape[1]
    first, second = slice(0, count), slice(count, 2 * count)
    if is_interleaved != (FAULT == "rotary"):
        first, second = slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    cosines, sines = (table[positions, None].float() for table in (cosines, sines))
    x, y, result = rows[..., first].float(), rows[..., second].float(), rows.clone()
    result[..., first], result[..., second] = x * cosines - y * sines, x * sines + y * cosines
    return result


def attend(
    q, k, v, scale=None, causal=False, window=(-1, -1), softcap=0.0, *, slopes=None, sinks=None,
    chunk=0, bias=None, top_left=False, empty_lse=-math.inf, dropout_p=0.0,
    qv=None, descales=(None, None, None), indices=None,
):  # fmt: skip
    """Takes one sequence as [length, heads, size]. Returns it, and the lse as [heads, length]."""
    group = q.shape[1] // k.shape[1]
    out_dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    q, k, v = map(dequantize, (q, k, v), descales)
    if qv is not None and FAULT != "qv":
        q, k = torch.cat([q, dequantize(qv, descales[0])], 2), torch.cat([k, v], 2)
    k, v = (
        x.float().repeat(1, group, 1)
        if FAULT == "groups"
        else x.float().repeat_interleave(group, 1)
        for x in (k, v)
    )
    if FAULT == "training":
        k = (k + k.detach()) / 2
    scale = q.shape[2] ** -0.5 if scale is None else scale
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    keys = torch.arange(len(k))
    positions = torch.arange(len(q))[:, None] + (0 if top_left else len(k) - len(q))
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if slopes is not None:
        scores = scores - slopes[:, None, None] * (keys - positions).abs()
    if bias is not None:
        scores = scores + bias
    left, right = window[0], 0 if causal else window[1]
    hidden = (left >= 0) & (keys < positions - left - int(FAULT == "window"))
    hidden |= (right >= 0) & (keys > positions + right)
    if chunk:
        hidden |= keys // chunk != positions // chunk
    if indices is not None:  # [q_len, kv_heads, top_k]
        indices = indices.transpose(0, 1).repeat_interleave(group, 0).long()
        indices = indices.where((indices >= 0) & (indices < len(k)), len(k) - (FAULT == "indices"))
        is_listed = torch.zeros(*indices.shape[:2], len(k) + 1, dtype=torch.bool)
        hidden = hidden | ~is_listed.scatter(2, indices.clamp(min=0), True)[..., :-1]
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], 2)
    is_empty = (scores == -math.inf).all(2)
    scores = scores.masked_fill(is_empty[..., None], 0)
    weights = scores.softmax(2).masked_fill(is_empty[..., None], 0)[..., : len(k)]
    lse = scores.detach().logsumexp(2).masked_fill(is_empty, empty_lse)
    if dropout_p:
        weights = weights * (torch.rand(weights.shape) >= dropout_p)
        weights = weights if FAULT == "training" else weights / (1 - dropout_p)
    out = torch.einsum("hqk,khd->qhd", weights, v).to(out_dtype)
    return out, lse / math.log(2) if FAULT == "lse" else lse


def attend_batch(q, k, v, *arguments, **options):
    results = [
        attend(q[b], k[b], v[b], *arguments, **select_sequence(options, b)) for b in range(len(q))
    ]
    return tuple(map(torch.stack, zip(*results, strict=True)))


def list_slices(offsets, lengths=None):
    bounds = list(itertools.pairwise(offsets.tolist()))
    return [
        slice(a, b if lengths is None else a + int(lengths[i])) for i, (a, b) in enumerate(bounds)
    ]


def list_keys(cache, offsets=None, lengths=None, table=None):
    """Returns each sequence's rows of packed or paged keys or values."""
    if table is None:
        return [cache[rows] for rows in list_slices(offsets, lengths)]
    lengths = offsets.diff() if lengths is None else lengths
    return [
        cache[pages[: -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]
        for pages, length in zip(table, lengths.tolist(), strict=True)
    ]


def attend_packed(q, q_slices, k, v, key_index, *arguments, **options):
    """`key_index` holds the last three arguments of list_keys(). Other rows are NaN."""
    out_dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    out = torch.full((*q.shape[:2], v.shape[-1]), math.nan, dtype=out_dtype)
    lse = torch.full((q.shape[1], len(q)), math.nan)
    keys, values = list_keys(k, *key_index), list_keys(v, *key_index)
    for b, rows in enumerate(q_slices):
        selected = select_sequence(options, b, rows)
        out[rows], lse[:, rows] = attend(q[rows], keys[b], values[b], *arguments, **selected)
    return out, lse


@torch.no_grad()
def attend_cache(q, caches, new_rows, lengths, indices, left_pads, table, *arguments, **options):
    """`arguments` starts with the scale, the causal flag and the window."""
    results, rotary = [], options.pop("rotary", [None])
    for b in range(len(q)):
        end = caches[0].shape[1] if lengths is None else int(lengths[b])
        new_count = 0 if new_rows[0] is None else new_rows[0].shape[1]
        slots = torch.arange(end + new_count)
        if table is None:
            index = torch.full_like(slots, b if indices is None else int(indices[b])), slots
        else:
            index = table[b, slots // caches[0].shape[1]].long(), slots % caches[0].shape[1]
        query = q[b]
        if new_count:
            key, value = (rows[b] for rows in new_rows)
            if rotary[0] is not None:
                has_own_rows = arguments[1] or tuple(arguments[2]) != (-1, -1)
                query = rotate(query, slots[end:] if has_own_rows else [end], *rotary)
                key = rotate(key, slots[end:], *rotary)
            for cache, rows in zip(caches, (key, value), strict=True):
                cache[index[0][end:], index[1][end:]] = rows
        begin = 0 if left_pads is None else int(left_pads[b])
        results.append(
            attend(
                query,
                *(c[index][begin:] for c in caches),
                *arguments,
                **select_sequence(options, b),
            )
        )
    return tuple(map(torch.stack, zip(*results, strict=True)))
