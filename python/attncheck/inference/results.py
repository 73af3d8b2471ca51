"""Identifies the log-sum-exp and the weights among the elements of a result."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from attncheck.arguments import Settings
from attncheck.binding.bound_kernel import BoundKernel
from attncheck.binding.layout import Layout
from attncheck.binding.settings import get_result_elements
from attncheck.inference.probe_call import CallShape, ProbeCall

# The last axis d has size 1 in a log-sum-exp, and is the key axis in weights.
LSE_AXES = ("bhl", "blh", "hl", "lh", "bl", "(bh)l", "bh", "l", "h", "b")
LSE_LAYOUTS = (*LSE_AXES, *(f"{axes}d" for axes in LSE_AXES))
WEIGHTS_LAYOUTS = ("bhld", "blhd", "hld", "bld", "(bh)ld", "bhd", "ld")


def find_layout(
    element: Any, texts: Iterable[str], sizes: Sequence[int], bound: BoundKernel
) -> str:
    shape = tuple(getattr(element, "shape", ()))
    # The layout must have each axis of the query, even one of size 1 in this probe.
    axes = set(bound.layout.axes) & set("hl" if bound.is_packed else "bhl")
    layouts = [
        x for x in map(Layout, texts) if x.covers_sizes(sizes) and x.compute_shape(sizes) == shape
    ]
    layouts.sort(key=lambda layout: not axes <= set(layout.axes))
    return layouts[0].text if layouts else ""


def list_extra_elements(bound: BoundKernel, shape: CallShape, output: str) -> dict[str, Any]:
    """Requests `output`, which is "lse" or "weights", and returns the other elements by key."""
    probe = ProbeCall(bound, shape)
    probe.request_output(output)
    if probe.invoke_kernel():
        return {}
    elements = get_result_elements(probe.result)
    if "out" not in bound.names:
        key = bound.settings.get("result", "array")
        elements.pop(key if key in elements else next(iter(elements), ""), None)
    return elements


def find_lse_base(largest: float, shape: CallShape) -> str:
    """All scores are 0, so the largest log-sum-exp is the log of the key count. "" if it is not."""
    logs = {"e": math.log(shape.kv_len), "2": math.log2(shape.kv_len)}
    return next((base for base, log in logs.items() if abs(largest - log) < 0.1), "")


def list_lse_buffer_layouts(layout: Layout) -> list[str]:
    """Returns the axes of the query without its head size, in the suite's order and in its own."""
    own_order = "".join(axis for axis in layout.axes if axis in "bhl")
    texts = "".join(axis for axis in "bhl" if axis in own_order), own_order
    return list(dict.fromkeys(text or "d" for text in texts))


def infer_lse_buffer(bound: BoundKernel, shape: CallShape) -> Settings:
    """Selects the layout in which only the head with nonzero scores has large elements."""
    candidates = []
    for layout in list_lse_buffer_layouts(bound.layout):
        settings = {"lse": "buffer", "lse_layout": layout}
        probe = ProbeCall(bound.with_settings(settings), shape)
        lse = probe.request_output("lse")
        if probe.run_kernel():
            continue
        settings["lse_base"] = find_lse_base(float(lse.max()), shape) or "e"
        threshold = float(lse.max()) + 1
        probe.q[0, 0] = probe.k[0, 0] = 4
        if not probe.run_kernel() and (lse[0, 0] > threshold).all():
            return settings
        candidates.append(settings)
    return candidates[0] if candidates else {"lse": "buffer"}


def infer_lse(bound: BoundKernel, shape: CallShape) -> Settings:
    if "lse_buffer" in bound.names:
        return infer_lse_buffer(bound, shape)
    sizes = shape.batch, shape.heads, shape.q_len, 1
    candidates = []
    for key, element in list_extra_elements(bound, shape, "lse").items():
        if layout := find_layout(element, LSE_LAYOUTS, sizes, bound):
            base = find_lse_base(float(element.max()), shape)
            settings = {"lse": key, "lse_layout": layout, "lse_base": base or "e"}
            if base:
                return settings
            candidates.append(settings)
    # One row statistic is a wrong log-sum-exp; two are a running maximum and sum.
    if len(candidates) == 1 or (candidates and "return_lse" in bound.names):
        return candidates[0]
    return {"lse": "tuple[1]"} if "return_lse" in bound.names else {}


def infer_weights(bound: BoundKernel, shape: CallShape) -> Settings:
    if bound.is_packed or bound.is_paged:
        return {}
    sizes = shape.batch, shape.heads, shape.q_len, shape.kv_len
    for key, element in list_extra_elements(bound, shape, "weights").items():
        if layout := find_layout(element, WEIGHTS_LAYOUTS, sizes, bound):
            return {"weights": key, "weights_layout": layout}
    return {}
