"""FlashAttention's entry points, and how releases 2, 3 and 4 and vLLM's fork differ."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from attncheck.binding.preset import Preset
from attncheck.binding.role_values import RoleContext, list_kv_lengths, list_q_lengths, make_offsets
from attncheck.binding.roles import TENSOR_ROLES, TensorRole
from attncheck.binding.signature import KernelSignature

Variants = dict[int, Preset]
# A preset's name starts with that of its function.
VARIANT_NAMES = ("func", "varlen", "kvcache", "varlen_fa3", "varlen_fa4", "varlen_seqused")

DOCUMENTED = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
}
COMMON_KEYWORDS = {
    "alibi_slopes": "alibi_slopes",
    # Forks with return_softmax_lse ignore return_attn_probs.
    **dict.fromkeys(("return_softmax_lse", "return_lse", "return_attn_probs"), "return_lse"),
    "attention_chunk": "chunk",
    **dict.fromkeys(("learnable_sink", "s_aux"), "sinks"),
    **{role: role for role in ("q_descale", "k_descale", "v_descale")},
    **dict.fromkeys(("qv", "q_v"), "qv"),
}
PAGING_KEYWORDS = dict.fromkeys(("page_table", "block_table"), "page_table")
LENGTH_KEYWORDS = {
    "cu_seqlens_q": "q_offsets",
    "cu_seqlens_k": "kv_offsets",
    "max_seqlen_q": "max_q_len",
    "max_seqlen_k": "max_kv_len",
}
# Rows are loaded 16 bytes at a time, and only a dout with an inner stride is copied.
ALIGNED_DOUT = "dout_layout!=padded"
COMMON_LIMITS = f"dtype=f16,bf16 head_dim%8=0 head_dim<=256 {ALIGNED_DOUT}"
FLASH_LIMITS = f"{COMMON_LIMITS} quantized=0|head_dim%16=0 quantized=0|v_dim%16=0"


def make_unpaged_kv_offsets(context: RoleContext) -> Any:
    """Releases with both a page table and seqused_k reject cu_seqlens_k in paged calls."""
    if context.call.page_table and "kv_lens" in context.roles:
        return None
    return make_offsets(context, list_kv_lengths(context.call))


FUNC = Preset(
    name="flash_attn_func",
    usage="(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, ...)",
    settings={"layout": "blhd", "align": "bottom_right"},
    documented=DOCUMENTED,
    keywords=COMMON_KEYWORDS,
    default_keywords=("return_attn_probs", "block_table"),
    takes="groups strides bottom_right",
    supports=FLASH_LIMITS,
)
VARLEN = replace(
    FUNC,
    name="flash_attn_varlen_func",
    usage=f"(q, k, v, {', '.join(LENGTH_KEYWORDS)}, ...)",
    settings={"packed": "yes", "align": "bottom_right"},
    keywords=COMMON_KEYWORDS | PAGING_KEYWORDS | LENGTH_KEYWORDS | {"seqused_k": "kv_lens"},
    roles={
        "kv_offsets": TensorRole("packed", make_unpaged_kv_offsets),
        "kv_lens": replace(TENSOR_ROLES["kv_lens"], capabilities=""),
    },
    takes=f"{FUNC.takes} packed",
)
KVCACHE = replace(
    FUNC,
    name="flash_attn_with_kvcache",
    usage="(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, block_table=None, ...)",
    keywords=COMMON_KEYWORDS
    | PAGING_KEYWORDS
    | {"k": "k_new", "v": "v_new", "cache_seqlens": "kv_lens", "cache_leftpad": "kv_begin"}
    | {"cache_batch_idx": "cache_indices"}
    | {role: role for role in ("rotary_cos", "rotary_sin", "rotary_interleaved")},
    default_keywords=("return_softmax_lse", "block_table"),
    supports=f"{FLASH_LIMITS} page_size=0|pad_left=0 rotary_dim%16=0",
)
ENTRY_POINTS = (FUNC, VARLEN, KVCACHE)
# The varlen function on a padded batch: the offsets delimit slots, and seqused_* gives the lengths.
SEQUSED = replace(
    FUNC,
    name=f"{VARLEN.name} seqused",
    settings={"layout": "(bl)hd", "lse_layout": "h(bl)", "align": "bottom_right"},
    keywords=COMMON_KEYWORDS | LENGTH_KEYWORDS | {"seqused_q": "q_lens", "seqused_k": "kv_lens"},
    roles={
        "q_offsets": TensorRole("", lambda c: make_offsets(c, [c.call.q.shape[2]] * c.call.batch)),
        "kv_offsets": TensorRole("", lambda c: make_offsets(c, [c.call.k.shape[2]] * c.call.batch)),
        "max_q_len": TensorRole("", lambda c: c.call.q.shape[2]),
        "max_kv_len": TensorRole("", lambda c: c.call.k.shape[2]),
    },
    declares="pad_rows=any",
)


def extend_preset(preset: Preset, changes: Preset) -> Preset:
    """Returns `preset` with the keywords, roles, capabilities and conventions of `changes` too."""
    return replace(
        preset,
        keywords={**preset.keywords, **changes.keywords},
        roles={**preset.roles, **changes.roles},
        takes=f"{preset.takes} {changes.takes}",
        supports=f"{preset.supports} {changes.supports}",
        declares=f"{preset.declares} {changes.declares}",
    )


def extend_variants(variants: Variants, changes: Preset) -> Variants:
    return {variant: extend_preset(preset, changes) for variant, preset in variants.items()}


def get_max_q_len_bound(context: RoleContext) -> int:
    """Release 2 reads a maximum of 1 as one query in every sequence, and rejects a maximum of 0."""
    lengths = list_q_lengths(context.call)
    return max(lengths) if min(lengths) else max(2, *lengths)


# Hidden scores are -inf before they are scaled. The launch grid limits the two counts.
RELEASE_2_LIMITS = "scale>0 batch<=65535 heads<=65535"
RELEASE_2 = Preset(
    roles={"max_q_len": TensorRole("", get_max_q_len_bound)},
    supports=(
        f"{RELEASE_2_LIMITS} "
        # Causal ALiBi omits a term that is constant in each row, which shifts the log-sum-exp.
        "lse=0|alibi=0|causal=0 lse=0|alibi=0|window_right!=0 "
        # With one query, the group takes the place of the query length in the check on the cache.
        "append=0|q_len>1|group<=kv_len "
        "dropout=0|softcap=0 dropout=0|page_size=0"
    ),
    declares="unrepeatable=dq",
)
# Later releases also sum dk and dv over the heads of a group with atomic additions.
ATOMIC_GRADIENTS = "unrepeatable=dq,dk,dv"
RELEASE_3 = Preset(
    takes="v_dim",
    supports=(
        # V has K's size, unless head_dim <= 64, or K has 136 to 192 and V has 104 to 128.
        "v_dim%8=0 v_dim<=512 v_dim=head_dim|head_dim<=64|head_dim>128 "
        "v_dim=head_dim|head_dim<=192 v_dim=head_dim|head_dim<=64|v_dim=104,112,120,128 "
        # A call without any key has a log-sum-exp of +inf; any other empty row has -inf.
        "lse=0|packed=0|real_keys>0"
    ),
    declares=f"nan_in_cache=leaks {ATOMIC_GRADIENTS}",
)
# Its assertions on head sizes depend on the GPU, and count as refusals.
RELEASE_4 = Preset(takes="v_dim", supports="v_dim%8=0 v_dim<=256", declares=ATOMIC_GRADIENTS)
# What each value of vLLM's `fa_version` changes. Conventions hold for all variants, so release 2's
# log-sum-exp of an empty row cannot be declared.
VLLM_VERSIONS = {
    2: extend_preset(RELEASE_2, Preset(supports="page_size%16=0 sinks=0 lse=0|empty_rows=0")),
    # Release 3 takes sinks in bfloat16 only, which cannot represent those of a case.
    3: extend_preset(RELEASE_3, Preset(supports="alibi=0 sinks=0")),
    4: extend_preset(RELEASE_4, Preset(supports="alibi=0")),
}


def list_parameter_names(functions: Mapping[str, Any]) -> set[str]:
    signatures = (KernelSignature(function, {}, FUNC.usage) for function in functions.values())
    return {name for signature in signatures for name in signature.parameters}


def list_generic_variants(functions: Mapping[str, Any]) -> Variants:
    """Returns the presets for a module that imitates FlashAttention."""
    # Release 3 renamed block_table to page_table, and added the other two parameters.
    is_release_3 = list_parameter_names(functions) & {"page_table", "attention_chunk", "qv"}
    changes = Preset(
        supports="q_layout!=padded k_layout!=padded v_layout!=padded",
        declares="" if is_release_3 else "empty_lse=+inf",
    )
    return extend_variants(dict(enumerate(ENTRY_POINTS)), changes)


def get_release_4_conventions() -> str:
    """On Blackwell, release 4 rescales a tile only when one of its rows requires it."""
    import torch

    is_blackwell = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (10, 11)
    return "key_coupling=yes" if is_blackwell else ""


def make_vllm_preset(version: int) -> Preset:
    selector = Preset(
        keywords={"fa_version": "version"},
        roles={"version": TensorRole("", lambda _: version)},
        supports="backward=0 dropout=0",  # The fork is built for inference.
        declares=get_release_4_conventions() if version == 4 else "",
    )
    preset = extend_preset(extend_preset(VARLEN, VLLM_VERSIONS[version]), selector)
    return replace(preset, name=f"{VARLEN.name} fa_version={version}")


def find_release(functions: Mapping[str, Any]) -> Variants | None:
    """Returns the presets of the release that defines `functions`, or None for other code."""
    module_name = str(getattr(next(iter(functions.values())), "__module__", ""))
    packages, variants = module_name.split("."), dict(enumerate(ENTRY_POINTS))
    names = list_parameter_names(functions)
    if "vllm_flash_attn" in packages and "fa_version" in names:
        is_supported = vars(sys.modules[module_name]).get("is_fa_version_supported", (2).__eq__)
        versions = [version for version in VLLM_VERSIONS if is_supported(version)] or [2]
        return {1 if v == 2 else v: make_vllm_preset(v) for v in versions}
    if packages[0] not in ("flash_attn", "flash_attn_3", "flash_attn_interface"):
        return None
    if "cute" in packages:
        changes = extend_preset(RELEASE_4, Preset(declares=get_release_4_conventions()))
        return extend_variants(variants | {5: SEQUSED}, changes)
    if names & {"seqused_q", "attention_chunk", "qv"}:
        return extend_variants(variants | {5: SEQUSED}, RELEASE_3)
    changes = Preset(supports="page_size%256=0", declares="empty_lse=+inf")
    return extend_variants(variants, extend_preset(RELEASE_2, changes))
