"""Probes the maximum length that a model's position table, mask buffer and cache support."""

import time
from dataclasses import replace

from attncheck.length_limit import find_length_limit
from attncheck.models import ModelRunner
from attncheck.models.plain import LENGTH_NAMES
from attncheck.parameter_matching import find_integer_attribute

MAX_PROBED_LENGTH = 1100
# An exception at a shorter length is a cache bug, not a capacity limit.
MIN_CACHE_CAPACITY = 24
CACHE_PROBE_SECONDS = 5


def find_max_length(runner: ModelRunner) -> int | None:
    position_counts = set()

    def accepts_length(length: int) -> bool:
        out = runner.run_request(runner.make_request(length)).out
        position_count = out.shape[1] if out.ndim == 3 else 1
        position_counts.add(position_count)
        return position_count in (1, length)  # Some models crop a long input.

    # A constant in the file may belong to another model, so it only bounds the search.
    bound = find_integer_attribute(runner.model, LENGTH_NAMES)
    limit = find_length_limit(accepts_length, min(bound or MAX_PROBED_LENGTH, MAX_PROBED_LENGTH))
    if not limit and position_counts == {1}:
        # Truncation is undetectable from the last position's output, so trust `block_size`. In
        # other models it may be a tile size.
        limit = find_integer_attribute(runner.model, "block_size")
    limit = limit or bound
    if "cache" in runner.takes:
        return (
            _find_cache_capacity(runner, min(limit or MAX_PROBED_LENGTH, MAX_PROBED_LENGTH))
            or limit
        )
    return limit


def _find_cache_capacity(runner: ModelRunner, max_length: int) -> int | None:
    source = runner.make_request(2)
    deadline = time.process_time() + CACHE_PROBE_SECONDS
    for past in range(max_length):
        request = replace(runner.make_request(past + 1), use_cache=True, past=past)
        try:
            runner.run_request(replace(request, source_ids=source.ids, source_real=source.real))
        except Exception:
            return past if past >= MIN_CACHE_CAPACITY else None
        if time.process_time() > deadline:
            break
    return None
