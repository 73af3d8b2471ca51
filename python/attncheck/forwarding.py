"""Detects the keywords that a kernel accepts through **kwargs, or without a signature.

A keyword is accepted if passing it gives a different result from passing an unknown keyword. This
handles both a wrapper whose callee rejects unknown keywords and a function that ignores them.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from attncheck import abi
from attncheck.abi import Call
from attncheck.arrays import Arrays
from attncheck.parameter_names import Role
from attncheck.probing import Probe, ProbeRequest, ProbeResult, are_weights_close
from attncheck.refusal import is_deliberate_refusal
from attncheck.tables import (
    get_kv_len,
)

UNKNOWN_KEYWORD = "attncheck_unknown_keyword"
_MISSING_ARGUMENTS = re.compile(r"missing \d+ required [\w-]+ arguments?: (.*)")

# Makes a keyword's value for a probe call.
Sample = Callable[[Call], Any]


class OpaqueValue:
    """Raises on any use, which shows that a keyword is read even if its effect is small."""

    def __bool__(self) -> bool:
        raise TypeError("the value of a probe keyword was read")


def list_samples(role: Role | None, arrays: Arrays) -> list[Sample]:
    """Returns values that have an effect under the common interpretations of `role`."""

    def make_mask_sample(value: float, axes: slice) -> Sample:
        def make_mask(call: Call) -> Any:
            shape = (*call.q.shape[:3], get_kv_len(call))[axes]
            dtype = abi.BOOL if isinstance(value, bool) else call.q.dtype
            return arrays.make_filled_array(shape, value, dtype)

        return make_mask

    def make_constant_sample(value: Any) -> Sample:
        return lambda _: value

    if role in (Role.MASK, Role.BIAS, Role.KEY_PADDING_MASK):
        axes = slice(None, None, 3 if role is Role.KEY_PADDING_MASK else 1)
        return [make_mask_sample(value, axes) for value in (False, True, -math.inf)]
    constants: dict[Role | None, tuple[Any, ...]] = {
        None: (None, OpaqueValue()),
        Role.CAUSAL: (True, False),
        Role.SCALE: (0.7,),
        Role.AMBIGUOUS_SCALE: (0.7,),
        Role.WINDOW: ((2, 1), 2),
        Role.WINDOW_LEFT: (2,),
        Role.WINDOW_RIGHT: (1,),
        Role.SOFTCAP: (0.05,),
        Role.GROUPED_HEADS: (True,),
        Role.DROPOUT: (0.0,),
        Role.TUNING_FLAG: (True, OpaqueValue()),
        Role.TILE_SIZE: (32, OpaqueValue()),
    }
    return [make_constant_sample(value) for value in constants.get(role, (2, OpaqueValue()))]


def parse_missing_names(result: ProbeResult) -> list[str]:
    """Returns the required parameters that a wrapper's callee reports as missing."""
    match = _MISSING_ARGUMENTS.search(str(result)) if isinstance(result, TypeError) else None
    return re.findall(r"'(\w+)'", match[1]) if match else []


def _is_same_result(result: ProbeResult, control: ProbeResult) -> bool:
    if isinstance(result, BaseException) or isinstance(control, BaseException):
        return type(result) is type(control)
    return are_weights_close(result, control)


class KeywordFinder:
    """Probes for keywords. `samples` is shared with Kernel, which adds its entries to each call."""

    def __init__(self, probe: Probe, arrays: Arrays, samples: dict[str, Sample]) -> None:
        self._probe = probe
        self._arrays = arrays
        self._samples = samples

    def find_names(self, names: Sequence[str], role: Role | None, has_causal: bool) -> list[str]:
        """Returns the subset of `names`, all synonyms for `role`, that the kernel accepts."""
        request = ProbeRequest(has_scores=True, is_grouped=role is Role.GROUPED_HEADS)
        found: set[str] = set()
        for sample in list_samples(role, self._arrays):
            # Some keywords are read only in a causal call.
            for causal in (False, True)[: 1 + has_causal]:
                remaining = [name for name in names if name not in found]
                variant = replace(request, causal=causal)
                control = self._run_with_keywords([UNKNOWN_KEYWORD], sample, variant)
                is_rejected = isinstance(control, BaseException)
                if is_rejected or not _is_same_result(
                    self._run_with_keywords(remaining, sample, variant), control
                ):
                    found |= {n for n in remaining if self._has_effect(n, sample, variant, control)}
                if is_rejected:
                    break
        return [name for name in names if name in found]

    def rejects_unknown_keywords(self) -> bool:
        result = self._run_with_keywords([UNKNOWN_KEYWORD], lambda _: True, ProbeRequest())
        return isinstance(result, BaseException)

    def _has_effect(
        self, name: str, sample: Sample, request: ProbeRequest, control: ProbeResult
    ) -> bool:
        result = self._run_with_keywords([name], sample, request)
        if isinstance(result, BaseException) and not isinstance(control, BaseException):
            # A function that accepts any keyword may refuse those that it does not implement.
            return not is_deliberate_refusal(result)
        return not _is_same_result(result, control)

    def _run_with_keywords(
        self, names: Sequence[str], sample: Sample, request: ProbeRequest
    ) -> ProbeResult:
        self._samples.update(dict.fromkeys(names, sample))
        result = self._probe.run_request(request)
        self._samples.clear()
        return result
