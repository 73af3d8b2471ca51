// The rows of the tensor table: one for each tensor or array of attncheck_call. C++17 or later.
#pragma once

#include <array>
#include <cstddef>

namespace attncheck {

// An axis of a tensor before packing, paging or broadcasting.
enum class TensorAxis {
  kOne,
  kBatch,
  kBatchPlusOne,
  kHeads,
  kKvHeads,
  kQLen,
  kKvLen,
  kHeadDim,
  kVDim,
  kPagesPerSequence,
  kDescaleColumns,
  kTopK,
  kQBlocks,
  kKvBlocks,
  kRotaryRows,
  kRotaryPairs
};

struct TensorAxes {
  template <class... Axes>
  constexpr explicit TensorAxes(Axes... list) : axes{list...}, rank(sizeof...(list)) {}

  constexpr const TensorAxis* begin() const { return axes.data(); }
  constexpr const TensorAxis* end() const { return axes.data() + rank; }

  std::array<TensorAxis, 4> axes;
  size_t rank;
};

}  // namespace attncheck

// TENSOR is for an attncheck_tensor and ARRAY for a pointer. The first two columns are the member's
// name and its axes, with A standing for TensorAxis. The others are private to the suite:
// spec/tensor_table.h defines them.
// clang-format off
#define ATTNCHECK_FOR_EACH_CALL_TENSOR(TENSOR, ARRAY) \
  TENSOR(q, (A::kBatch, A::kHeads, A::kQLen, A::kHeadDim), .id = 0, .index_space = kQueryRows, \
         .dtype_field = &Case::dtype, .layout_field = &Case::q_layout, .source = &Problem::q, \
         .format_field = &Case::q_format) \
  TENSOR(k, (A::kBatch, A::kKvHeads, A::kKvLen, A::kHeadDim), .id = 1, .index_space = kKeySlots, \
         .dtype_field = &Case::k_dtype, .layout_field = &Case::k_layout, .source = &Problem::k, \
         .format_field = &Case::k_format) \
  TENSOR(v, (A::kBatch, A::kKvHeads, A::kKvLen, A::kVDim), .id = 2, .index_space = kKeySlots, \
         .dtype_field = &Case::v_dtype, .layout_field = &Case::v_layout, .source = &Problem::v, \
         .format_field = &Case::v_format) \
  TENSOR(out, (A::kBatch, A::kHeads, A::kQLen, A::kVDim), .id = 6, .role = kOutput, \
         .index_space = kQueryRows, .dtype_field = &Case::out_dtype, \
         .layout_field = &Case::out_layout, .result = &Output::out) \
  TENSOR(mask, (A::kBatch, A::kHeads, A::kQLen, A::kKvLen), .id = 3, .index_space = kScoreGrid, \
         .dtype_field = &Case::mask_dtype, .layout_field = &Case::mask_layout, \
         .takes = "bool_mask additive_mask", .is_present = has_mask_tensor) \
  TENSOR(lse, (A::kBatch, A::kHeads, A::kQLen, A::kOne), .id = 7, .role = kOutput, \
         .index_space = kQueryRows, .takes = "lse", .is_present = is_set<&Case::lse>, \
         .result = &Output::lse) \
  TENSOR(weights, (A::kBatch, A::kHeads, A::kQLen, A::kKvLen), .id = 8, .role = kOutput, \
         .index_space = kQueryRows, .dtype_field = &Case::out_dtype, .takes = "weights", \
         .is_present = is_set<&Case::weights>, .result = &Output::weights) \
  TENSOR(k_new, (A::kBatch, A::kKvHeads, A::kQLen, A::kHeadDim), .id = 4, \
         .index_space = kNewKeySlots, .dtype_field = &Case::k_dtype, .takes = "append", \
         .is_present = is_set<&Case::append>, .aliases = "k", .format_field = &Case::k_format) \
  TENSOR(v_new, (A::kBatch, A::kKvHeads, A::kQLen, A::kVDim), .id = 5, \
         .index_space = kNewKeySlots, .dtype_field = &Case::v_dtype, .takes = "append", \
         .is_present = is_set<&Case::append>, .aliases = "v", .format_field = &Case::v_format) \
  ARRAY(kv_begin, (A::kBatch), .id = 9, .dtype = ATTNCHECK_I32, .takes = "kv_left_pads") \
  ARRAY(kv_end, (A::kBatch), .id = 10, .dtype = ATTNCHECK_I32, .takes = "kv_lens paged append") \
  ARRAY(q_begin, (A::kBatch), .id = 11, .dtype = ATTNCHECK_I32, .takes = "q_left_pads") \
  ARRAY(q_end, (A::kBatch), .id = 12, .dtype = ATTNCHECK_I32, .takes = "q_lens") \
  ARRAY(q_offsets, (A::kBatchPlusOne), .id = 13, .dtype = ATTNCHECK_I32, .takes = "packed") \
  ARRAY(kv_offsets, (A::kBatchPlusOne), .id = 14, .dtype = ATTNCHECK_I32, .takes = "packed") \
  ARRAY(kv_hole, (A::kBatch, A::kKvLen), .id = 15, .dtype = ATTNCHECK_BOOL, .takes = "holes") \
  ARRAY(q_document, (A::kBatch, A::kQLen), .id = 16, .dtype = ATTNCHECK_I32, .takes = "documents") \
  ARRAY(kv_document, (A::kBatch, A::kKvLen), .id = 17, .dtype = ATTNCHECK_I32, \
        .takes = "documents") \
  ARRAY(alibi_slopes, (A::kHeads), .id = 18, .dtype = ATTNCHECK_F32, .takes = "alibi") \
  ARRAY(sinks, (A::kHeads), .id = 19, .dtype = ATTNCHECK_F32, .takes = "sinks") \
  ARRAY(page_table, (A::kBatch, A::kPagesPerSequence), .id = 20, .index_space = kPages, \
        .dtype = ATTNCHECK_I32, .takes = "paged") \
  TENSOR(saved_lse, (A::kBatch, A::kHeads, A::kQLen, A::kOne), .id = 21, .role = kSavedState, \
         .index_space = kQueryRows, .takes = "backward", .is_present = is_set<&Case::backward>) \
  TENSOR(dout, (A::kBatch, A::kHeads, A::kQLen, A::kVDim), .id = 22, .role = kOutputGradient, \
         .index_space = kQueryRows, .dtype_field = &Case::out_dtype, \
         .layout_field = &Case::dout_layout, .takes = "backward", \
         .is_present = is_set<&Case::backward>, .source = &Problem::dout, .gradient_of = "out") \
  TENSOR(dlse, (A::kBatch, A::kHeads, A::kQLen, A::kOne), .id = 23, .role = kOutputGradient, \
         .index_space = kQueryRows, .takes = "dlse", .is_present = is_set<&Case::dlse>, \
         .source = &Problem::dlse, .gradient_of = "lse") \
  TENSOR(dq, (A::kBatch, A::kHeads, A::kQLen, A::kHeadDim), .id = 24, .role = kInputGradient, \
         .index_space = kQueryRows, .dtype_field = &Case::dtype, .layout_field = &Case::q_layout, \
         .takes = "backward", .result = &Output::dq, .gradient_of = "q", \
         .gradient_bit = ATTNCHECK_DQ) \
  TENSOR(dk, (A::kBatch, A::kKvHeads, A::kKvLen, A::kHeadDim), .id = 25, .role = kInputGradient, \
         .index_space = kKeySlots, .dtype_field = &Case::k_dtype, .layout_field = &Case::k_layout, \
         .takes = "backward", .result = &Output::dk, .gradient_of = "k", \
         .gradient_bit = ATTNCHECK_DK) \
  TENSOR(dv, (A::kBatch, A::kKvHeads, A::kKvLen, A::kVDim), .id = 26, .role = kInputGradient, \
         .index_space = kKeySlots, .dtype_field = &Case::v_dtype, .layout_field = &Case::v_layout, \
         .takes = "backward", .result = &Output::dv, .gradient_of = "v", \
         .gradient_bit = ATTNCHECK_DV) \
  TENSOR(dmask, (A::kBatch, A::kHeads, A::kQLen, A::kKvLen), .id = 27, .role = kInputGradient, \
         .index_space = kScoreGrid, .dtype_field = &Case::mask_dtype, .takes = "dmask", \
         .result = &Output::dmask, .gradient_of = "mask", .gradient_bit = ATTNCHECK_DMASK) \
  TENSOR(dsinks, (A::kOne, A::kHeads, A::kOne, A::kOne), .id = 28, .role = kInputGradient, \
         .dtype = ATTNCHECK_F32, .takes = "dsinks", .result = &Output::dsinks, \
         .gradient_of = "sinks", .gradient_bit = ATTNCHECK_DSINKS) \
  TENSOR(q_descale, (A::kBatch, A::kKvHeads, A::kOne, A::kOne), .id = 29, .index_space = kDescales, \
         .takes = "fp8_q", .is_present = has_descale<&Case::q_format>, \
         .source = &Problem::q_descale, .format_field = &Case::q_format) \
  TENSOR(k_descale, (A::kBatch, A::kKvHeads, A::kKvLen, A::kDescaleColumns), .id = 30, \
         .index_space = kDescales, .takes = kDescaleWords, \
         .is_present = has_descale<&Case::k_format>, .source = &Problem::k_descale, \
         .format_field = &Case::k_format) \
  TENSOR(v_descale, (A::kBatch, A::kKvHeads, A::kKvLen, A::kDescaleColumns), .id = 31, \
         .index_space = kDescales, .takes = kDescaleWords, \
         .is_present = has_descale<&Case::v_format>, .source = &Problem::v_descale, \
         .format_field = &Case::v_format) \
  TENSOR(qv, (A::kBatch, A::kHeads, A::kQLen, A::kVDim), .id = 32, .index_space = kQueryRows, \
         .dtype_field = &Case::dtype, .layout_field = &Case::q_layout, .takes = "qv", \
         .is_present = is_equal<&Case::latent, Latent::kQv>, .source = &Problem::qv, \
         .format_field = &Case::q_format) \
  TENSOR(indices, (A::kBatch, A::kKvHeads, A::kQLen, A::kTopK), .id = 33, \
         .index_space = kSparsePattern, .dtype = ATTNCHECK_I32, .takes = "indices", \
         .is_present = is_equal<&Case::sparse, Sparse::kIndices>) \
  TENSOR(block_mask, (A::kBatch, A::kHeads, A::kQBlocks, A::kKvBlocks), .id = 34, \
         .index_space = kSparsePattern, .dtype = ATTNCHECK_BOOL, .takes = "block_mask", \
         .is_present = is_equal<&Case::sparse, Sparse::kBlocks>) \
  TENSOR(tree_mask, (A::kBatch, A::kOne, A::kQLen, A::kQLen), .id = 35, \
         .index_space = kSparsePattern, .dtype = ATTNCHECK_BOOL, .takes = "tree_mask", \
         .is_present = is_equal<&Case::sparse, Sparse::kTree>) \
  TENSOR(rotary_cos, (A::kOne, A::kOne, A::kRotaryRows, A::kRotaryPairs), .id = 36, \
         .dtype_field = &Case::dtype, .takes = "rotary_interleaved rotary_half", \
         .is_present = is_set<&Case::rotary>, .source = &Problem::rotary_cos) \
  TENSOR(rotary_sin, (A::kOne, A::kOne, A::kRotaryRows, A::kRotaryPairs), .id = 37, \
         .dtype_field = &Case::dtype, .takes = "rotary_interleaved rotary_half", \
         .is_present = is_set<&Case::rotary>, .source = &Problem::rotary_sin) \
  ARRAY(cache_batch_idx, (A::kBatch), .id = 38, .index_space = kPages, .dtype = ATTNCHECK_I32, \
        .takes = "cache_batch_idx")
// clang-format on
