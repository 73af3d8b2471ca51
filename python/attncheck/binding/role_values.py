"""Computes the values of the roles in roles.py from a call. None omits an optional argument."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from attncheck.abi import Call
from attncheck.arrays import Arrays, read_integers
from attncheck.binding.training_mode import derive_call_seed
from attncheck.tables import get_kv_len, get_tensor_info


@dataclass
class RoleContext:
    call: Call
    arrays: Arrays
    roles: Collection[str]  # those for which the kernel has a parameter
    required_roles: Collection[str]  # those whose parameter has no default
    convert_keys: Callable[[Any], Any]  # converts a view to the layout of K and V
    convert_cache: Callable[[Any], Any]  # the same, for a view that is paged if K is
    convert_queries: Callable[[Any], Any]
    settings: Mapping[str, str]
    needs_kv_lengths: bool  # True if they are passed even when no key is a pad
    is_training: bool = False
    page_table: Any = None  # [batch, pages_per_sequence]
    page_size: int | None = None


ValueGetter = Callable[[RoleContext], Any]


def make_member_getter(name: str) -> ValueGetter:
    """Returns a getter for the tensor or array `name` of attncheck_call."""

    def get_member(context: RoleContext) -> Any:
        if get_tensor_info(name).is_array:
            return context.arrays.make_array_view(context.call, name)
        tensor = getattr(context.call, name)
        return context.convert_keys(context.arrays.make_view(tensor)) if tensor.data else None

    return get_member


def _list_lengths(call: Call, offsets_address: int, ends_address: int, size: int) -> list[int]:
    if offsets_address:
        offsets = read_integers(offsets_address, call.batch + 1)
        return [end - begin for begin, end in itertools.pairwise(offsets)]
    return read_integers(ends_address, call.batch) if ends_address else [size] * call.batch


def list_q_lengths(call: Call) -> list[int]:
    return _list_lengths(call, call.q_offsets, call.q_end, call.q.shape[2])


def list_kv_lengths(call: Call) -> list[int]:
    return _list_lengths(call, call.kv_offsets, call.kv_end, get_kv_len(call))


def make_offsets(context: RoleContext, lengths: list[int]) -> Any:
    return context.arrays.make_int32_array([0, *itertools.accumulate(lengths)])


def make_shared_offsets(context: RoleContext) -> Any:
    if list_q_lengths(context.call) != list_kv_lengths(context.call):
        raise NotImplementedError("one array of offsets requires equal query and key lengths")
    return make_offsets(context, list_q_lengths(context.call))


def make_kv_lengths(context: RoleContext) -> Any:
    """The lengths exclude rows that the call appends."""
    call = context.call
    if call.kv_end:
        lengths = context.arrays.make_array_view(call, "kv_end")
        return lengths - call.q.shape[2] if call.k_new.data else lengths
    is_passed = context.needs_kv_lengths
    return context.arrays.make_int32_array(list_kv_lengths(call)) if is_passed else None


def _list_page_counts(context: RoleContext) -> list[int]:
    assert context.page_size
    return [-(-length // context.page_size) for length in list_kv_lengths(context.call)]


def make_page_offsets(context: RoleContext) -> Any:
    return make_offsets(context, _list_page_counts(context))


def make_page_indices(context: RoleContext) -> Any:
    rows = zip(context.page_table.tolist(), _list_page_counts(context), strict=True)
    return context.arrays.make_int32_array([page for row, count in rows for page in row[:count]])


def make_last_page_lengths(context: RoleContext) -> Any:
    assert context.page_size
    lengths = [(length - 1) % context.page_size + 1 for length in list_kv_lengths(context.call)]
    return context.arrays.make_int32_array(lengths)


def make_seed(context: RoleContext) -> int | None:
    is_passed = context.call.dropout or "seed" in context.required_roles
    return derive_call_seed(context.call) if is_passed else None


def make_generator(context: RoleContext) -> Any:
    is_passed = context.call.dropout or "generator" in context.required_roles
    return context.arrays.make_generator(derive_call_seed(context.call)) if is_passed else None


def make_attention_module(context: RoleContext) -> SimpleNamespace:
    """Returns a stand-in for the `module` argument of a transformers attention function."""
    call = context.call
    heads, kv_heads = call.q.shape[1], call.k.shape[1]
    sizes = {
        "num_heads": heads,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_key_value_groups": heads // kv_heads,
        "head_dim": call.q.shape[3],
    }
    return SimpleNamespace(
        **sizes,
        config=SimpleNamespace(**sizes, _attn_implementation="eager"),
        is_causal=bool(call.causal),
        scaling=call.scale,
        attention_dropout=call.dropout,
        layer_idx=0,
        training=context.is_training,
    )
