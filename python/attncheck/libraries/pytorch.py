"""PyTorch's varlen_attn and flex_attention."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from attncheck.abi import BOOL, Call
from attncheck.binding.preset import Preset
from attncheck.binding.role_values import RoleContext
from attncheck.binding.roles import TensorRole
from attncheck.libraries.flash_attention import COMMON_LIMITS, RELEASE_2, RELEASE_2_LIMITS


def make_varlen_request(context: RoleContext) -> Any:
    from torch.nn.attention.varlen import AuxRequest

    return AuxRequest(lse=True) if context.call.lse.data else None


def convert_causal_to_window(call: Call) -> Call:
    if not call.causal:
        return call
    converted = Call.from_buffer_copy(call)
    converted.causal, converted.window_right = 0, 0
    return converted


def make_varlen_preset(names: Collection[str]) -> Preset:
    preset = Preset(
        settings={"packed": "yes", "align": "bottom_right"},
        documented={"scale": None, "window_size": (-1, -1), "enable_gqa": False},
        keywords={
            **{"cu_seq_q": "q_offsets", "cu_seq_k": "kv_offsets"},
            **{"max_q": "max_q_len", "max_k": "max_kv_len"},
            **{"seqused_k": "kv_lens", "block_table": "page_table", "return_aux": "return_lse"},
        },
        roles={**RELEASE_2.roles, "return_lse": TensorRole("lse", make_varlen_request)},
        takes="strides bottom_right causal",
        # It selects FlashAttention 2 or cuDNN, and documents no log-sum-exp for an empty row.
        supports=f"{COMMON_LIMITS} page_size%256=0 lse=0|empty_rows=0 {RELEASE_2_LIMITS}",
        declares=RELEASE_2.declares,
        is_probed=False,
    )
    # Only PyTorch 2.10 has a causal flag.
    return (
        preset if "is_causal" in names else replace(preset, rewrite_call=convert_causal_to_window)
    )


def make_full_mask(context: RoleContext, is_boolean: bool) -> Any:
    """Returns the call's mask as [batch, heads, q_len, kv_len], if it has the given type."""
    call = context.call
    if not call.mask.data or (call.mask.dtype == BOOL) != is_boolean:
        return None
    shape = (*call.q.shape[:3], call.k.shape[2])
    return context.arrays.copy_with_broadcast(context.arrays.make_view(call.mask), shape)


def make_score_mod(context: RoleContext) -> Any:
    softcap, bias = context.call.softcap, make_full_mask(context, is_boolean=False)

    def modify_score(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        score = softcap * (score / softcap).tanh() if softcap else score
        return score if bias is None else score + bias[batch, head, query, key]

    return modify_score if softcap or bias is not None else None


def make_block_mask(context: RoleContext) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    visible = make_full_mask(context, is_boolean=True)
    if visible is None:
        return None
    batch, heads, q_len, kv_len = visible.shape
    return create_block_mask(
        lambda b, h, i, j: visible[b, h, i, j], batch, heads, q_len, kv_len, visible.device
    )


def make_flex_request(context: RoleContext) -> Any:
    from torch.nn.attention.flex_attention import AuxRequest

    return AuxRequest(lse=True) if context.call.lse.data else None


def make_flex_preset(names: Collection[str]) -> Preset:
    roles = {
        "score_mod": TensorRole("softcap additive_mask broadcast_mask", make_score_mod),
        "block_mask": TensorRole("bool_mask broadcast_mask", make_block_mask),
    }
    keywords = {name: name for name in roles}
    if "return_aux" in names:  # It replaces the deprecated return_lse.
        roles["return_lse"] = TensorRole("lse", make_flex_request)
    return Preset(
        documented={"scale": None, "enable_gqa": False},
        keywords=keywords | dict.fromkeys(("return_aux", "return_lse"), "return_lse"),
        roles=roles,
        takes="strides inner_strides unaligned v_dim",
        # create_block_mask pads each head to 128 x 128, which takes gigabytes for a large batch.
        supports="batch<=64 heads<=64",
        is_probed=False,
        effort=0.02,  # Even without torch.compile, it traces each new shape.
    )
