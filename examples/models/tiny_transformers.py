"""Tiny random models of any text architecture in transformers. Nothing is downloaded.

    attncheck check model:examples/models/tiny_transformers.py:qwen2

The name after the file is a `model_type`.
"""

from collections.abc import Callable
from typing import Any

import transformers

# Each value replaces the default of the configuration's field with that name, if it has one.
SIZES = {
    "vocab_size": 50,
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size"), 32),
    **dict.fromkeys(("word_embed_proj_dim", "pooler_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"), 16),
    **dict.fromkeys(("shared_expert_intermediate_size", "ffn_dim", "d_ff", "d_inner"), 16),
    **dict.fromkeys(("hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 16),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 4),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "rotary_dim"), 8),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(
        ("sliding_window", "window_size", "attention_chunk_size", "local_attention"), 6
    ),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    "use_sliding_window": True,
    "max_window_layers": 2,
    "initializer_range": 0.2,
}
EXTRA_FIELDS: dict[str, dict[str, Any]] = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gemma3_text": {"sliding_window_pattern": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        **dict.fromkeys(
            ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8
        ),
        **dict.fromkeys(("n_group", "topk_group"), 1),
    },
}


def make_model(model_type: str, **fields: Any) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict()
    sizes = {name: value for name, value in SIZES.items() if name in defaults}
    config = config_class(**sizes | EXTRA_FIELDS.get(model_type, {}) | fields)
    return transformers.AutoModel.from_config(config).eval()


def __getattr__(model_type: str) -> Callable[[], Any]:
    if model_type not in transformers.CONFIG_MAPPING:
        raise AttributeError(model_type)
    return lambda: make_model(model_type)
