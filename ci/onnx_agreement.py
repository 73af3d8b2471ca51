"""Compares the oracle with the node test cases of ONNX's Attention operator.

    pip install onnx && PYTHONPATH=build/lib/attncheck/python python ci/onnx_agreement.py

The cases and their expected outputs come from the installed onnx package. A case agrees if each
element of Y is within the oracle's bound. ONNX computes Y in the input type, which the spec calls
precision=rounded_q,rounded_scores, so a case may need that class; the script says how many do.
"""

import sys
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import attncheck

INPUTS = ("Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")
# The last two select a diagnostic output and the softmax precision; neither affects Y's definition.
ATTRIBUTES = {
    "scale", "is_causal", "softcap", "left_window_size", "right_window_size", "q_num_heads",
    "kv_num_heads", "qk_matmul_output_mode", "softmax_precision",
}  # fmt: skip
AGREES = "agree"
AGREES_ROUNDED = "agree in the class precision=rounded_q,rounded_scores"
DISAGREES = "DISAGREE"


def split_heads(x: Any, heads: int | None) -> Any:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) if x.ndim == 3 else x


def prepend_rows(x: Any, count: int) -> Any:
    return np.concatenate([np.repeat(x[..., :1, :], count, axis=-2), x], axis=-2)


def compare_with_oracle(named_inputs: dict[str, Any], attributes: dict[str, Any], y: Any) -> str:
    if unknown := attributes.keys() - ATTRIBUTES:
        return f"lie outside the spec: the attribute {min(unknown)}"
    q, y = (split_heads(x, attributes.get("q_num_heads")) for x in (named_inputs["Q"], y))
    k, v = (split_heads(named_inputs[name], attributes.get("kv_num_heads")) for name in "KV")
    past = 0
    if "past_key" in named_inputs:
        past = named_inputs["past_key"].shape[2]
        k = np.concatenate([named_inputs["past_key"], k], axis=2)
        v = np.concatenate([named_inputs["past_value"], v], axis=2)
    mask = named_inputs.get("attn_mask")
    if mask is not None:  # ONNX hides the keys past the end of a short mask.
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])]
        mask = np.pad(mask, widths, constant_values=False if mask.dtype == bool else -np.inf)
    options = {
        "scale": attributes.get("scale"),
        "causal": attributes.get("is_causal"),
        "softcap": attributes.get("softcap"),
        "window_left": attributes.get("left_window_size"),
        "window_right": attributes.get("right_window_size"),
        "kv_end": named_inputs.get("nonpad_kv_seqlen"),
        "bottom_right": "nonpad_kv_seqlen" in named_inputs,
    }
    # ONNX aligns query i with key past + i. Prepending `past` queries makes top-left alignment
    # match.
    q = prepend_rows(q, past)
    if mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
        mask = prepend_rows(mask, past)
    for outcome, declares in ((AGREES, ""), (AGREES_ROUNDED, "precision=rounded_q,rounded_scores")):
        exact = attncheck.reference(q, k, v, mask, out_dtype=y.dtype, declares=declares, **options)
        out, bound = (array[:, :, past:] for array in exact)
        if np.any(out) and not np.any(bound < np.abs(out)):
            return "show nothing, since the bound exceeds the values"
        if np.all(np.abs(y.astype(np.float64) - out) <= bound):
            return outcome
    return DISAGREES


def main() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Collecting also builds other operators' cases.
        cases = collect_testcases("Attention")
    outcomes = defaultdict(list)
    for case in cases:
        node = case.model.graph.node[0]
        if node.op_type != "Attention":  # a duplicate case, expanded to primitive operators
            continue
        ((inputs, outputs),) = case.data_sets
        roles = [role for role, name in zip(INPUTS, node.input, strict=False) if name]
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        named_inputs = dict(zip(roles, inputs, strict=True))
        outcomes[compare_with_oracle(named_inputs, attributes, outputs[0])].append(case.name)
    print(f"Of {sum(map(len, outcomes.values()))} Attention cases in onnx {onnx.__version__}:")
    for outcome, names in outcomes.items():
        print(f"  {len(names)} {outcome}" + ("" if outcome == AGREES else f": {', '.join(names)}"))
    return int(DISAGREES in outcomes or AGREES not in outcomes)


if __name__ == "__main__":
    sys.exit(main())
