"""Decoders whose configuration has a sliding window or chunks, and variants that ignore it."""

from types import SimpleNamespace

import torch
from torch import nn

WINDOW = 5
SLIDING, FULL, CHUNKED = "sliding_attention", "full_attention", "chunked_attention"


class Layer(nn.Module):
    def __init__(self, is_visible):
        super().__init__()
        self.projection = nn.Linear(8, 24)
        self.is_visible = is_visible

    def forward(self, x, real):
        q, k, v = self.projection(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        j = torch.arange(x.shape[1])
        i = j[:, None]
        mask = (j <= i) & self.is_visible(i, j) & real[:, None, None].bool() | (j == i)
        out = nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return x + out.transpose(1, 2).flatten(2)


class Decoder(nn.Module):
    max_len = 40

    def __init__(self, layer_types, rules):
        super().__init__()
        self.config = SimpleNamespace(
            sliding_window=WINDOW, attention_chunk_size=4, layer_types=layer_types
        )
        self.tokens = nn.Embedding(20, 8, padding_idx=0)
        self.layers = nn.ModuleList(map(Layer, rules))

    def forward(self, ids, attention_mask):
        x = self.tokens(ids)
        for layer in self.layers:
            x = layer(x, attention_mask)
        return x


def is_in_window(i, j):
    return i - j < WINDOW


def is_in_chunk(i, j):
    return i // 4 == j // 4


def is_any_key(i, j):
    return j >= 0


def make_correct_decoder():
    return Decoder([FULL, SLIDING, CHUNKED], [is_any_key, is_in_window, is_in_chunk])


def make_decoder_without_window():
    return Decoder([FULL, SLIDING], [is_any_key, is_any_key])


def make_decoder_with_swapped_layers():
    return Decoder([FULL, SLIDING], [is_in_window, is_in_window])


def make_decoder_without_chunks():
    return Decoder([CHUNKED], [is_in_window])


def make_decoder_with_faulty_attention():
    """Its attention lacks the scale, which no comparison of the model with itself shows."""
    sdpa = nn.functional.scaled_dot_product_attention
    nn.functional.scaled_dot_product_attention = lambda *args: sdpa(*args, scale=1.0)
    return make_correct_decoder()
