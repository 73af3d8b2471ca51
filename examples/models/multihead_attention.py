"""nn.MultiheadAttention as an encoder, and as a decoder whose cache steps one token at a time.

attncheck check model:examples/models/multihead_attention.py:encoder --expect encoder
attncheck check model:examples/models/multihead_attention.py:decoder
"""

import torch
from torch import Tensor, nn

WIDTH = 16


class Encoder(nn.Module):
    def __init__(self, dropout: float = 0.1) -> None:
        super().__init__()
        self.tokens = nn.Embedding(50, WIDTH)
        self.positions = nn.Embedding(64, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout, batch_first=True)

    def embed_tokens(self, ids: Tensor, past: int = 0) -> Tensor:
        x: Tensor = self.tokens(ids) + self.positions(past + torch.arange(ids.shape[1]))
        return x

    def forward(
        self, ids: Tensor, key_padding_mask: Tensor, need_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        x = self.embed_tokens(ids)
        out, weights = self.attention(
            x,
            x,
            x,
            key_padding_mask,
            need_weights,
            self.make_attention_mask(x),
            average_attn_weights=False,
        )
        return x + out, weights

    def make_attention_mask(self, x: Tensor) -> Tensor | None:
        """Returns attn_mask for nn.MultiheadAttention, in which True is hidden."""
        return None


class Decoder(Encoder):
    def make_attention_mask(self, x: Tensor) -> Tensor | None:
        return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)

    def step(
        self, ids: Tensor, cache: Tensor | None, past: int, key_padding_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`ids` holds the new token. `key_padding_mask` covers the cached tokens too."""
        x = self.embed_tokens(ids, past)
        keys = x if cache is None else torch.cat([cache, x], 1)
        return x + self.attention(x, keys, keys, key_padding_mask)[0], keys

    def reorder(self, cache: Tensor, order: Tensor) -> Tensor:
        return cache[order]


def encoder() -> nn.Module:
    return Encoder().eval()


def decoder() -> nn.Module:
    return Decoder().eval()


def make_training_decoder() -> nn.Module:
    return Decoder()
