"""Selects a part of a call on its own device, so that only that part is copied and checked."""

import random
from typing import Any, NamedTuple

from attncheck.monitoring.call_reader import Arguments
from attncheck.oracle import is_tensor
from attncheck.tables import list_tensors

# Converting a key costs about as much as computing its scores for this many queries.
MIN_CHARGED_QUERIES = 16
SHAPE_SOURCES = {"bias": "mask", "dout": "out", "dq": "q", "dk": "k", "dv": "v"}


class Sample(NamedTuple):
    arguments: Arguments
    origin: tuple[int, int, int]  # the sequence, head and query at which it starts


def estimate_scores(arguments: Arguments) -> int:
    batch, heads, q_len, _ = arguments["q"].shape
    kv_len = arguments["k"].shape[2]
    if "page_table" in arguments:
        kv_len *= arguments["page_table"].shape[1]
    return int(batch * heads * max(q_len, MIN_CHARGED_QUERIES) * kv_len)


def slice_axis(arguments: Arguments, axis: str, begin: int, end: int) -> Arguments:
    """`axis` is a name from the tensor table. An axis along which a mask broadcasts is kept."""
    sliced = dict(arguments)
    shapes = {info.name: info.shape for info in list_tensors()}
    for name, array in arguments.items():
        shape = shapes.get(SHAPE_SOURCES.get(name, name), [])
        if axis not in shape or (name in ("mask", "bias") and array.shape[shape.index(axis)] == 1):
            continue
        index = (slice(None),) * shape.index(axis)
        sliced[name] = array[(*index, slice(begin, end)) if index else slice(begin, end)]
    return sliced


def gather_pages(pool: Any, pages: Any, length: int) -> Any:
    """Returns [1, heads, length, dim] from `pool`, which is [pages, heads, page_size, dim]."""
    _, heads, page_size, size = pool.shape
    used_pages = pages[: max(1, -(-length // page_size))]
    used_pages = used_pages.long() if is_tensor(used_pages) else used_pages
    return pool[used_pages if length else slice(1)].swapaxes(0, 1).reshape(1, heads, -1, size)


def select_sequence(arguments: Arguments, index: int) -> Arguments:
    """Returns sequence `index` as a call that is neither packed nor paged."""
    arguments = dict(arguments)
    q_offsets, kv_offsets, table = (
        arguments.pop(name, None) for name in ("q_offsets", "kv_offsets", "page_table")
    )
    # These have no batch axis.
    unbatched: Arguments = {}
    for axis, offsets in (("q_len", q_offsets), ("kv_len", kv_offsets)):
        if offsets is not None:
            sliced = slice_axis(arguments, axis, int(offsets[index]), int(offsets[index + 1]))
            unbatched |= {
                name: array for name, array in sliced.items() if array is not arguments[name]
            }
    if table is not None:
        length = int(arguments["kv_end"][index])
        unbatched |= {name: gather_pages(arguments[name], table[index], length) for name in "kv"}
    return slice_axis(arguments, "batch", index, index + 1) | unbatched


def select_queries(arguments: Arguments, begin: int, end: int) -> tuple[Arguments, int]:
    """Keeps at least the queries in [begin, end) of one sequence, at their positions.

    Returns the index of the first query slot too.
    """
    # The gradients of K and V are sums over all queries.
    arguments = {name: value for name, value in arguments.items() if name not in ("dk", "dv")}
    q_len, kv_len = arguments["q"].shape[2], arguments["k"].shape[2]
    q_begin, q_end, kv_end = (
        int(arguments.get(name, [default])[0])
        for name, default in (("q_begin", 0), ("q_end", q_len), ("kv_end", kv_len))
    )
    has_window = max(arguments.get("window_left", -1), arguments.get("window_right", -1)) >= 0
    is_positional = (
        has_window
        or arguments.get("causal")
        or arguments.get("chunk")
        or "alibi_slopes" in arguments
    )
    first_slot = begin
    if is_positional and not arguments.get("bottom_right"):
        first_slot = 0  # The earlier queries become pads, which cost little.
    elif (
        is_positional
        and arguments.get("causal")
        and not arguments.get("prefix")
        and 0 < q_end - end < kv_end
    ):
        arguments["kv_end"] = [kv_end - (q_end - end)]  # Only the later queries see the later keys.
    elif is_positional and end < q_end:
        end = q_end  # Positions count from the last query.
    arguments = slice_axis(arguments, "q_len", first_slot, end)
    arguments["q_begin"] = [min(max(q_begin, begin), end) - first_slot]
    arguments["q_end"] = [min(max(q_end, first_slot), end) - first_slot]
    return arguments, first_slot


def find_non_finite_row(arguments: Arguments) -> tuple[int, int, int] | None:
    """Returns the sequence, head and query of a result that is not finite, if there is one."""
    for name in ("out", "dq", "dk", "dv"):
        if name not in arguments:
            continue
        is_non_finite = (arguments[name] * 0 != 0).any(-1)
        if not is_non_finite.any():
            continue
        _, heads, length = is_non_finite.shape
        sequence, rest = divmod(int((is_non_finite * 1).argmax()), heads * length)
        head, slot = divmod(rest, length)
        offsets = arguments.get("kv_offsets" if name in ("dk", "dv") else "q_offsets")
        if offsets is not None:
            sequence = int((offsets[1:-1] <= slot).sum())
            slot -= int(offsets[sequence])
        return (
            sequence,
            head * (arguments["q"].shape[1] // heads),
            0 if name in ("dk", "dv") else slot,
        )
    return None


def select_sample(
    arguments: Arguments,
    max_scores: float,
    generator: random.Random,
    row: tuple[int, int, int] | None,
) -> Sample:
    """Returns a part with about `max_scores` scores that contains `row`, or a random row."""
    if estimate_scores(arguments) <= max_scores:
        return Sample(arguments, (0, 0, 0))
    heads, kv_heads = arguments["q"].shape[1], arguments["k"].shape[1]
    if heads % kv_heads:
        raise ValueError("key heads do not divide query heads")
    batch = len(arguments["q_offsets"]) - 1 if "q_offsets" in arguments else len(arguments["q"])
    sequence = row[0] if row else generator.randrange(batch)
    arguments = select_sequence(arguments, sequence)
    group = heads // kv_heads
    count = int(min(max(1, max_scores * kv_heads // max(1, estimate_scores(arguments))), kv_heads))
    first = (row[1] // group if row else generator.randrange(kv_heads)) // count * count
    arguments = slice_axis(arguments, "kv_heads", first, first + count)
    arguments = slice_axis(arguments, "heads", first * group, (first + count) * group)
    q_len, first_slot = arguments["q"].shape[2], 0
    query_count = int(
        max(MIN_CHARGED_QUERIES, q_len * max_scores // max(1, estimate_scores(arguments)))
    )
    if query_count < q_len:
        begin = (row[2] if row else generator.randrange(q_len)) // query_count * query_count
        arguments, first_slot = select_queries(arguments, begin, min(q_len, begin + query_count))
    return Sample(arguments, (sequence, first * group, first_slot))
