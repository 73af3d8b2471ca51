"""nn.Transformer, with padding masks derived from pad_id.

attncheck check model:examples/models/nn_transformer.py:translator
attncheck check model:examples/models/nn_transformer.py:make_translator_without_memory_mask
"""

import torch
from torch import Tensor, nn

WIDTH = 16


class Translator(nn.Module):
    pad_id = 0

    def __init__(self, masks_memory: bool) -> None:
        super().__init__()
        self.masks_memory = masks_memory
        self.tokens = nn.Embedding(50, WIDTH)
        self.positions = nn.Embedding(64, WIDTH)
        self.transformer = nn.Transformer(WIDTH, 2, 2, 2, 32, batch_first=True)
        self.head = nn.Linear(WIDTH, 50)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        x: Tensor = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return x

    def encode(self, src: Tensor) -> Tensor:
        memory: Tensor = self.transformer.encoder(
            self.embed_tokens(src), src_key_padding_mask=src == self.pad_id
        )
        return memory

    def forward(self, src: Tensor, tgt: Tensor) -> Tensor:
        out = self.transformer(
            self.embed_tokens(src),
            self.embed_tokens(tgt),
            tgt_mask=torch.ones(tgt.shape[1], tgt.shape[1], dtype=torch.bool).triu(1),
            src_key_padding_mask=src == self.pad_id,
            tgt_key_padding_mask=tgt == self.pad_id,
            memory_key_padding_mask=src == self.pad_id if self.masks_memory else None,
        )
        logits: Tensor = self.head(out)
        return logits


def translator() -> nn.Module:
    return Translator(masks_memory=True).eval()


def make_translator_without_memory_mask() -> nn.Module:
    """Masks source padding in the encoder, but omits memory_key_padding_mask."""
    return Translator(masks_memory=False).eval()
