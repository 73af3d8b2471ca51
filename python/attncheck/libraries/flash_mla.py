"""FlashMLA's two entry points for latent attention, in which V is the first columns of K."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attncheck.binding.bound_kernel import BoundKernel
from attncheck.binding.preset import Preset
from attncheck.binding.role_values import RoleContext, list_kv_lengths
from attncheck.binding.roles import TENSOR_ROLES, TensorRole
from attncheck.binding.serving_values import make_index_view
from attncheck.inference.optional_features import FeatureSupport
from attncheck.inference.probe_call import CallShape, ProbeCall
from attncheck.inference.results import find_lse_base
from attncheck.inference.serving import infer_topk_indices

DECODE_NAMES = {"k_cache", "block_table", "cache_seqlens", "head_dim_v"}
SPARSE_NAMES = {"kv", "indices", "sm_scale", "d_v"}
# Every release takes this call, in pages of PAGE_SIZE.
DEEPSEEK_SHAPE = CallShape(1, 64, 2, 128, 576, "bfloat16", False, group=64, v_dim=512)
PAGE_SIZE = 64
# Each limit applies if the function raises with its changes to DEEPSEEK_SHAPE.
LIMITS: dict[str, dict[str, Any]] = {
    "head_dim=576 v_dim=512": {"head_dim": 96, "v_dim": 64},
    "kv_heads=1": {"group": 32},
    "heads=64|heads=128": {"heads": 3, "group": 3},
    "dtype=bf16": {"dtype": "float16"},
    "top_k%128=0": {"kv_len": 72},
}
COMMON_LIMITS = (
    "latent=v_in_k dtype=f16,bf16 head_dim%8=0 v_dim%8=0 v_dim<head_dim backward=0 dropout=0 "
    # A sink does not enter the log-sum-exp, which has no documented value in an empty row.
    "lse=0|sinks=0 lse=0|empty_rows=0"
)


def omit_values(function: Any) -> Any:
    """Returns a function whose third parameter is V, which `function` does not get."""

    @functools.wraps(function)
    def run_attention(q: Any, k: Any, _v: Any, /, **options: Any) -> Any:
        return function(q, k, **options)

    parameters = list(inspect.signature(function).parameters.values())
    parameters.insert(2, inspect.Parameter("v", parameters[1].kind))
    run_attention.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_attention


def make_physical_indices(context: RoleContext) -> Any:
    """The decoding function takes [batch, q_len, top_k] indices into the pool of pages."""
    view = make_index_view(context)
    if view is None:
        return None
    slots, page_size = view[:, 0], context.page_size
    pages = context.page_table.gather(1, (slots.clamp(min=0) // page_size).flatten(1).long())
    indices = pages.view(slots.shape) * page_size + slots % page_size
    return indices.masked_fill(slots < 0, -1).contiguous()


def make_metadata_roles(function: Any) -> dict[str, TensorRole]:
    """The two arguments come from the module's get_mla_metadata, if it has one."""
    get_metadata = getattr(inspect.unwrap(function), "__globals__", {}).get("get_mla_metadata")

    def make_getter(index: int) -> Callable[[RoleContext], Any]:
        def get_element(context: RoleContext) -> Any:
            if not get_metadata:
                return None
            call = context.call
            lengths = context.arrays.make_int32_array(list_kv_lengths(call))
            rows_per_kv_head = call.q.shape[2] * call.q.shape[1] // call.k.shape[1]
            return get_metadata(lengths, rows_per_kv_head, call.k.shape[1])[index]

        return get_element

    names = ("tile_scheduler_metadata", "num_splits")
    return {name: TensorRole("", make_getter(index)) for index, name in enumerate(names)}


def infer_limits(bound: BoundKernel) -> FeatureSupport:
    def is_rejected(shape: CallShape, page_size: int = PAGE_SIZE) -> bool:
        bound.probe_page_size = page_size
        return ProbeCall(bound, shape).run_kernel() is not None

    support = FeatureSupport()
    for limit, changes in LIMITS.items():
        is_relevant = not (bound.is_paged and "top_k" in limit)
        if is_relevant and is_rejected(replace(DEEPSEEK_SHAPE, **changes)):
            support.constraints += limit.split()
    if bound.is_paged and is_rejected(DEEPSEEK_SHAPE, 16):
        support.constraints.append(f"page_size={PAGE_SIZE}")
    bound.probe_page_size = PAGE_SIZE
    if bound.is_paged and "topk_indices" in bound.names:
        support.merge_support(infer_topk_indices(bound, DEEPSEEK_SHAPE))
    # Early releases of the sparse function return a base-2 log-sum-exp.
    probe = ProbeCall(bound, DEEPSEEK_SHAPE)
    lse = probe.request_output("lse")
    if not (bound.is_paged or probe.run_kernel()):
        is_base_2 = find_lse_base(float(lse.max()), DEEPSEEK_SHAPE) == "2"
        support.declares += ["lse_base=2"] * is_base_2
    return support


VALUE_SIZE = TensorRole("v_dim", lambda context: context.call.v.shape[3])
BASE = Preset(
    takes="v_in_k groups lse",
    wrap_target=omit_values,
    infer_support=infer_limits,
    is_probed=False,
    effort=0.2,  # The rows have up to 576 columns.
)
SPARSE = replace(
    BASE,
    name="flash_mla_sparse_fwd",
    settings={"layout": "lhd", "lse": "tuple[2]", "lse_layout": "lh"},
    documented={"sm_scale": None},
    keywords={"indices": "topk_indices", "d_v": "v_dim", "attn_sink": "sinks"},
    roles={"v_dim": VALUE_SIZE},
    takes=f"{BASE.takes} indices large_indices",
    supports=f"{COMMON_LIMITS} sparse=indices",
)


def make_decode_preset(function: Any) -> Preset:
    roles = make_metadata_roles(function)
    keywords = {name: name for name in roles}
    roles["topk_indices"] = replace(TENSOR_ROLES["topk_indices"], get_value=make_physical_indices)
    return replace(
        BASE,
        name="flash_mla_with_kvcache",
        settings={"layout": "blhd", "paged": "yes", "align": "bottom_right"},
        documented={"softmax_scale": None, "causal": False},
        keywords=keywords
        | {"block_table": "page_table", "cache_seqlens": "kv_lens", "head_dim_v": "v_dim"}
        | {"indices": "topk_indices", "attn_sink": "sinks"},
        roles=roles | {"v_dim": VALUE_SIZE},
        takes=f"{BASE.takes} bottom_right",
        supports=f"{COMMON_LIMITS} sparse=none|causal=0 sparse=none|kv_heads=1 "
        "sinks=0|sparse=indices",
    )
