"""Probes for quantized inputs, a second query, lists of keys and rotary embeddings.

A parameter for one of these is often present only to match a library's signature. It is checked
unless the kernel refuses it, or never reads it.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attncheck import abi
from attncheck.arguments import is_number
from attncheck.binding.bound_kernel import BoundKernel
from attncheck.binding.refusals import is_stated_limit
from attncheck.binding.serving_values import DESCALE_SHAPES, FORMATS, compute_descale_shape
from attncheck.inference.optional_features import FeatureSupport, generate_shapes, is_role_read
from attncheck.inference.probe_call import CallShape, ProbeCall, count_nonzero
from attncheck.tables import get_dtype_info

TOLERANCE = 0.015
FULL_EVIDENCE = 2
# The head sizes for which FlashAttention 3 takes `qv`.
LATENT_SIZES = "head_dim<=64", "v_dim>=256"


def make_quantized_probe(bound: BoundKernel, shape: CallShape, word: str, has_fp8_q: bool) -> Any:
    """Returns a probe whose descales are 1, and views of those of K and V."""
    probe = ProbeCall(bound, shape)
    call = probe.call
    call.k_format = call.v_format = FORMATS[word][0]
    call.q_format = call.k_format if has_fp8_q else abi.FORMAT_NONE
    kind = DESCALE_SHAPES[bound.settings["descale"]]
    call.descale = getattr(abi, f"DESCALE_{kind.upper()}")
    sizes = compute_descale_shape(call, bound.settings["descale"])
    views = [
        probe.add_tensor(f"{name}_descale", "float32", *sizes) for name in "qkv"[not has_fp8_q :]
    ]
    for view in views:
        view[...] = 1
    return probe, *views[-2:]


def count_honored_descales(
    bound: BoundKernel, shape: CallShape, word: str, has_fp8_q: bool
) -> int | None:
    """Returns how many of K's and V's descales have their effect, or None if the kernel raises."""
    count, code = 0, 2 if word == "int8" else 1.5
    for scales_keys in (False, True):
        probe, k_descale, v_descale = make_quantized_probe(bound, shape, word, has_fp8_q)
        descale = k_descale if scales_keys else v_descale
        expected = {}
        for b, h in itertools.product(range(shape.batch), range(shape.heads)):
            index = b % descale.shape[0], h % descale.shape[1]
            descale[index] = value = 2 + index[1] % 4 + 0.5 * index[0]
            weight = 1 / (1 + math.exp(-code * value * probe.call.scale))
            expected[b, h] = weight if scales_keys else value / 2
        probe.q[..., 0] = scales_keys
        probe.k[:, :, ::2, 0] = code
        probe.v[:, :, ::2] = 1
        if probe.run_kernel():
            return None
        count += all(
            abs(float(probe.out[b, h, -1, 0]) - value) < TOLERANCE * max(1, value)
            for (b, h), value in expected.items()
        )
    return count


def find_fp8_query_shape(bound: BoundKernel, shape: CallShape, word: str) -> CallShape | None:
    """An fp8 Q does not determine the output's dtype, so this finds the one that is returned."""
    for dtype in ("bfloat16", "float16", "float32"):
        candidate = replace(shape, dtype=dtype)
        if not bound.arrays.has_dtype(get_dtype_info(dtype).code):
            continue
        if not make_quantized_probe(bound, candidate, word, True)[0].run_kernel():
            return candidate
    return None


def list_descale_settings(bound: BoundKernel) -> list[str]:
    """Returns the likeliest first. A kernel that indexes its descales may also broadcast fewer."""
    if bound.preset:
        return ["batch_head"]
    name = bound.names["k_descale"]
    preferred = ["float"] * is_number(bound.kernel.own_parameters[name].default)
    preferred += ["batch_head"] * ("descale" in name.lower())  # as in FlashAttention 3
    return list(dict.fromkeys([*preferred, "token", "batch_head", "head", *DESCALE_SHAPES]))


def infer_quantization(bound: BoundKernel, shape: CallShape) -> FeatureSupport:
    """The best-honored call is checked whatever its result. Others are if a descale acts."""
    support = FeatureSupport()
    words = [word for word, (_, dtype) in FORMATS.items() if bound.arrays.has_dtype(dtype)]
    settings = list_descale_settings(bound)
    evidence: dict[tuple[str, str, CallShape | None], int] = {}
    for setting, word in itertools.product(settings, words):
        bound.settings["descale"] = setting
        candidate = replace(shape, batch=1) if setting == "head" else shape
        q_shapes: list[CallShape | None] = [None]
        if "q_descale" in bound.names and word != "int8" and DESCALE_SHAPES[setting] != "token":
            q_shapes[:0] = filter(None, [find_fp8_query_shape(bound, candidate, word)])
        for q_shape in q_shapes:
            count = count_honored_descales(bound, q_shape or candidate, word, bool(q_shape))
            if count is not None:
                evidence[setting, word, q_shape] = count
        if word == words[-1] and FULL_EVIDENCE in evidence.values():
            break
    best = max(evidence, key=evidence.__getitem__, default=None)
    if not best or not (evidence[best] or is_role_read(bound, "k_descale", "v_descale")):
        bound.settings["descale"] = settings[0]
        return support
    setting = bound.settings["descale"] = best[0]
    accepted = [
        (word, q_shape)
        for (other, word, q_shape), count in evidence.items()
        if other == setting and (count > 0 or (word, q_shape) == best[1:])
    ]
    kind = DESCALE_SHAPES[setting]
    support.capabilities = {f"{kind}_descale", *(word for word, _ in accepted)}
    support.constraints = [f"quantized=0|descale={kind}"]
    support.constraints += ["quantized=0|batch=1"] * (setting == "head")
    for word in dict(accepted):
        q_shapes = [q_shape for other, q_shape in accepted if other == word]
        if q_shapes[0]:
            support.capabilities.add("fp8_q")
            dtype_name = get_dtype_info(q_shapes[0].dtype).name
            support.constraints.append(f"q_format!={word}|dtype={dtype_name}")
        elif word != "int8":
            support.constraints.append(f"q_format!={word}")
        if None not in q_shapes:
            support.constraints.append(f"k_format!={word}|q_format={word}")
    return support


def is_argument_offered(
    bound: BoundKernel, shape: CallShape, role: str, add_argument: Callable[[ProbeCall, bool], None]
) -> bool:
    """`add_argument` gets True to add the argument, and False to prepare a call without it."""
    outputs = []
    for is_present in (False, True):
        probe = ProbeCall(bound, shape)
        probe.q[..., 0] = 4
        probe.k[:, :, ::2, :2] = probe.v[:, :, ::2, :2] = 1
        add_argument(probe, is_present)
        if error := probe.run_kernel():
            return is_present and not is_stated_limit(error) and is_role_read(bound, role)
        outputs.append(probe.out * 1)
    return count_nonzero(abs(outputs[0] - outputs[1]) > TOLERANCE) > 0 or is_role_read(bound, role)


def infer_second_query(bound: BoundKernel, shape: CallShape, has_v_dim: bool) -> FeatureSupport:
    def add_query(probe: ProbeCall, is_present: bool) -> None:
        if is_present:
            probe.add_tensor("qv", shape.dtype, *probe.out.shape)[...] = 4

    takes_equal, takes_latent = (
        is_argument_offered(bound, replace(shape, batch=1, v_dim=v_dim), "qv", add_query)
        for v_dim in (0, 256)
    )
    support = FeatureSupport({"qv"} if takes_equal or takes_latent else set())
    if takes_latent and not has_v_dim:
        support.capabilities.add("v_dim")
        support.constraints += ["latent=qv|v_dim=head_dim", *["v_dim%8=0"] * bool(bound.preset)]
    if takes_latent and not takes_equal:
        support.constraints += [f"latent!=qv|{size}" for size in LATENT_SIZES]
    return support


def add_even_keys(probe: ProbeCall, is_present: bool = True) -> None:
    """Lists the even keys for every query."""
    if is_present:
        (batch, kv_heads, kv_len, _), q_len = probe.k.shape, probe.shape.q_len
        indices = probe.add_tensor("indices", "int32", batch, kv_heads, q_len, kv_len)
        indices[...] = -1
        for key in range(0, kv_len, 2):
            indices[..., key] = key


def list_index_layouts(layout: str) -> list[str]:
    """Returns the query's axes, the other order of heads and queries, and then no head axis."""
    axes = layout.replace("(hd)", "hd")
    swapped = axes.translate(str.maketrans("hl", "lh")) if set(axes) >= set("hl") else axes
    return list(dict.fromkeys([axes, swapped, axes.replace("h", "")]))


def infer_topk_indices(bound: BoundKernel, shape: CallShape) -> FeatureSupport:
    def fit_shape(layout: str) -> CallShape:
        return shape if "h" in layout else replace(shape, heads=1, group=1)

    def rank_layout(layout: str) -> int:
        bound.settings["indices_layout"] = layout
        probe = ProbeCall(bound, fit_shape(layout))
        probe.v[:, :, ::2] = 1
        add_even_keys(probe)
        return 0 if probe.run_kernel() else 1 + (not count_nonzero(abs(probe.out - 1) > TOLERANCE))

    layout = "hd"
    if not bound.preset:
        layout = max(list_index_layouts(bound.layout.text), key=rank_layout)
        bound.settings["indices_layout"] = layout
    if not is_argument_offered(bound, fit_shape(layout), "topk_indices", add_even_keys):
        return FeatureSupport()
    return FeatureSupport({"indices"}, ["sparse=none|kv_heads=1"] * ("h" not in layout))


def offers_rotary(bound: BoundKernel, shape: CallShape) -> bool:
    def add_tables(probe: ProbeCall, is_present: bool) -> None:
        probe.set_kv_length(shape.kv_len)
        for name in ("k_new", "v_new"):
            probe.add_tensor(name, shape.dtype, shape.batch, shape.heads, 1, shape.head_dim)
        if is_present:  # A half turn.
            probe.call.rotary = abi.ROTARY_HALF
            sizes = 1, 1, shape.kv_len, shape.head_dim // 2
            probe.add_tensor("rotary_cos", shape.dtype, *sizes)[...] = -1
            probe.add_tensor("rotary_sin", shape.dtype, *sizes)

    return is_argument_offered(bound, replace(shape, q_len=1), "rotary_cos", add_tables)


def infer_serving(
    bound: BoundKernel, supports: str, preferred: list[CallShape], has_v_dim: bool
) -> FeatureSupport:
    """`supports` limits the probes, which try the `preferred` shapes first."""
    support = FeatureSupport()
    roles = bound.list_probed_roles()
    if not roles & {"k_descale", "qv", "topk_indices", "rotary_cos"}:
        return support
    shape = next(generate_shapes(bound, supports, preferred, is_minimal=False), None)
    if not shape:
        return support
    if roles >= {"k_descale", "v_descale"}:
        support.merge_support(infer_quantization(bound, shape))
    # Without a scale parameter, the kernel's default for the two head sizes is unknown.
    if "qv" in roles and "scale" in bound.get_capabilities():
        support.merge_support(infer_second_query(bound, shape, has_v_dim))
    if "topk_indices" in roles:
        support.merge_support(infer_topk_indices(bound, shape))
    has_rotary_roles = roles >= {"rotary_cos", "rotary_sin", "rotary_interleaved"}
    if has_rotary_roles and "k_new" in bound.names and offers_rotary(bound, shape):
        support.capabilities |= {"rotary_interleaved", "rotary_half"}
    return support
