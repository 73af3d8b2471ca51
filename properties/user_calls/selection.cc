#include "properties/user_calls/selection.h"

#include <algorithm>
#include <numeric>

#include "spec/select.h"
#include "spec/tensor_table.h"

namespace attncheck {
namespace {

Indices get_axis_indices(const Selection& selection, const Case& c, TensorAxis axis) {
  switch (axis) {
    case TensorAxis::kBatch:
      return selection.sequences;
    case TensorAxis::kHeads:
      return selection.list_query_heads(c.group);
    case TensorAxis::kKvHeads:
      return selection.kv_heads;
    case TensorAxis::kQLen:
      return selection.queries;
    case TensorAxis::kKvLen:
      return selection.keys;
    case TensorAxis::kHeadDim:
      return selection.columns;
    case TensorAxis::kVDim:
      return selection.v_columns;
    default:
      return {0};
  }
}

// Keeps broadcast axes as they are.
Array gather_array(const Array& original, const TensorInfo& info, const Case& c,
                   const Selection& selection) {
  if (original.empty()) return {};
  std::array<Indices, 4> indices;
  Shape shape;
  for (int axis = 0; axis < 4; ++axis) {
    indices[axis] = original.get_shape()[axis] == 1
                        ? Indices{0}
                        : get_axis_indices(selection, c, info.shape.axes[axis]);
    shape[axis] = std::ssize(indices[axis]);
  }
  Array gathered(original.get_dtype(), shape);
  visit_element_type(original.get_dtype(), [&]<class Bits>(Bits) {
    for_each_row(shape, [&](int64_t b, int64_t h, int64_t i) {
      const auto* from = static_cast<const Bits*>(
          original.get_row(indices[0][b], indices[1][h], indices[2][i]).data);
      std::ranges::transform(indices[3], static_cast<Bits*>(gathered.get_row(b, h, i).data),
                             [&](int64_t index) { return from[index]; });
    });
  });
  return gathered;
}

// `original` has `length` elements in each row, or is empty.
template <class Element>
void gather_columns(std::vector<Element>& original, int64_t length, const Indices& columns) {
  std::vector<Element> gathered;
  for (int64_t first = 0; first < std::ssize(original); first += length) {
    for (const int64_t column : columns) gathered.push_back(original[first + column]);
  }
  original = std::move(gathered);
}

Span gather_span(Span span, const Indices& indices) {
  return {std::ranges::lower_bound(indices, span.begin) - indices.begin(),
          std::ranges::lower_bound(indices, span.end) - indices.begin()};
}

}  // namespace

Indices list_indices(Span span) {
  Indices indices(span.size());
  std::iota(indices.begin(), indices.end(), span.begin);
  return indices;
}

Selection::Selection(const Case& c)
    : sequences(list_indices({0, c.batch})),
      kv_heads(list_indices({0, c.kv_heads()})),
      group_members(list_indices({0, c.group})),
      queries(list_indices({0, c.q_len})),
      keys(list_indices({0, c.kv_len})),
      columns(list_indices({0, c.head_dim})),
      v_columns(list_indices({0, c.v_dim})) {}

Indices Selection::list_query_heads(int64_t group) const {
  Indices heads;
  for (const int64_t kv_head : kv_heads) {
    for (const int64_t member : group_members) heads.push_back(kv_head * group + member);
  }
  return heads;
}

Problem select_problem(const Problem& original, const Selection& selection) {
  const Case& c = original.c;
  Problem part = slice_problem(original, selection.sequences, {0, c.q_len}, {0, c.kv_len});
  for (const TensorInfo& info : kTensorTable) {
    if (info.source) part.*info.source = gather_array(original.*info.source, info, c, selection);
  }
  Mask& mask = part.mask;
  mask.dense = gather_array(original.mask.dense, get_tensor_info("mask"), c, selection);
  gather_columns(mask.holes, c.kv_len, selection.keys);
  gather_columns(mask.q_document, c.q_len, selection.queries);
  gather_columns(mask.kv_document, c.kv_len, selection.keys);
  for (SequenceExtent& extent : mask.sequences)
    extent = {gather_span(extent.queries, selection.queries),
              gather_span(extent.keys, selection.keys)};
  mask.q_len = std::ssize(selection.queries);
  mask.kv_len = std::ssize(selection.keys);
  const Indices heads = selection.list_query_heads(c.group);
  gather_columns(part.slopes, c.heads, heads);
  gather_columns(part.sinks, c.heads, heads);
  part.c.heads = std::ssize(heads);
  part.c.group = std::ssize(selection.group_members);
  part.c.head_dim = std::ssize(selection.columns);
  part.c.v_dim = std::ssize(selection.v_columns);
  update_case_from_mask(part);
  return part;
}

Output select_output(const Output& output, const Case& c, const Selection& selection) {
  Output part{.precision = output.precision};
  for (const TensorInfo& info : kTensorTable) {
    if (info.result) part.*info.result = gather_array(output.*info.result, info, c, selection);
  }
  return part;
}

bool set_alignment(Problem& problem, bool is_bottom_right) {
  const bool is_unchanged = problem.mask.rules.bottom_right == is_bottom_right;
  problem.mask.rules.bottom_right = is_bottom_right;
  Case& c = problem.c;
  if (has_position_rule(c) || c.alibi)
    c.align = is_bottom_right ? Align::kBottomRight : Align::kTopLeft;
  return is_unchanged ||
         std::ranges::all_of(problem.mask.sequences, [](const SequenceExtent& extent) {
           return extent.queries.end == extent.keys.end;
         });
}

}  // namespace attncheck
