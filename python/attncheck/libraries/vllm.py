"""vLLM's Triton kernel, unified_attention."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from attncheck import abi
from attncheck.binding.preset import Preset
from attncheck.binding.role_values import RoleContext, ValueGetter
from attncheck.binding.roles import TensorRole
from attncheck.binding.serving_values import convert_token_descales
from attncheck.libraries.flash_attention import DOCUMENTED

INTERPRETER_LIMITS = (
    # Triton's interpreter has no bfloat16 arithmetic, and ignores the int64 annotations of strides.
    "dtype=f16,f32 q_layout!=far k_layout!=far v_layout!=far out_layout!=far "
    # It takes tens of milliseconds for each tile.
    "batch<=3 heads<=8 kv_heads<=2 q_len<=33 kv_len<=160"
)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def make_descale_getter(name: str, descale: int) -> ValueGetter:
    """Returns a getter for the member `name`, in calls whose `descale` has the given value."""

    def get_descale(context: RoleContext) -> Any:
        call = context.call
        if call.descale != descale:
            return None
        view = context.arrays.make_view(getattr(call, name))
        if descale == abi.DESCALE_TOKEN:
            return convert_token_descales(context, view)
        return view[:, :, 0, 0].expand(call.batch, call.k.shape[1])

    return get_descale


def make_quantization_roles(parameters: Mapping[str, inspect.Parameter]) -> dict[str, TensorRole]:
    def get_mode(context: RoleContext) -> Any:
        call, modes = context.call, type(parameters["kv_quant_mode"].default)
        if not call.k_format:
            return None
        prefix = "INT8" if call.k_format == abi.FORMAT_INT8 else "FP8"
        suffix = "TOKEN_HEAD" if call.descale == abi.DESCALE_TOKEN else "TENSOR"
        return modes[f"{prefix}_PER_{suffix}"]

    roles = {
        "q_descale": TensorRole("", lambda _: None, probed_capabilities="fp8_q"),
        "kv_quant_mode": TensorRole("", get_mode),
    }
    for name in "kv":
        getter = make_descale_getter(f"{name}_descale", abi.DESCALE_TENSOR)
        roles[f"{name}_descale"] = TensorRole("e4m3 tensor_descale", getter)
        getter = make_descale_getter(f"{name}_descale", abi.DESCALE_TOKEN)
        roles[f"{name}_scale_cache"] = TensorRole("int8 token_descale", getter)
    return roles


def make_preset(parameters: Mapping[str, inspect.Parameter]) -> Preset:
    quantization_roles = make_quantization_roles(parameters)
    roles = ("out", "alibi_slopes", "sinks", *quantization_roles)
    return Preset(
        settings={"packed": "yes", "paged": "yes", "align": "bottom_right"},
        documented=DOCUMENTED,
        keywords={
            **{role: role for role in roles},
            **{"cu_seqlens_q": "q_offsets", "seqused_k": "kv_lens", "block_table": "page_table"},
            **{"max_seqlen_q": "max_q_len", "max_seqlen_k": "max_kv_len"},
        },
        roles=quantization_roles,
        takes="groups strides bottom_right",
        supports=(
            f"{INTERPRETER_LIMITS if is_interpreted() else 'dtype=f16,bf16'} "
            "quantized=0|descale!=none k_format!=int8|descale=token "
            # Each query's own key is in the cache.
            "past>=0 "
            # It reads only window_size[0], and its window and ALiBi assume a causal call.
            "window_right=-1 causal=1|window_left=-1 causal=1|alibi=0"
        ),
        is_probed=False,
        effort=0.02 if is_interpreted() else None,
    )
