"""Finds the maximum sequence length of a model or mask builder that declares none."""

from collections.abc import Callable

FIRST_LENGTH = 4
GROWTH_FACTOR = 4


def find_length_limit(accepts_length: Callable[[int], bool], max_length: int) -> int | None:
    """Returns the length past which `accepts_length` is false or raises, if below `max_length`.

    A limit rejects every longer sequence. A failure at FIRST_LENGTH, or below an accepted length,
    is a bug rather than a limit, so the checks report it.
    """

    def is_length_accepted(length: int) -> bool:
        try:
            return accepts_length(length)
        except Exception:
            return False

    if not is_length_accepted(FIRST_LENGTH):
        return None
    accepted = FIRST_LENGTH
    while accepted < max_length:
        length = accepted * GROWTH_FACTOR
        length = max_length if 2 * length > max_length else length
        if not is_length_accepted(length):
            limit = _bisect_limit(is_length_accepted, accepted, length)
            if not any(map(is_length_accepted, (limit + 2, limit + 3, 2 * limit, 2 * limit + 1))):
                return limit
        accepted = length
    return None


def _bisect_limit(is_length_accepted: Callable[[int], bool], accepted: int, rejected: int) -> int:
    # Only an accepted length is slow to probe, and most limits are powers of two.
    while 2 * accepted < rejected and is_length_accepted(2 * accepted):
        accepted *= 2
    rejected = min(rejected, 2 * accepted)
    if not is_length_accepted(accepted + 1):
        return accepted
    while rejected - accepted > 1:
        middle = (accepted + rejected) // 2
        accepted, rejected = (
            (middle, rejected) if is_length_accepted(middle) else (accepted, middle)
        )
    return accepted


def format_length_limit(limit: int | None) -> str:
    """Returns constraint clauses for `supports`."""
    return f"q_len<={limit} kv_len<={limit}" if limit else ""
