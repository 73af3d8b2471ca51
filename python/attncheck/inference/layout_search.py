"""Finds the layouts of a kernel's inputs and output from the inputs on which the output depends.

No value is compared with a reference, so a kernel with a wrong scale, mask or normalization still
gets its own layout, and fails in the checks.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from attncheck.arguments import Settings
from attncheck.arrays import Arrays
from attncheck.binding.bound_kernel import BoundKernel, get_default_settings, has_token_pages
from attncheck.binding.layout import Layout
from attncheck.binding.roles import OFFSET_ROLES, PAGE_ROLES, find_role
from attncheck.binding.serving_values import DESCALE_SHAPES, FORMATS
from attncheck.binding.settings import get_result_elements
from attncheck.binding.signature import KernelSignature
from attncheck.inference.probe_call import CallShape, ProbeCall, count_nonzero
from attncheck.inference.results import list_lse_buffer_layouts
from attncheck.inference.serving import list_index_layouts
from attncheck.probe_shapes import generate_probe_shapes, list_probe_dtypes

# (batch, heads, q_len, kv_len, head_dim). Distinct sizes make a result's shape identify its axes.
PREFILL_SIZES = ((2, 4, 128, 128, 64), (1, 4, 256, 256, 128), (2, 4, 8, 8, 16), (2, 8, 64, 64, 32))
DECODE_SIZES = ((2, 4, 1, 128, 64), (1, 8, 1, 256, 128))
# Each list is in order of preference.
BATCHED_LAYOUTS = ("bhld", "blhd", "lbhd")
MERGED_LAYOUTS = ("bl(hd)", "lb(hd)", "(bh)ld", "l(hd)")  # These need a count of heads.
REDUCED_LAYOUTS = ("bld", "lhd", "ld")
PACKED_LAYOUTS = ("lhd", "hld", "l(hd)", "bhld", "blhd", "ld")
DECODE_LAYOUTS = (
    ("bhd", "bhld"),
    ("bhd", "blhd"),
    ("hd", "lhd"),
    ("hd", "hld"),
    ("bd", "bld"),
    ("d", "ld"),
)
PAGE_LAYOUTS = ("blhd", "bhld", "hbld")
MIXED_LAYOUTS = (("blhd", "bhld"), ("bhld", "blhd"))
PAGE_SIZES = (16, 256, 64, 32)


class Evidence(NamedTuple):
    """Compared as a tuple; greater is better."""

    mixes_positions: bool
    # Outranks the next two, so that a layout with fewer axes cannot hide a leak between heads.
    axis_count: int
    isolates_values: bool
    isolates_scores: bool


@dataclass
class LayoutMatch:
    bound: BoundKernel
    shape: CallShape
    evidence: Evidence


def list_layout_settings(
    signature: KernelSignature, storage: Settings, has_heads: bool
) -> list[Settings]:
    is_packed, is_paged = "packed" in storage, "paged" in storage
    known = PACKED_LAYOUTS if is_packed else BATCHED_LAYOUTS + MERGED_LAYOUTS + REDUCED_LAYOUTS
    layouts = tuple(text for text in known if has_heads or "(" not in text)
    if "qkv" in signature.input_roles:
        return [
            {"layout": text} for plain in layouts for text in Layout(plain).list_joined_layouts(3)
        ]
    pairs = [(text, text) for text in layouts]
    if is_paged:
        q_layouts: tuple[str, ...] = ("lhd",) if is_packed else ("blhd", "bhld", "bhd", "hd")
        page_layouts = ("bhd", "blhd") if has_token_pages(signature) else PAGE_LAYOUTS
        if has_token_pages(signature) and not is_packed:
            q_layouts = ("bhd",)  # Without offsets, a kernel over a pool of keys is a decoder.
        pairs = list(itertools.product(q_layouts, page_layouts))
        pairs += [] if is_packed else [("bd", "bld"), ("d", "bld")]
    elif not is_packed:
        pairs += [*MIXED_LAYOUTS, *DECODE_LAYOUTS]
    if "kv" in signature.input_roles:
        pairs = [(q, text) for q, kv in pairs for text in Layout(kv).list_joined_layouts(2)]
    settings = [{"layout": q} | ({} if q == kv else {"kv_layout": kv}) for q, kv in pairs]
    if "k" in signature.input_roles and not storage:
        settings.append({"layout": "bhld", "k_layout": "bhdl"})
    return settings


def list_lse_settings(signature: KernelSignature, layout: Settings) -> list[Settings]:
    if not signature.is_required("lse_buffer"):
        return [{}]
    return [{"lse_layout": text} for text in list_lse_buffer_layouts(Layout(layout["layout"]))]


def list_storage_settings(signature: KernelSignature) -> list[Settings]:
    """Optional offsets or page tables are always passed only if no call succeeds without them."""
    required = get_default_settings(signature)
    packed = {"packed": "yes"} if signature.names.keys() & OFFSET_ROLES else {}
    paged = {"paged": "yes"} if signature.names.keys() & PAGE_ROLES else {}
    candidates = [required, required | packed, required | paged, required | packed | paged]
    return [settings for i, settings in enumerate(candidates) if settings not in candidates[:i]]


def list_format_settings(signature: KernelSignature, arrays: Arrays) -> list[list[Settings]]:
    """Returns groups of alternatives. The first is for a kernel that also takes float inputs."""
    if not signature.names.keys() >= {"k_descale", "v_descale"}:
        return [[{}]]
    words = [word for word, (_, dtype) in FORMATS.items() if arrays.has_dtype(dtype)]
    words += ["fp8_q"] * ("e4m3" in words and "q_descale" in signature.names)
    return [
        [{}],
        *(
            [{"required_format": word, "descale": shape} for shape in DESCALE_SHAPES]
            for word in words
        ),
    ]


def list_index_settings(signature: KernelSignature, layout: Settings) -> list[Settings]:
    if not signature.is_required("topk_indices"):
        return [{}]
    return [{"indices_layout": text} for text in list_index_layouts(layout["layout"])]


def list_mask_settings(signature: KernelSignature) -> list[Settings]:
    """Returns the neutral masks to try, since a required mask parameter may reject None."""
    roles = [find_role(p.name) for p in signature.parameters.values() if p.is_required]
    prefixes = [role for role in roles if role in ("mask", "key_padding_mask", "bias")]
    return [{}] + [
        {
            f"{prefix}_{key}": value
            for prefix in prefixes
            for key, value in (("required", "yes"), ("axes", axes), ("polarity", polarity))
        }
        for axes in ("qk", "bk", "bqk", "bhqk")
        for polarity in ("none", "true_visible", "true_hidden")
        if prefixes
    ]


def list_window_settings(signature: KernelSignature) -> list[Settings]:
    """A window parameter with no default is a pair or an integer."""
    is_required = any(
        p.is_required and find_role(p.name) == "window" for p in signature.parameters.values()
    )
    return [{}, {"window_meaning": "left"}] if is_required else [{}]


def list_shapes(arrays: Arrays, supports: str, fixed_sizes: dict[str, Any]) -> list[CallShape]:
    dtypes = [i.array_library_name for i in list_probe_dtypes() if arrays.has_dtype(i.code)]
    shapes = [
        replace(CallShape(*sizes, dtype, causal), **fixed_sizes)
        for causal in (False, True)
        for sizes in (*PREFILL_SIZES, *DECODE_SIZES)
        for dtype in dtypes
    ]
    shapes.sort(key=lambda shape: shape.q_len == 1)
    if allowed := [shape for shape in shapes if shape.satisfies_constraints(supports)]:
        return list(dict.fromkeys(allowed))
    return [CallShape(**vars(s)) for s in generate_probe_shapes(supports) if s.dtype in dtypes]


def fit_shape(shape: CallShape, bound: BoundKernel) -> CallShape | None:
    """Sets the size of each axis that the layout omits to 1."""
    axes = bound.layout.axes
    if ("l" not in axes and shape.q_len > 1) or (bound.has_one_length() and shape.q_len == 1):
        return None
    batch = shape.batch if "b" in axes and not bound.is_packed else 1
    return replace(shape, batch=batch, heads=shape.heads if "h" in axes else 1)


class LayoutSearch:
    """`fixed_sizes` holds fields of CallShape that the target's attributes determine."""

    def __init__(
        self, signature: KernelSignature, arrays: Arrays, supports: str, fixed_sizes: dict[str, int]
    ) -> None:
        self._signature = signature
        self._arrays = arrays
        self._shapes = list_shapes(arrays, supports, fixed_sizes)
        self._has_heads = bool({*signature.names, *fixed_sizes} & {"heads", "head_dim"})
        self.errors: list[tuple[BoundKernel, CallShape, BaseException]] = []
        self.has_foreign_result = False  # True if a result was another library's array

    def _generate_rounds(self) -> Iterator[tuple[list[BoundKernel], CallShape]]:
        signature = self._signature
        groups = list_format_settings(signature, self._arrays)
        for storage, formats in itertools.product(list_storage_settings(signature), groups):
            layouts = list_layout_settings(signature, storage, self._has_heads)
            candidates = [
                BoundKernel(
                    signature,
                    self._arrays,
                    storage
                    | layout
                    | lse
                    | mask
                    | window
                    | quantized
                    | index
                    | {"result_dtype": "wider"},
                )
                for layout in layouts
                for lse in list_lse_settings(signature, layout)
                for mask in list_mask_settings(signature)
                for window in list_window_settings(signature)
                for quantized in formats
                for index in list_index_settings(signature, layout)
            ]
            has_causal = "causal" in candidates[0].get_capabilities()
            page_sizes = PAGE_SIZES if "paged" in storage else PAGE_SIZES[:1]
            for page_size in (1,) if has_token_pages(signature) else page_sizes:
                for bound in candidates:
                    bound.probe_page_size = page_size
                for shape in self._shapes:
                    if has_causal or not shape.causal or self._shapes[0].causal:
                        yield candidates, shape

    def find_match(self) -> LayoutMatch | None:
        """Returns the candidate with the best evidence, or None if every call failed."""
        best: LayoutMatch | None = None
        accepted: set[BoundKernel] = set()
        for candidates, round_shape in self._generate_rounds():
            for bound in candidates:
                shape = None if bound in accepted else fit_shape(round_shape, bound)
                if shape and (match := self._evaluate_candidate(bound, shape)):
                    accepted.add(bound)
                    best = match if not best or match.evidence > best.evidence else best
                    if all(best.evidence):
                        return best
            if best and best.evidence.mixes_positions:
                break
        return best

    def _bind_output(self, probe: ProbeCall, bound: BoundKernel) -> BoundKernel:
        """Returns `bound` with the result element and the layout that have the output's shape."""
        if "out" in bound.names:
            return bound
        plain_layout = bound.out_layout.text
        texts = [plain_layout, *BATCHED_LAYOUTS, *MERGED_LAYOUTS, "lhd", "hld", "bhd", "b(hd)"]
        layouts = [layout for layout in map(Layout, texts) if layout.covers_sizes(probe.out.shape)]
        for key, element in get_result_elements(probe.result).items():
            shape = tuple(getattr(element, "shape", ()))
            if layout := next(
                (x for x in layouts if x.compute_shape(probe.out.shape) == shape), None
            ):
                self.has_foreign_result |= not self._arrays.is_native_array(element)
                settings = {"result": key}
                if layout.text != plain_layout:
                    settings["out_layout"] = layout.text
                return bound.with_settings(settings)
        return bound

    def _evaluate_candidate(self, bound: BoundKernel, shape: CallShape) -> LayoutMatch | None:
        # V is nonzero in one column of one head, on every second key.
        column, first_key = min(1, shape.head_dim - 1), int(shape.q_len == 1)
        probe = ProbeCall(bound, shape)
        probe.v[0, 0, first_key::2, column] = 1
        if not (error := probe.invoke_kernel()):
            bound = self._bind_output(probe, bound)
            error = probe.store_results(bound)
        if error:
            self.errors.append((bound, shape, error))
            return None
        mixes_positions = count_nonzero(probe.out[:, :, 1 - first_key :: 2, column]) > 0
        if shape.q_len == 1:
            # With one query, only averaging shows that keys were mixed.
            mixes_positions = (
                count_nonzero(probe.out[..., column] * (probe.out[..., column] - 1)) > 0
            )
        expected = [float(x) for x in probe.out[0, 0, :, column]]
        isolates_values = count_nonzero(probe.out) == count_nonzero(probe.out[0, 0, :, column])
        # Scores in every other head must not change that head's output.
        probe = ProbeCall(bound, shape)
        probe.v[0, 0, first_key::2, column] = probe.q[...] = probe.k[:, :, ::2] = 1
        probe.q[0, 0] = probe.k[0, 0] = 0
        isolates_scores = not probe.run_kernel() and not any(
            abs(float(x) - y) > 0.01
            for x, y in zip(probe.out[0, 0, :, column], expected, strict=True)
        )
        axis_count = 1 + ("b" in bound.layout.axes) + ("h" in bound.layout.axes)
        if "(hd)" in bound.layout.text and not (isolates_scores or "heads" in bound.names):
            axis_count = 0  # A single-head kernel may also take `head_dim`.
        return LayoutMatch(
            bound,
            shape,
            Evidence(
                mixes_positions, axis_count * mixes_positions, isolates_values, isolates_scores
            ),
        )
