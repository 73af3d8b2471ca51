#include "spec/select.h"

#include <algorithm>
#include <numeric>

#include "spec/tensor_table.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

using Sequences = std::vector<int64_t>;

Array slice_array(const Array& original, const Sequences& sequences, Span rows, Span columns) {
  Array slice(original.get_dtype(),
              {std::ssize(sequences), original.get_shape()[1], rows.size(), columns.size()});
  for_each_row(slice.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    Row from = original.get_row(sequences[b], h, rows.begin + i);
    from.data = static_cast<char*>(from.data) + columns.begin * element_bytes(from.dtype);
    from.size = columns.size();
    copy_row(from, slice.get_row(b, h, i));
  });
  return slice;
}

Array slice_rows(const Array& original, const Sequences& sequences, Span rows) {
  return slice_array(original, sequences, rows, {0, original.get_shape()[3]});
}

Array select_input(const Array& original, const TensorInfo& info, const Sequences& sequences,
                   Span queries, Span keys) {
  if (info.index_space == IndexSpace::kQueryRows) return slice_rows(original, sequences, queries);
  if (info.index_space == IndexSpace::kKeySlots) return slice_rows(original, sequences, keys);
  if (info.index_space == IndexSpace::kDescales) {
    const Shape& shape = original.get_shape();
    return slice_rows(original, shape[0] == 1 ? Sequences{0} : sequences,
                      shape[2] == 1 ? Span{0, 1} : keys);
  }
  if (info.shape.axes[0] != TensorAxis::kBatch) return original;
  return slice_rows(original, sequences, {0, original.get_shape()[2]});
}

// Keeps broadcast axes as they are.
Array slice_dense_mask(const Array& original, const Sequences& sequences, Span queries, Span keys) {
  if (original.empty()) return {};
  const Shape& shape = original.get_shape();
  return slice_array(original, shape[0] == 1 ? Sequences{0} : sequences,
                     shape[2] == 1 ? Span{0, 1} : queries, shape[3] == 1 ? Span{0, 1} : keys);
}

template <class T>
std::vector<T> slice_array(const std::vector<T>& original, int64_t length,
                           const Sequences& sequences, Span slots) {
  std::vector<T> slice;
  if (original.empty()) return slice;
  for (const int64_t b : sequences) {
    const auto row = original.begin() + b * length;
    slice.insert(slice.end(), row + slots.begin, row + slots.end);
  }
  return slice;
}

Span clip_to_window(Span window, Span span) {
  return {std::clamp(span.begin, window.begin, window.end) - window.begin,
          std::clamp(span.end, window.begin, window.end) - window.begin};
}

}  // namespace

Problem slice_problem(const Problem& original, const Sequences& sequences, Span queries,
                      Span keys) {
  const Mask& mask = original.mask;
  Problem slice{.c = original.c,
                .mask = {.q_len = queries.size(),
                         .kv_len = keys.size(),
                         .rules = mask.rules,
                         .holes = slice_array(mask.holes, mask.kv_len, sequences, keys),
                         .q_document = slice_array(mask.q_document, mask.q_len, sequences, queries),
                         .kv_document = slice_array(mask.kv_document, mask.kv_len, sequences, keys),
                         .dense = slice_dense_mask(mask.dense, sequences, queries, keys)},
                .slopes = original.slopes,
                .sinks = original.sinks,
                .signed_alibi = original.signed_alibi,
                .lse_base_2 = original.lse_base_2,
                .dropout_seed = original.dropout_seed,
                .rotates_each_query = original.rotates_each_query,
                .is_decoded = original.is_decoded};
  for (const TensorInfo& info : kTensorTable) {
    if (info.source && !(original.*info.source).empty())
      slice.*info.source = select_input(original.*info.source, info, sequences, queries, keys);
  }
  for (const int64_t b : sequences) {
    slice.mask.sequences.push_back({clip_to_window(queries, mask.sequences[b].queries),
                                    clip_to_window(keys, mask.sequences[b].keys)});
  }
  update_case_from_mask(slice);
  return slice;
}

Sequences list_all_sequences(const Problem& problem) {
  Sequences sequences(problem.c.batch);
  std::iota(sequences.begin(), sequences.end(), 0);
  return sequences;
}

void update_case_from_mask(Problem& problem) {
  Case& c = problem.c;
  c.batch = std::ssize(problem.mask.sequences);
  c.q_len = problem.mask.q_len;
  c.kv_len = problem.mask.kv_len;
  c.pad_left = c.pad_right = c.q_pad_left = c.q_pad_right = 0;
  for (const auto& [queries, keys] : problem.mask.sequences) {
    c.pad_left = std::max(c.pad_left, keys.begin);
    c.pad_right = std::max(c.pad_right, c.kv_len - keys.end);
    c.q_pad_left = std::max(c.q_pad_left, queries.begin);
    c.q_pad_right = std::max(c.q_pad_right, c.q_len - queries.end);
  }
  expand_mask_shape(c);
}

}  // namespace attncheck
