"""Finds the limits that a kernel states with `assert` or `raise`, as clauses of `supports`."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from attncheck.binding.bound_kernel import BoundKernel, has_token_pages
from attncheck.binding.refusals import is_stated_limit
from attncheck.inference.probe_call import CallShape, ProbeCall
from attncheck.tables import get_dtype_info, list_float_dtypes

HEAD_DIMS = (1, 2, 3, 4, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 320, 512)
LENGTHS = (1, 2, 3, 4, 8, 16, 17, 32, 48, 64, 96, 128, 129, 192, 256, 384, 512)
# A model's position table or causal buffer ends at a power of two.
LONG_LENGTHS = (768, 1024, 1280, 2048, 2304, 4096, 4352)
# After a probe that takes this long, longer ones are omitted.
MAX_PROBE_SECONDS = 0.25
COUNTS = (1, 2, 3, 4, 6, 8)
PAGE_SIZES = (1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256)
PAGED_KV_LEN = math.lcm(*PAGE_SIZES)


def fit_constraints(field: str, accepted: list[int], refused: list[int]) -> list[str]:
    """Returns a divisor and bounds that separate the two lists, or else the accepted values."""
    if not refused or not accepted:
        return []
    divisor, low, high = math.gcd(*accepted), min(accepted), max(accepted)
    multiples = [value for value in refused if value % divisor == 0]
    if low == high or any(low < value < high for value in multiples):
        # The constraint parser rejects a pair such as 16,384 as a thousands separator.
        separator = f"|{field}=" if len(accepted) == 2 and field != "head_dim" else ","
        return [f"{field}={separator.join(map(str, accepted))}"]
    constraints = [f"{field}%{divisor}=0"] if divisor > 1 else []
    constraints += [f"{field}>={low}"] * any(value < low for value in multiples)
    return constraints + [f"{field}<={high}"] * any(value > high for value in multiples)


class LimitFinder:
    """Varies one field at a time from `shape`, on which the kernel does not raise."""

    def __init__(
        self, bound: BoundKernel, shape: CallShape, supports: str, is_decoder: bool
    ) -> None:
        self._bound = bound
        self._shape = shape
        self._supports = " ".join(
            [supports, *(c for c in bound.list_constraints() if "with_" not in c)]
        )
        self._is_decoder = is_decoder
        self.has_wider_result = False
        self.limits: list[str] = []

    def _is_allowed(self, shape: CallShape) -> bool:
        return shape.satisfies_constraints(" ".join([self._supports, *self.limits]))

    def _get_error(self, **changes: Any) -> BaseException | None:
        shape = replace(self._shape, **changes)
        if not self._is_allowed(shape):
            return None
        return self._run_probe(ProbeCall(self._bound, shape))

    def _run_probe(self, probe: ProbeCall) -> BaseException | None:
        if error := probe.invoke_kernel():
            return error
        itemsize = get_dtype_info(probe.shape.dtype).byte_count
        output = self._bound.find_output(probe.result)
        self.has_wider_result |= output is not None and output.dtype.itemsize > itemsize
        return probe.store_results(self._bound)

    def _is_refused(self, **changes: Any) -> bool:
        error = self._get_error(**changes)
        return error is not None and is_stated_limit(error)

    def _is_accepted(self, **changes: Any) -> bool:
        return self._is_allowed(replace(self._shape, **changes)) and not self._is_refused(**changes)

    def _find_size_limits(
        self, field: str, values: Sequence[int], make_changes: Callable[[int], dict[str, int]]
    ) -> list[str]:
        # A bound or a divisor excludes one of these three. Most kernels have neither.
        samples = {values[0], max(value for value in values if value % 2), values[-1]}
        sample_changes: Iterable[dict[str, Any]] = map(make_changes, sorted(samples))
        if all(self._is_accepted(**changes) for changes in sample_changes):
            return []
        accepted: list[int] = []
        refused: list[int] = []
        for value in values:
            changes: dict[str, Any] = make_changes(value)
            if self._is_allowed(replace(self._shape, **changes)):
                (refused if self._is_refused(**changes) else accepted).append(value)
        return fit_constraints(field, accepted, refused)

    def _add_field_limits(self, field: str, values: Iterable[int]) -> None:
        sizes = sorted({*values, getattr(self._shape, field)})
        self.limits += self._find_size_limits(field, sizes, lambda value: {field: value})

    def _add_dtype_limits(self) -> None:
        dtypes = [info for info in list_float_dtypes() if self._bound.arrays.has_dtype(info.code)]
        accepted = [info for info in dtypes if not self._is_refused(dtype=info.array_library_name)]
        if accepted != dtypes:
            self.limits.append(f"dtype={','.join(info.name for info in accepted)}")

    def _find_length_relation(self, causal: bool) -> str:
        length = self._shape.kv_len
        errors = [
            self._get_error(q_len=q_len, kv_len=kv_len, causal=causal)
            for q_len, kv_len in ((length, 2 * length), (2 * length, length))
        ]
        refuses_fewer, refuses_more = (e is not None and is_stated_limit(e) for e in errors)
        # A kernel that raises in both directions offers self-attention only, unless its signature
        # has a KV cache or a separate length for the keys.
        has_kv_length = self._bound.names.keys() & {"kv_len", "kv_offsets"}
        is_self_attention = all(errors) and not (self._is_decoder or has_kv_length)
        if is_self_attention and self._get_error(
            q_len=2 * length, kv_len=2 * length, causal=causal
        ):
            is_self_attention = all(
                self._get_error(q_len=q_len, kv_len=kv_len, causal=causal)
                for q_len, kv_len in ((length // 2, length), (length, length // 2))
            )
        if is_self_attention or (refuses_fewer and refuses_more):
            return "q_len=kv_len"
        return "q_len<=kv_len" if refuses_more else "q_len>=kv_len" if refuses_fewer else ""

    def _add_length_relations(self) -> None:
        shape = self._shape
        if shape.q_len == 1:
            error = self._get_error(q_len=shape.kv_len)
            if error and (self._is_decoder or is_stated_limit(error)):
                self.limits.append("q_len=1")
            return
        if relation := self._find_length_relation(shape.causal):
            self.limits.append(relation)
            if relation == "q_len=kv_len" and self._bound.is_packed:
                self.limits.append("q_pad_right=pad_right")
        has_causal = "causal" in self._bound.kernel.get_capabilities()
        if has_causal and not shape.causal and (relation := self._find_length_relation(True)):
            self.limits.append(f"with_causal=0|{relation}")

    def _add_length_limits(self) -> None:
        shape = self._shape
        lengths = sorted({*LENGTHS, shape.kv_len})

        def make_changes(field: str, value: int) -> dict[str, int]:
            changes: dict[str, Any] = {field: value}
            is_independent = self._is_allowed(replace(shape, **changes))
            return changes if is_independent else {"q_len": value, "kv_len": value}

        limits = self._find_size_limits("q_len", lengths, lambda n: make_changes("q_len", n))
        if self._bound.is_paged and not has_token_pages(self._bound.signature):

            def select_page_size(page_size: int) -> dict[str, int]:
                self._bound.probe_page_size = page_size
                return {"kv_len": PAGED_KV_LEN}

            page_size = self._bound.probe_page_size
            limits += self._find_size_limits("page_size", PAGE_SIZES, select_page_size)
            self._bound.probe_page_size = page_size
        elif self._is_allowed(replace(shape, kv_len=2 * shape.kv_len)):
            limits += self._find_size_limits("kv_len", lengths, lambda n: make_changes("kv_len", n))
        else:
            limits += [limit.replace("q_len", "kv_len") for limit in limits]
        # A packed length is a sum over sequences, which no field constrains.
        self.limits += [limit for limit in limits if not self._bound.is_packed or "page" in limit]

    def _add_max_length(self) -> None:
        """Looks past LENGTHS for the maximum length of a kernel that has only self-attention."""
        for accepted, length in zip((LENGTHS[-1], *LONG_LENGTHS), LONG_LENGTHS, strict=False):
            start = time.monotonic()
            if self._is_refused(q_len=length, kv_len=length):
                self.limits += [f"q_len<={accepted}", f"kv_len<={accepted}"]
                return
            if time.monotonic() - start > MAX_PROBE_SECONDS:
                return

    def find_limits(self) -> list[str]:
        if self._shape.causal and self._is_refused(causal=False):
            self.limits.append("with_causal=1")
        self._add_field_limits("heads", COUNTS)
        if not self._bound.is_packed and "b" in self._bound.layout.axes:
            self._add_field_limits("batch", COUNTS[:3])
        # The remaining probes are cheaper with one head of one sequence.
        smallest = replace(self._shape, batch=1, heads=1)
        if self._is_allowed(smallest) and not self._get_error(batch=1, heads=1):
            self._shape = smallest
        self._add_dtype_limits()
        self._add_field_limits("head_dim", HEAD_DIMS)
        self._add_length_relations()
        self._add_length_limits()
        if "q_len=kv_len" in self.limits and not self._bound.is_packed:
            self._add_max_length()
        if self._is_refused(row_padding=16):
            self.limits.append("with_strides=0")
        if self._is_refused(inner_stride=2):
            self.limits.append("with_inner_strides=0")
        return self.limits


class BackwardLimitFinder(LimitFinder):
    """Finds the further limits of a training step. `supports` has those of the forward pass."""

    def _run_probe(self, probe: ProbeCall) -> BaseException | None:
        probe.request_gradients()
        error = probe.run_step()
        return error if error and is_stated_limit(error) else None

    def find_limits(self) -> list[str]:
        super().find_limits()
        has_causal = "causal" in self._bound.kernel.get_capabilities()
        self.limits += ["with_causal=0"] * (has_causal and self._is_refused(causal=True))
        if self._is_refused(heads=2 * self._shape.heads, group=2):
            self.limits.append("group=1")
        if self._is_refused(v_dim=self._shape.head_dim // 2):
            self.limits.append("v_dim=head_dim")
        return [f"backward=0|{limit}" for limit in self.limits]
