"""Probes for what a signature does not state: causality, alignment, grouped heads and a V size."""

from dataclasses import replace

from attncheck.binding.bound_kernel import BoundKernel
from attncheck.binding.refusals import is_stated_limit
from attncheck.inference.probe_call import CallShape, ProbeCall, count_nonzero

RELATIVE_TOLERANCE = 0.02


def hides_later_keys(bound: BoundKernel, shape: CallShape) -> bool:
    """Returns whether the last keys reach late queries, but not early ones."""
    length = shape.kv_len
    probe = ProbeCall(bound, shape)
    probe.v[:, :, length * 3 // 4 :] = 1
    if shape.q_len != length or probe.run_kernel():
        return False
    return not count_nonzero(probe.out[:, :, : length // 2]) and count_nonzero(probe.out) > 0


def is_bottom_right(bound: BoundKernel, shape: CallShape, is_causal: bool) -> bool:
    """Probes with the causal rule if `is_causal`, and otherwise with a window."""
    length = shape.q_len
    probe = ProbeCall(bound, replace(shape, kv_len=2 * length, causal=is_causal))
    # The early queries see these keys if they are causal and bottom-right, or have a window and
    # are top-left.
    probe.v[:, :, length * 3 // 4 * is_causal : length] = 1
    probe.call.window_left = -1 if is_causal else 1
    if probe.run_kernel():
        return False
    return (count_nonzero(probe.out[:, :, length // 4 : length // 2]) > 0) == is_causal


def do_lengths_pad_queries(bound: BoundKernel, shape: CallShape) -> bool:
    """Returns whether the `kv_lens` parameter also ends the queries, as in self-attention."""
    length = shape.kv_len // 2
    if "kv_lens" not in bound.names or bound.is_packed or shape.q_len != shape.kv_len:
        return False
    probe = ProbeCall(bound, shape)
    probe.v[...] = 1
    probe.set_kv_length(length)
    if probe.run_kernel():
        return False
    return count_nonzero(probe.out) == count_nonzero(probe.out[:, :, :length]) > 0


def offers_grouped_heads(bound: BoundKernel, shape: CallShape) -> bool:
    """Returns whether each query head reads one of its sequence's key heads, right or wrong."""
    if "h" not in bound.layout.axes or "qkv" in bound.signature.input_roles:
        return False
    probe = ProbeCall(bound, replace(shape, group=2 if shape.heads % 2 == 0 else shape.heads))
    # Only the first key is nonzero, so a head index that overruns into the next key reads zero.
    probe.v[:, :, 0] = 1
    error = probe.run_kernel()
    if error and is_stated_limit(error):
        return False
    if "groups" in bound.get_capabilities() or bound.names.keys() & {"kv_heads", "group"}:
        return True
    last_rows, expected = probe.out[:, :, -1], float(probe.out[0, 0, -1, 0])
    return not error and bool((abs(last_rows - expected) < RELATIVE_TOLERANCE * expected).all())


def offers_value_size(bound: BoundKernel, shape: CallShape) -> bool:
    """Returns whether each output column reads its own column of V, in both size orders."""
    if "v" not in bound.signature.input_roles:
        return False
    for v_dim in (2 * shape.head_dim, max(1, shape.head_dim // 2)):
        probe = ProbeCall(bound, replace(shape, v_dim=v_dim))
        probe.v[..., v_dim // 2 :] = 1
        if probe.run_kernel():
            return False
        if not (abs(probe.out[0, 0, -1] - probe.v[0, 0, 0]) < RELATIVE_TOLERANCE).all():
            return False
    return True
