"""Maps the common parameter names of attention functions to their roles."""

from enum import Enum, auto


class Role(Enum):
    CAUSAL = auto()
    SCALE = auto()  # a multiplier of the scores in every library
    AMBIGUOUS_SCALE = auto()  # a multiplier or a divisor
    MASK = auto()  # boolean of either polarity, or additive
    KEY_PADDING_MASK = auto()
    BIAS = auto()  # additive
    WINDOW = auto()  # a (left, right) pair, or one integer
    WINDOW_LEFT = auto()
    WINDOW_RIGHT = auto()
    SOFTCAP = auto()
    GROUPED_HEADS = auto()
    DROPOUT = auto()
    NUM_SPLITS = auto()
    TILE_SIZE = auto()
    TUNING_FLAG = auto()
    SM_MARGIN = auto()
    NUM_WARPS = auto()
    NUM_STAGES = auto()


def _combine_words(first_words: str, second_words: str) -> str:
    return " ".join(f"{a}_{b}" for a in first_words.split() for b in second_words.split())


# These names state what True means, so no probe may choose the other polarity.
VISIBLE_MASK_NAMES = ("custom_mask", "keep_mask", "valid_mask", "visible_mask", "allowed_mask")
HIDDEN_MASK_NAMES = ("hidden_mask", "ignore_mask", "blocked_mask")
_NAMES = {
    Role.CAUSAL: "is_causal causal use_causal_mask use_causal causal_mask causal_masking "
    "apply_causal_mask causal_attention is_causal_mask causal_flag",
    Role.SCALE: "softmax_scale sm_scale",
    Role.AMBIGUOUS_SCALE: "scale scaling scale_factor scaling_factor qk_scale attn_scale "
    "attention_scale scale_value logit_scale logits_scale score_scale softmax_scaling",
    Role.MASK: "attn_mask mask attention_mask att_mask bool_mask "
    + " ".join(VISIBLE_MASK_NAMES + HIDDEN_MASK_NAMES),
    Role.KEY_PADDING_MASK: "key_padding_mask padding_mask pad_mask key_mask kv_mask",
    Role.BIAS: "bias attn_bias attention_bias additive_mask position_bias score_bias",
    Role.WINDOW: "window_size window sliding_window sliding_window_size local_window "
    "local_window_size attention_window attn_window window_len window_length win_size",
    Role.WINDOW_LEFT: "window_left window_size_left left_window left_window_size",
    Role.WINDOW_RIGHT: "window_right window_size_right right_window right_window_size",
    Role.SOFTCAP: "softcap logits_soft_cap logit_softcap logit_cap softcapping "
    "attn_logit_softcapping attn_logits_soft_cap attn_softcap soft_cap",
    Role.GROUPED_HEADS: "enable_gqa gqa use_gqa is_gqa",
    Role.DROPOUT: "dropout_p dropout dropout_rate dropout_prob attn_dropout attention_dropout "
    "p_dropout p_drop drop_p drop_prob attn_drop attn_pdrop attn_dropout_p dropout_probability",
    Role.NUM_SPLITS: "num_splits num_kv_splits n_splits split_k kv_splits splits split_kv "
    "num_split num_k_splits n_kv_splits split_count",
    Role.TILE_SIZE: " ".join(
        [
            _combine_words("block tile block_size tile_size", "m n q k kv"),
            _combine_words("q k kv m n query key", "block_size chunk_size tile_size block tile"),
            "block_size tile_size chunk_size block tile br bc bm bn",
        ]
    ),
    Role.TUNING_FLAG: "deterministic pack_gqa warp_specialize use_tensor_cores disable_split_kv "
    "use_split_kv use_tma enable_pdl persistent use_exp2",
    Role.SM_MARGIN: "sm_margin",
    Role.NUM_WARPS: "num_warps",
    Role.NUM_STAGES: "num_stages",
}
# These names need a bool or int default; otherwise they may denote a tensor or a sparsity block
# size.
NAMES_THAT_NEED_DEFAULT = {"causal_mask", "block", "block_size", "chunk_size"}
# Within a role, the most common name comes first.
COMMON_NAMES = {role: tuple(names.split()) for role, names in _NAMES.items()}


def normalize_name(name: str) -> str:
    return name.lower().replace("_", "")


_ROLE_BY_NAME = {normalize_name(n): role for role, names in COMMON_NAMES.items() for n in names}


def get_role(name: str) -> Role | None:
    """Ignores letter case and underscores, so `IS_CAUSAL` and `isCausal` equal `is_causal`."""
    # By convention, a leading underscore marks a private parameter.
    return None if name.startswith("_") else _ROLE_BY_NAME.get(normalize_name(name))
