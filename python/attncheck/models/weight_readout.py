"""Measures the weights that a transformers attention function applies to V."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

AttentionFunction = Callable[..., tuple[Any, Any]]


def read_weights(apply_attention: Callable[[Any], Any], value: Any) -> Any:
    """Returns the weights, [batch, heads, queries, keys], by passing the identity matrix as V.

    `apply_attention` maps a V shaped like `value`, [batch, kv_heads, keys, dim], to [batch,
    queries, heads, dim]. V keeps its shape, so each call reads the weights of `dim` keys.
    """
    key_count, dim = value.shape[-2:]
    identity: Any = torch.eye(key_count, key_count + -key_count % dim, dtype=value.dtype)
    parts = [
        apply_attention(part.expand_as(value).contiguous()) for part in identity.split(dim, dim=1)
    ]
    return torch.cat(parts, dim=-1)[..., :key_count].transpose(1, 2)


@contextlib.contextmanager
def record_weights(
    registry: MutableMapping[str, AttentionFunction], name: str
) -> Iterator[list[Any]]:
    """Patches `registry[name]` to return its measured weights, and yields a list of them."""
    original = registry[name]
    recorded: list[Any] = []

    def compute_and_record_weights(
        module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Keep the code path that the function uses when no weights are requested.
        kwargs.pop("output_attentions", None)

        def apply_attention(values: Any) -> Any:
            output = original(module, query, key, values, *args, **kwargs)[0]
            return output.reshape(query.shape[0], query.shape[2], query.shape[1], -1)

        recorded.append(read_weights(apply_attention, value))
        return original(module, query, key, value, *args, **kwargs)[0], recorded[-1]

    registry[name] = compute_and_record_weights
    try:
        yield recorded
    finally:
        registry[name] = original
