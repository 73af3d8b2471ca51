"""FlashInfer's single-sequence calls, and its paged wrappers with their plan step."""

import inspect
from dataclasses import replace
from typing import Any

from attncheck.binding.preset import Preset
from attncheck.binding.signature import read_parameters
from attncheck.kernel import MASK_EXCLUDES_CAUSAL

WORKSPACE_BYTES = 128 * 2**20  # the size that FlashInfer recommends
# The decode wrapper's plan() takes these through **kwargs.
PLAN_DEFAULTS = {"window_left": -1, "logits_soft_cap": None, "sm_scale": None, "q_data_type": None}
DECODE_GROUPS = "group=1,2,3,4,6,8"

COMMON = Preset(
    documented={"causal": False, "sm_scale": None, "window_left": -1, "logits_soft_cap": None},
    keywords={"return_lse": "return_lse"},
    takes="groups strides bottom_right",
    supports="dtype=f16,bf16 head_dim=64,128,256 causal=0|past>=0",
    declares="lse_base=2",
    is_probed=False,
)


def make_single_preset(parameters: dict[str, inspect.Parameter]) -> Preset:
    layout = "hld" if parameters["kv_layout"].default == "HND" else "lhd"
    if "causal" not in parameters:
        settings = {"layout": "hd", "kv_layout": layout, "lse_layout": "h"}
        return replace(COMMON, settings=settings, supports=f"{COMMON.supports} {DECODE_GROUPS}")
    settings = {"layout": "lhd", "kv_layout": layout, "lse_layout": "lh"}
    return replace(
        COMMON,
        settings=settings | {"mask_axes": "qk", "mask_additive": "no"},
        supports=f"{COMMON.supports} {MASK_EXCLUDES_CAUSAL}",
    )


class PlannedFunction:
    """Presents a wrapper class as one function with the parameters of plan() and run()."""

    def __init__(self, wrapper_type: Any) -> None:
        self._wrapper_type = wrapper_type
        self._wrapper: Any = None
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        plan = read_parameters(wrapper_type.plan)[1:]
        if any(p.kind == p.VAR_KEYWORD for p in plan):
            plan += [
                inspect.Parameter(n, keyword_only, default=d) for n, d in PLAN_DEFAULTS.items()
            ]
        self._plan_names = {p.name for p in plan}
        named = {
            p.name: p.replace(kind=keyword_only)
            for p in (*read_parameters(wrapper_type.run)[3:], *plan)
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        inputs = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in "qkv"]
        self.__signature__ = inspect.Signature([*inputs, *named.values()])

    def __call__(self, q: Any, k: Any, v: Any, /, **options: Any) -> Any:
        import torch

        if self._wrapper is None:
            workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
            self._wrapper = self._wrapper_type(workspace)
        self._wrapper.plan(**{name: options.pop(name) for name in self._plan_names & {*options}})
        return self._wrapper.run(q, (k, v), **options)


def make_wrapper_preset(plan_parameters: dict[str, inspect.Parameter]) -> Preset:
    is_prefill = "qo_indptr" in plan_parameters
    prefix = "paged_kv_" if is_prefill else ""
    query_settings = {"packed": "yes", "lse_layout": "lh"}
    if not is_prefill:
        query_settings = {"layout": "bhd", "lse_layout": "bh"}
    return replace(
        COMMON,
        settings={"paged": "yes", "kv_layout": "blhd", **query_settings},
        keywords={
            **COMMON.keywords,
            "qo_indptr": "q_offsets",
            f"{prefix}indptr": "page_offsets",
            f"{prefix}indices": "page_indices",
            f"{prefix}last_page_len": "last_page_len",
            **{"num_qo_heads": "heads", "num_kv_heads": "kv_heads", "page_size": "page_size"},
            **{"head_dim": "head_dim", "head_dim_qk": "head_dim", "q_data_type": "q_dtype"},
        },
        # This mask is flattened over the sequences, and this window counts drafted tokens.
        ignored=("custom_mask", "window_right", "is_causal", "enable_pdl"),
        # The kernels take one set of strides for both caches.
        supports=f"{COMMON.supports} k_layout=v_layout {'' if is_prefill else DECODE_GROUPS}",
        wrap_target=PlannedFunction,
    )
