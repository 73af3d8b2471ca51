"""py: backends for the tests, correct and faulty."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
from numpy_attention import attention

import attncheck


@attncheck.backend(
    takes="groups mask_dtype", supports="kv_len<=300 q_len<=300 batch<=40 lse=0|weights=0"
)
def accepts_every_argument(
    q, k, v, scale, causal, bottom_right, prefix, window_left, window_right, chunk, kv_begin,
    kv_end, q_begin, q_end, kv_hole, q_document, kv_document, mask, bias, softcap, alibi_slopes,
    sinks, q_offsets, kv_offsets, page_table, k_new, v_new, return_weights, out_dtype,
):  # fmt: skip
    """Resolves packing, paging and appending, then delegates to attncheck.reference."""
    options = dict(locals())
    for name in "q k v q_offsets kv_offsets page_table k_new v_new return_weights".split():  # noqa: SIM905
        del options[name]
    batch = len(q) if q_offsets is None else len(q_offsets) - 1
    for cache, new in ((k, k_new), (v, v_new)) if k_new is not None else ():
        for b, i in np.ndindex(batch, q.shape[2]):
            j, size = kv_end[b] - q.shape[2] + i, cache.shape[2]
            page, slot = (b, j) if page_table is None else (page_table[b, j // size], j % size)
            cache[page, :, slot] = new[b, :, i]
    if page_table is not None:
        k, v = (
            x[page_table].swapaxes(1, 2).reshape(batch, x.shape[1], -1, x.shape[3]) for x in (k, v)
        )
    if kv_offsets is not None:
        (k, options["kv_end"]), (v, _) = (
            unpack_sequences(k, kv_offsets),
            unpack_sequences(v, kv_offsets),
        )
    if q_offsets is not None:
        q, options["q_end"] = unpack_sequences(q, q_offsets)
    out = attncheck.reference(q, k, v, **options).out.astype(out_dtype)
    if q_offsets is not None:
        return np.concatenate([out[b, :, :n] for b, n in enumerate(options["q_end"])], 1)[None]
    if not return_weights:
        return out
    identity = np.broadcast_to(np.eye(k.shape[2]), (*k.shape[:3], k.shape[2]))
    return out, attncheck.reference(q, k, identity, **options).out.astype(out_dtype)


def unpack_sequences(packed, offsets):
    lengths = np.diff(offsets)
    padded = np.zeros(
        (len(lengths), packed.shape[1], max(1, *lengths), packed.shape[3]), packed.dtype
    )
    for b, length in enumerate(lengths):
        padded[b, :, :length] = packed[0, :, offsets[b] : offsets[b + 1]]
    return padded, lengths


def returns_lse(q, k, v, *, scale, return_lse=False):
    scores = scale * (q.astype(np.float64) @ k.astype(np.float64).swapaxes(2, 3))
    lse = np.logaddexp.reduce(scores, axis=3).astype(np.promote_types(q.dtype, np.float32))
    out = attention(q, k, v, scale=scale)
    return (out, lse) if return_lse else out


def floods_output(q, k, v, *, scale):
    print("x" * 100_000)
    os.write(2, b"\xff\x00")
    return attention(q, k, v, scale=scale)


def supports_only_float32(q, k, v, *, scale):
    if q.dtype != np.float32:
        raise NotImplementedError("float32 only")
    return attention(q, k, v, scale=scale)


def raises_when_causal(q, k, v, *, scale, causal=False):
    if causal:
        raise ValueError(f"no causal mask for {q.shape[2]} queries")
    return attention(q, k, v, scale=scale)


def aborts_when_causal(q, k, v, *, scale, causal=False):
    if causal:
        with open(os.environ["CALL_LOG"], "a") as log:
            print("abort", file=log)
        print("Check failed: !causal", *["  @ a frame"] * 40, sep="\n", flush=True)
        os.abort()
    return attention(q, k, v, scale=scale)


def _interrupt_unless_first_call() -> None:
    log = Path(os.environ["CALL_LOG"])
    if log.exists():
        os.kill(os.getppid(), signal.SIGINT)
        signal.pause()
    log.touch()


def aborts_then_interrupts_parent(q, k, v):
    _interrupt_unless_first_call()
    os.abort()


def hangs_then_interrupts_parent(q, k, v):
    _interrupt_unless_first_call()
    signal.pause()


def calls_sys_exit(q, k, v):
    sys.exit("gave up")


def returns_wrong_shape(q, k, v, *, scale):
    return attention(q, k, v, scale=scale)[0]


def returns_wrong_dtype(q, k, v, *, scale):
    return attention(q, k, v, scale=scale).astype(np.int8)


def returns_none(q, k, v):
    pass


def modifies_q(q, k, v, *, scale):
    out = attention(q, k, v, scale=scale)
    q[...] = 7
    return out


def writes_past_out(q, k, v, *, scale, out):
    out[...] = attention(q, k, v, scale=scale)
    np.lib.stride_tricks.as_strided(out, (2,), (-out.itemsize,))[1] = 0


def attends_to_next_key(q, k, v, *, scale, causal=False):
    mask = np.tri(q.shape[2], k.shape[2], 1, dtype=bool) if causal else None
    return attention(q, k, v, scale=scale, mask=mask)


def logs_calls(q, k, v, *, scale, causal=False, mask=None):
    tensors = [x for x in (q, k, v, mask) if x is not None]
    with open(os.environ["CALL_LOG"], "a") as log:
        shape = [(x.shape, x.dtype.name) for x in tensors], scale, causal
        print(shape, hash(q.tobytes()), hash(mask is None or mask.tobytes()), sep="|", file=log)
    return attention(q, k, v, scale=scale, causal=causal, mask=mask)


def accepts_two_arguments(q, k):
    pass


def requires_unknown_argument(q, k, v, temperature):
    pass


def omits_kv_document(q, k, v, q_document=None):
    pass


def computes_in_float32(q, k, v, *, scale):
    return attention(*(x.astype(np.float32) for x in (q, k, v)), scale=scale).astype(q.dtype)


def requires_visible_first_tile(q, k, v, *, scale, mask=None):
    out = attention(q, k, v, scale=scale, mask=mask)
    if mask is not None:
        mask = np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))
        out[mask.any(axis=3) & ~mask[..., :8].any(axis=3)] = np.nan
    return out


def requires_contiguous_inputs(q, k, v, *, scale):
    assert all(x.flags.c_contiguous for x in (q, k, v)), "not contiguous"
    return attention(q, k, v, scale=scale)
