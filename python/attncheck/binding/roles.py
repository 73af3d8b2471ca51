"""The roles of parameters that describe tensors. parameter_names.py has those of options."""

from dataclasses import dataclass

from attncheck.binding import role_values as values
from attncheck.binding import serving_values as serving
from attncheck.binding.role_values import (
    ValueGetter,
    list_kv_lengths,
    list_q_lengths,
    make_member_getter,
    make_offsets,
)
from attncheck.parameter_names import Role, get_role, normalize_name
from attncheck.tables import get_kv_len


@dataclass(frozen=True)
class TensorRole:
    capabilities: str  # the words of `takes` that a parameter with this role provides
    get_value: ValueGetter | None  # None if BoundKernel computes the value from a layout
    names: str = ""  # those that inference recognizes; a preset lists its own
    probed_capabilities: str = ""  # words that it provides only if a probe finds them implemented


# Roles whose values are passed to Kernel as inputs, in this order.
INPUT_NAMES = {
    "q": "q query queries xq q_states query_states query_layer q_in q_tensor",
    "k": "k key keys xk k_states key_states key_layer k_in k_tensor k_cache key_cache cache_k "
    "k_pages key_pages k_pool k_buffer paged_k",
    "v": "v value values xv v_states value_states value_layer v_in v_tensor v_cache value_cache "
    "cache_v v_pages value_pages v_pool v_buffer paged_v",
    "qkv": "qkv packed_qkv qkv_packed mixed_qkv fused_qkv",
    "kv": "kv packed_kv kv_packed key_value kv_cache paged_kv_cache kv_pages kv_pool kv_buffer",
}
ROTARY_WORDS = "rotary_interleaved rotary_half"
TENSOR_ROLES = {
    "module": TensorRole("", values.make_attention_module, "module attn_module"),
    "out": TensorRole("", None, "out o output out_buffer output_buffer out_tensor result dst"),
    "lse_buffer": TensorRole(
        "lse", None, "lse lse_out out_lse lse_buffer softmax_lse logsumexp output_lse"),
    # Sizes and dtypes.
    "batch": TensorRole("", lambda c: c.call.batch, "batch batch_size bsz b num_seqs"),
    "heads": TensorRole(
        "", lambda c: c.call.q.shape[1],
        "num_heads n_heads n_head num_head heads h num_q_heads n_q_heads num_qo_heads "
        "num_query_heads num_attention_heads head_count"),
    "kv_heads": TensorRole(
        "", lambda c: c.call.k.shape[1],
        "num_kv_heads n_kv_heads n_kv_head kv_heads num_key_value_heads num_heads_k"),
    "group": TensorRole(
        "", lambda c: c.call.q.shape[1] // c.call.k.shape[1],
        "n_rep num_key_value_groups num_queries_per_kv kv_group_num gqa_ratio"),
    "head_dim": TensorRole(
        "", lambda c: c.call.q.shape[3], "head_dim head_size d_head dim_head d_k d head_dim_qk"),
    "length": TensorRole(
        "", lambda c: get_kv_len(c.call), "seq_len n_ctx sequence_length seq_length n"),
    "q_len": TensorRole("", lambda c: c.call.q.shape[2], "q_len seqlen_q query_len q_seq_len"),
    "kv_len": TensorRole(
        "", lambda c: get_kv_len(c.call), "kv_len k_len seqlen_k seqlen_kv key_len kv_seq_len"),
    "q_dtype": TensorRole("", lambda c: c.arrays.get_library_dtype(c.call.q.dtype), "q_data_type"),
    "out_dtype": TensorRole("mixed_dtypes", lambda c: c.arrays.get_library_dtype(c.call.out.dtype)),
    # Positions.
    "q_offset": TensorRole(
        "", lambda c: max(0, get_kv_len(c.call) - c.call.q.shape[2]),
        "q_offset query_offset past_len past_length start_pos q_start"),
    "bottom_right": TensorRole("bottom_right", lambda c: bool(c.call.bottom_right)),
    "prefix": TensorRole("prefix", lambda c: c.call.prefix or None),
    "chunk": TensorRole("chunk", lambda c: c.call.chunk or None, "attention_chunk"),
    # Packed and padded sequences.
    "offsets": TensorRole(
        "packed", values.make_shared_offsets,
        "cu_seqlens cu_lens offsets seq_offsets indptr seq_start_loc"),
    "q_offsets": TensorRole(
        "packed", lambda c: make_offsets(c, list_q_lengths(c.call)),
        "cu_seqlens_q cu_seq_q cu_q cu_q_lens cu_query_lens q_offsets q_cu_seqlens qo_indptr "
        "q_indptr query_start_loc"),
    "kv_offsets": TensorRole(
        "packed", lambda c: make_offsets(c, list_kv_lengths(c.call)),
        "cu_seqlens_k cu_seqlens_kv cu_seq_k cu_k cu_kv cu_kv_lens kv_offsets k_offsets "
        "kv_cu_seqlens k_cu_seqlens kv_indptr"),
    "max_length": TensorRole(
        "", lambda c: max(list_q_lengths(c.call) + list_kv_lengths(c.call)),
        "max_seqlen max_len max_s max_context_len"),
    "max_q_len": TensorRole(
        "", lambda c: max(list_q_lengths(c.call)), "max_seqlen_q max_q max_q_len max_query_len"),
    "max_kv_len": TensorRole(
        "", lambda c: max(list_kv_lengths(c.call)),
        "max_seqlen_k max_seqlen_kv max_k max_kv_len max_k_len"),
    "q_lens": TensorRole(
        "q_lens", lambda c: c.arrays.make_int32_array(list_q_lengths(c.call)),
        "q_lens query_lens q_lengths query_lengths q_seqlens seqlens_q seqused_q "
        "query_seq_lengths"),
    "kv_lens": TensorRole(
        "kv_lens", values.make_kv_lengths,
        "kv_lens seq_lens cache_seqlens context_lens seqused_k kv_end lengths lens k_lens "
        "kv_lengths key_lengths key_lens seq_lengths valid_lens cache_lens cache_lengths "
        "context_lengths ctx_lens kv_seqlens seqlens_k key_value_seq_lengths"),
    # KV caches. The last three are a page table in compressed sparse row (CSR) form.
    "kv_begin": TensorRole("kv_left_pads", make_member_getter("kv_begin")),
    "k_new": TensorRole("append", make_member_getter("k_new")),
    "v_new": TensorRole("append", make_member_getter("v_new")),
    "cache_indices": TensorRole(
        "cache_batch_idx", make_member_getter("cache_batch_idx"),
        "cache_batch_idx cache_batch_indices cache_indices kv_batch_idx"),
    "page_table": TensorRole(
        "paged", lambda c: c.page_table, "block_table block_tables page_table page_tables"),
    "page_size": TensorRole("", lambda c: c.page_size, "page_size page_block_size"),
    "page_indices": TensorRole(
        "paged", values.make_page_indices,
        "page_indices kv_indices paged_kv_indices kv_page_indices block_indices page_ids indices"),
    "page_offsets": TensorRole(
        "paged", values.make_page_offsets,
        "page_offsets page_indptr paged_kv_indptr kv_page_indptr block_indptr"),
    "last_page_len": TensorRole(
        "paged", values.make_last_page_lengths,
        "last_page_len last_page_lens kv_last_page_len kv_last_page_lens paged_kv_last_page_len"),
    # Terms of the scores.
    "alibi_slopes": TensorRole("alibi", make_member_getter("alibi_slopes"), "alibi_slopes slopes"),
    "sinks": TensorRole(
        "sinks", make_member_getter("sinks"), "sinks s_aux learnable_sink attn_sink sink_logits"),
    # Requests for other results.
    "return_lse": TensorRole(
        "lse", lambda c: bool(c.call.lse.data),
        "return_lse return_softmax_lse return_logsumexp need_lse with_lse"),
    "return_weights": TensorRole(
        "weights", lambda c: bool(c.call.weights.data),
        "return_weights need_weights output_attentions return_attn return_attention "
        "return_attn_weights return_attention_weights return_probs"),
    # Training.
    "training": TensorRole("", lambda c: c.is_training, "training is_training train"),
    "seed": TensorRole(
        "", values.make_seed, "seed dropout_seed philox_seed rng_seed random_seed drop_seed",
        "dropout"),
    "generator": TensorRole(
        "", values.make_generator, "generator rng dropout_rng rng_key prng_key dropout_key",
        "dropout"),
    "broadcast_dropout": TensorRole("", lambda _: False, "broadcast_dropout", "dropout"),
    # Quantized inputs, latent attention, lists of keys and rotary embeddings.
    "q_descale": TensorRole(
        "", serving.make_descale_getter("q_descale"), "q_descale descale_q q_scale scale_q",
        "fp8_q"),
    "k_descale": TensorRole(
        "", serving.make_descale_getter("k_descale"),
        "k_descale descale_k k_scale k_scales key_scale key_scales k_scale_cache scale_k",
        serving.QUANTIZATION_WORDS),
    "v_descale": TensorRole(
        "", serving.make_descale_getter("v_descale"),
        "v_descale descale_v v_scale v_scales value_scale value_scales v_scale_cache scale_v",
        serving.QUANTIZATION_WORDS),
    "qv": TensorRole("", serving.make_second_query, "qv", "qv"),
    "topk_indices": TensorRole(
        "", serving.make_topk_indices,
        "topk_indices topk_idx topk_ids gather_kv_indices sparse_indices selected_indices",
        "indices large_indices"),
    "rotary_cos": TensorRole(
        "", serving.make_rotary_getter("rotary_cos"), "rotary_cos", ROTARY_WORDS),
    "rotary_sin": TensorRole(
        "", serving.make_rotary_getter("rotary_sin"), "rotary_sin", ROTARY_WORDS),
    "rotary_interleaved": TensorRole(
        "", serving.get_rotary_interleaved, "rotary_interleaved", ROTARY_WORDS),
}  # fmt: skip
OFFSET_ROLES = ("offsets", "q_offsets", "kv_offsets")
PAGE_ROLES = ("page_table", "page_indices")
OPTION_ROLES = {role.name.lower(): role for role in Role if role is not Role.AMBIGUOUS_SCALE}
ALL_ROLES = (*INPUT_NAMES, *TENSOR_ROLES, *OPTION_ROLES)

_ROLE_BY_NAME = {
    normalize_name(name): role
    for role, names in (INPUT_NAMES | {r: row.names for r, row in TENSOR_ROLES.items()}).items()
    for name in names.split()
}


def find_role(name: str) -> str | None:
    """Returns an element of ALL_ROLES, or None for an unknown or private name."""
    if role := get_role(name):
        return role.name.lower().removeprefix("ambiguous_")
    return None if name.startswith("_") else _ROLE_BY_NAME.get(normalize_name(name))
