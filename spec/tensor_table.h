// The columns of the tensor table. Its rows are in a public header, because cuda.h needs them too.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#include "attncheck/call_tensors.h"
#include "spec/dtype.h"
#include "spec/format.h"
#include "spec/output.h"
#include "spec/problem.h"
#include "spec/traits.h"

namespace attncheck {

enum class TensorRole : uint8_t {
  kInput,
  kOutput,
  kSavedState,      // The forward pass may write it, and the backward pass reads it.
  kOutputGradient,  // An input of the backward pass.
  kInputGradient    // An output of the backward pass.
};

constexpr bool is_forward_role(TensorRole role) { return role <= TensorRole::kOutput; }

// How packing, paging and appending change where a tensor's rows are stored.
enum class IndexSpace : uint8_t {
  kPlain,         // Stored in the shape of its axes.
  kQueryRows,     // Addressed by Sequence::query_row().
  kKeySlots,      // Addressed by Sequence::key_row().
  kNewKeySlots,   // The last q_len real slots of the tensor that it aliases.
  kScoreGrid,     // Broadcasts to the scores.
  kPages,         // Describes paged or indexed storage, and no value of the problem.
  kDescales,      // Like kKeySlots for each token or block. Otherwise it broadcasts to its axes.
  kSparsePattern  // Encodes Mask::dense. Only `indices` is packed.
};

struct TensorInfo {
  const char* name;  // The member of attncheck_call.
  size_t offset;     // Of that member, in bytes.
  bool is_array;     // A pointer to contiguous elements, not an attncheck_tensor.
  TensorAxes shape;
  // Hashed into strides, so a released id never changes. A new row takes the next unused one.
  uint8_t id;
  TensorRole role = TensorRole::kInput;
  IndexSpace index_space = IndexSpace::kPlain;
  uint32_t dtype = 0;                         // A fixed dtype code, or 0.
  Dtype Case::* dtype_field = nullptr;        // If both are unset: get_accumulator_dtype().
  Layout Case::* layout_field = nullptr;      // If unset, the tensor is contiguous.
  const char* takes = "";                     // The words of `takes` under which it may be passed.
  bool (*is_present)(const Case&) = nullptr;  // Tensors only. If unset, it is in every call.
  const char* aliases = nullptr;              // The tensor in which the backend stores its rows.
  Array Problem::* source = nullptr;          // An input's values, unless staging derives them.
  Array Output::* result = nullptr;           // Where an output is collected.
  const char* gradient_of = nullptr;          // The tensor whose gradient this is.
  uint32_t gradient_bit = 0;                  // Of an input's gradient; it replaces `is_present`.
  Format Case::* format_field = nullptr;      // A format determines the dtype of codes or descales.
};

namespace tensor_table_rows {

using A = TensorAxis;
using enum TensorRole;
using enum IndexSpace;

template <auto Member>
bool is_set(const Case& c) {
  return static_cast<bool>(c.*Member);
}

template <auto Member, auto Value>
bool is_equal(const Case& c) {
  return c.*Member == Value;
}

template <Format Case::* Member>
bool has_descale(const Case& c) {
  return attncheck::has_descale(c, c.*Member);
}

inline constexpr const char* kDescaleWords =
    "tensor_descale head_descale token_descale mxfp8 q8_0 q4_0";

#define ATTNCHECK_ROW(member, is_pointer, axes, ...) \
  {.name = #member,                                  \
   .offset = offsetof(attncheck_call, member),       \
   .is_array = (is_pointer),                         \
   .shape = TensorAxes axes,                         \
   __VA_ARGS__},
#define ATTNCHECK_TENSOR_ROW(member, ...) ATTNCHECK_ROW(member, false, __VA_ARGS__)
#define ATTNCHECK_ARRAY_ROW(member, ...) ATTNCHECK_ROW(member, true, __VA_ARGS__)
inline constexpr TensorInfo kTensorTable[] = {
    ATTNCHECK_FOR_EACH_CALL_TENSOR(ATTNCHECK_TENSOR_ROW, ATTNCHECK_ARRAY_ROW)};
#undef ATTNCHECK_ARRAY_ROW
#undef ATTNCHECK_TENSOR_ROW
#undef ATTNCHECK_ROW

}  // namespace tensor_table_rows

using tensor_table_rows::kTensorTable;

static_assert(std::ranges::all_of(kTensorTable,
                                  [](const TensorInfo& info) {
                                    return info.id < std::size(kTensorTable) &&
                                           std::ranges::count(kTensorTable, info.id,
                                                              &TensorInfo::id) == 1;
                                  }),
              "ids index buffers, so they must be unique and consecutive");

// The layout fields of the forward pass, in the order of their rows.
inline constexpr auto kLayoutFields = [] {
  constexpr auto has_layout = [](const TensorInfo& info) {
    return info.layout_field != nullptr && is_forward_role(info.role) &&
           std::ranges::find(kTensorTable, info.layout_field, &TensorInfo::layout_field) == &info;
  };
  std::array<Layout Case::*, std::ranges::count_if(kTensorTable, has_layout)> layouts{};
  size_t count = 0;
  for (const TensorInfo& info : kTensorTable) {
    if (has_layout(info)) layouts[count++] = info.layout_field;
  }
  return layouts;
}();

// Throws if `name` has no row.
constexpr const TensorInfo& get_tensor_info(std::string_view name) {
  for (const TensorInfo& info : kTensorTable) {
    if (info.name == name) return info;
  }
  throw std::invalid_argument("attncheck_call has no tensor named " + std::string(name));
}

// Whether a call for `c` has this attncheck_tensor. It is false for every array.
inline bool has_tensor(const Case& c, const TensorInfo& info) {
  if (info.gradient_bit != 0) return (get_gradient_bits(c) & info.gradient_bit) != 0;
  return !info.is_array && (!info.is_present || info.is_present(c));
}

inline Layout get_tensor_layout(const Case& c, const TensorInfo& info) {
  return info.layout_field ? c.*info.layout_field : Layout::kBhld;
}

// Returns a dtype code. For the mask, it is that of an additive one.
inline uint32_t get_tensor_dtype(const Case& c, const TensorInfo& info) {
  if (info.dtype != 0) return info.dtype;
  if (info.format_field && c.*info.format_field != Format::kNone) {
    const FormatInfo& format = get_format_info(c.*info.format_field);
    return info.index_space == IndexSpace::kDescales ? format.descale_dtype : format.code_dtype;
  }
  return get_dtype_info(info.dtype_field ? c.*info.dtype_field : get_accumulator_dtype(c)).code;
}

// Throws for kPagesPerSequence and kDescaleColumns, which depend on more than `c`.
inline int64_t get_axis_size(const Case& c, TensorAxis axis) {
  switch (axis) {
    case TensorAxis::kOne:
      return 1;
    case TensorAxis::kBatch:
      return c.batch;
    case TensorAxis::kBatchPlusOne:
      return c.batch + 1;
    case TensorAxis::kHeads:
      return c.heads;
    case TensorAxis::kKvHeads:
      return c.kv_heads();
    case TensorAxis::kQLen:
      return c.q_len;
    case TensorAxis::kKvLen:
      return c.kv_len;
    case TensorAxis::kHeadDim:
      return c.head_dim;
    case TensorAxis::kVDim:
      return c.v_dim;
    case TensorAxis::kTopK:
      return c.top_k;
    case TensorAxis::kQBlocks:
      return (c.q_len + c.q_block - 1) / c.q_block;
    case TensorAxis::kKvBlocks:
      return (c.kv_len + c.kv_block - 1) / c.kv_block;
    case TensorAxis::kRotaryRows:
      return get_cache_capacity(c);
    case TensorAxis::kRotaryPairs:
      return c.rotary_dim / 2;
    case TensorAxis::kDescaleColumns:
    case TensorAxis::kPagesPerSequence:
      break;
  }
  throw std::invalid_argument("a Case does not determine the size of this axis");
}

// The shape of a tensor in a Problem or an Output, which are neither packed nor paged.
inline Shape get_logical_shape(const Case& c, const TensorInfo& info) {
  if (info.index_space == IndexSpace::kScoreGrid) return get_mask_tensor_shape(c);
  if (info.index_space == IndexSpace::kDescales) {
    const int64_t dim = info.format_field == &Case::v_format ? c.v_dim : c.head_dim;
    return get_descale_shape(c, c.*info.format_field, dim);
  }
  Shape shape;
  for (int axis = 0; axis < 4; ++axis) shape[axis] = get_axis_size(c, info.shape.axes[axis]);
  return shape;
}

// `info` must not be an array.
inline attncheck_tensor& get_tensor(attncheck_call& call, const TensorInfo& info) {
  return *reinterpret_cast<attncheck_tensor*>(reinterpret_cast<char*>(&call) + info.offset);
}

inline const attncheck_tensor& get_tensor(const attncheck_call& call, const TensorInfo& info) {
  return get_tensor(const_cast<attncheck_call&>(call), info);
}

// Returns the first element of a tensor or an array, or nullptr if it is absent.
inline const void* get_tensor_data(const attncheck_call& call, const TensorInfo& info) {
  static_assert(offsetof(attncheck_tensor, data) == 0);
  const void* data = nullptr;
  std::memcpy(static_cast<void*>(&data), reinterpret_cast<const char*>(&call) + info.offset,
              sizeof data);
  return data;
}

}  // namespace attncheck
