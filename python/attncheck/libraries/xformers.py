"""xformers' memory_efficient_attention."""

import functools
import importlib
from typing import Any

from attncheck.binding.preset import Preset
from attncheck.binding.role_values import RoleContext, list_kv_lengths, list_q_lengths
from attncheck.binding.roles import TensorRole
from attncheck.kernel import MASK_EXCLUDES_CAUSAL
from attncheck.libraries.flash_attention import ALIGNED_DOUT

BIAS_ROW_ALIGNMENT = 8  # in elements


def make_attention_bias(context: RoleContext) -> Any:
    call, arrays = context.call, context.arrays
    if call.mask.data:
        kv_len = call.k.shape[2]
        shape = (*call.q.shape[:3], kv_len + -kv_len % BIAS_ROW_ALIGNMENT)
        bias = arrays.make_filled_array(shape, 0, call.q.dtype)[..., :kv_len]
        return bias.copy_(arrays.make_view(call.mask))
    biases = importlib.import_module("xformers.ops.fmha.attn_bias")
    if call.q_offsets:
        blocks = biases.BlockDiagonalMask.from_seqlens(list_q_lengths(call), list_kv_lengths(call))
        if not call.causal:
            return blocks
        return blocks.make_causal_from_bottomright() if call.bottom_right else blocks.make_causal()
    if not call.causal:
        return None
    if call.bottom_right:
        return biases.LowerTriangularFromBottomRightMask()
    return biases.LowerTriangularMask()


def expand_grouped_heads(function: Any) -> Any:
    """Passes grouped heads as [batch, length, kv_heads, group, size], with K and V expanded."""

    @functools.wraps(function)
    def run_attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
        head_sizes = k.shape[2], q.shape[2] // k.shape[2]
        if head_sizes[1] == 1:
            return function(q, k, v, **options)
        k, v = (x.unsqueeze(3).expand(-1, -1, *head_sizes, -1) for x in (k, v))
        bias: Any = options.get("attn_bias")
        if hasattr(bias, "stride"):
            # unflatten() would discard the aligned stride of an axis of size 1.
            options["attn_bias"] = bias.as_strided(
                (len(bias), *head_sizes, *bias.shape[2:]),
                (bias.stride(0), bias.stride(1) * head_sizes[1], *bias.stride()[1:]),
            )
        return function(q.unflatten(2, head_sizes), k, v, **options).flatten(2, 3)

    return run_attention


PRESET = Preset(
    settings={"layout": "blhd"},
    documented={"scale": None},
    keywords={"attn_bias": "attn_bias", "p": "dropout"},
    roles={
        "dropout": TensorRole("dropout", lambda context: context.call.dropout or None),
        "attn_bias": TensorRole(
            "causal top_left bottom_right packed additive_mask broadcast_mask", make_attention_bias
        ),
    },
    takes="groups strides v_dim",
    supports=f"dtype!=f64 head_dim%8=0 v_dim%8=0 {MASK_EXCLUDES_CAUSAL} packed=0|spelling=flags "
    f"with_bottom_right=0|past>=0 {ALIGNED_DOUT}",
    declares="unrepeatable=dq",
    is_probed=False,
    wrap_target=expand_grouped_heads,
)
