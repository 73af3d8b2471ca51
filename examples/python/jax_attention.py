"""JAX's dot_product_attention, which XLA compiles for each shape.

attncheck check py:examples/python/jax_attention.py:attention
"""

from typing import Any

import jax

import attncheck

jax.config.update("jax_enable_x64", True)
compiled = jax.jit(
    jax.nn.dot_product_attention, static_argnames=("scale", "is_causal", "local_window_size")
)


@attncheck.backend(
    # JAX copies each array into its own layout, and requires V to have K's shape.
    takes="groups -strides -inner_strides -unaligned -v_dim",
    supports="with_window=0|window_left>=0 with_window=0|window_right>=0",
    version=f"JAX {jax.__version__}",
)
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float,
    causal: bool = False,
    mask: Any = None,
    bias: Any = None,
    q_end: Any = None,
    kv_end: Any = None,
    window_left: int | None = None,
    window_right: int | None = None,
) -> Any:
    out = compiled(
        *(x.swapaxes(1, 2) for x in (q, k, v)),
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=causal,
        query_seq_lengths=q_end,
        key_value_seq_lengths=kv_end,
        local_window_size=None if window_left is None else (window_left, window_right),
    )
    return out.swapaxes(1, 2)
