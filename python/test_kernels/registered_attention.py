"""Decoders with a registered attention, on a stub of the transformers API that the adapter uses."""

import sys
from types import ModuleType, SimpleNamespace

import torch
from torch import nn


class PreTrainedModel(nn.Module):
    main_input_name = "input_ids"


class ModelOutput(dict):
    def __getitem__(self, key):
        return super().__getitem__("last_hidden_state" if key == 0 else key)


def compute_eager_attention(module, query, key, value, attention_mask, **kwargs):
    weights = (query @ key.mT).masked_fill(~attention_mask, -torch.inf).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


def compute_normalized_attention(*args, **kwargs):
    return compute_eager_attention(*args, **kwargs)[0], None


def compute_doubled_attention(*args, **kwargs):
    """Applies rows that sum to 2, but returns rows that sum to 1."""
    out, weights = compute_eager_attention(*args, **kwargs)
    return 2 * out, weights


REGISTRY = {"normalized": compute_normalized_attention, "doubled": compute_doubled_attention}


def install_module(name, **attributes):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes)


install_module(
    "transformers",
    __version__="5.0.0",
    PreTrainedModel=PreTrainedModel,
    modeling_utils=SimpleNamespace(ALL_ATTENTION_FUNCTIONS=REGISTRY),
)
install_module(
    "transformers.models.auto",
    modeling_auto=SimpleNamespace(
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES={"tiny"}, MODEL_FOR_MASKED_LM_MAPPING_NAMES=()
    ),
)


class Decoder(PreTrainedModel):
    def __init__(self, implementation, is_eager_for_weights=False):
        super().__init__()
        self.config = SimpleNamespace(model_type="tiny", _attn_implementation=implementation)
        self.config.get_text_config = lambda: self.config
        self.tokens = nn.Embedding(20, 8)
        self.is_eager_for_weights = is_eager_for_weights

    def get_input_embeddings(self):
        return self.tokens

    def forward(self, input_ids, attention_mask, output_attentions=False, return_dict=True):
        x = self.tokens(input_ids).unflatten(-1, (2, 4)).transpose(1, 2) / 2
        causal = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool).tril()
        run_attention = REGISTRY[self.config._attn_implementation]
        if output_attentions and self.is_eager_for_weights:
            run_attention = compute_eager_attention
        out, weights = run_attention(self, x, x, x, causal & attention_mask[:, None, None].bool())
        attentions = (weights,) if output_attentions else None
        return ModelOutput(last_hidden_state=out.flatten(2), attentions=attentions)


def make_normalized_decoder():
    return Decoder("normalized")


def make_doubled_decoder():
    return Decoder("doubled")


def make_eager_fallback_decoder():
    return Decoder("doubled", is_eager_for_weights=True)
