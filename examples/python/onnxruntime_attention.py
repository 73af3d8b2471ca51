"""ONNX Runtime's Attention operator (opset 24) on the CPU.

attncheck check py:examples/python/onnxruntime_attention.py:attention
"""

from functools import lru_cache
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

import attncheck

INPUTS = ("Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")


@lru_cache(maxsize=256)
def get_session(inputs: tuple[tuple[str, Any, int], ...], **attributes: float) -> Any:
    """Returns a cached session. `inputs` holds the name, dtype and rank of each input."""
    value_infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), [None] * rank)
        for name, dtype, rank in inputs
    ]
    names = [name if any(name == value.name for value in value_infos) else "" for name in INPUTS]
    node = helper.make_node("Attention", names, ["Y"], **attributes)
    y = helper.make_tensor_value_info("Y", value_infos[0].type.tensor_type.elem_type, [None] * 4)
    graph = helper.make_graph([node], "attention", value_infos, [y])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 24)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@attncheck.backend(
    takes="groups -strides -inner_strides -unaligned",
    # The operator scales Q and K by sqrt(scale), and pads a short mask rather than
    # broadcasting it. With key lengths, it aligns the last query with the last key.
    supports="dtype=f32,f16 scale>0 mask_shape=bhqk,b1qk,1hqk,11qk,bh1k,b11k,1h1k,111k "
    "with_top_left=0|with_kv_lens=0",
    version=f"ONNX Runtime {onnxruntime.__version__}",
)
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float,
    causal: bool = False,
    bottom_right: bool = False,
    mask: Any = None,
    bias: Any = None,
    kv_end: Any = None,
    softcap: float = 0.0,
) -> Any:
    if bottom_right and kv_end is None:
        kv_end = np.full(len(k), k.shape[2])
    feeds = {"Q": q, "K": k, "V": v}
    if mask is not None or bias is not None:
        feeds["attn_mask"] = bias if mask is None else mask
    if kv_end is not None:
        feeds["nonpad_kv_seqlen"] = kv_end.astype(np.int64)
    inputs = tuple((name, array.dtype, array.ndim) for name, array in feeds.items())
    return get_session(inputs, scale=scale, is_causal=int(causal), softcap=softcap).run(
        None, feeds
    )[0]
