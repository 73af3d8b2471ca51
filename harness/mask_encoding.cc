#include "harness/mask_encoding.h"

#include <algorithm>
#include <optional>

#include "spec/dtype.h"
#include "spec/traits.h"

namespace attncheck {

void MaskRuleEncoder::encode_rules(const Problem& problem, attncheck_call& call) {
  const Case& c = problem.c;
  const Mask& mask = problem.mask;
  call.window_left = call.window_right = -1;
  if (!has_materialized_rules(c)) {
    call.causal = mask.rules.causal;
    call.prefix = mask.rules.prefix;
    call.window_left = mask.rules.window_left;
    call.window_right = mask.rules.window_right;
    call.chunk = mask.rules.chunk;
    if (!mask.kv_document.empty()) {
      call.q_document = mask.q_document.data();
      call.kv_document = mask.kv_document.data();
    }
  }
  call.bottom_right = mask.rules.bottom_right && passes_position(c);
  if (has_materialized_padding(c)) return;

  const auto collect_bounds = [&](std::vector<int32_t>& output, Span SequenceExtent::* axis,
                                  int64_t Span::* side) {
    output.reserve(mask.sequences.size());
    for (const SequenceExtent& extent : mask.sequences)
      output.push_back(static_cast<int32_t>(extent.*axis.*side));
    return output.data();
  };
  const auto compute_offsets = [&](std::vector<int32_t>& output, Span SequenceExtent::* axis) {
    output.reserve(mask.sequences.size() + 1);
    output.push_back(0);
    for (const SequenceExtent& extent : mask.sequences)
      output.push_back(output.back() + static_cast<int32_t>((extent.*axis).end));
    return output.data();
  };
  const bool paged = c.page_size > 0;
  if (c.packed) call.q_offsets = compute_offsets(q_offsets_, &SequenceExtent::queries);
  if (c.packed && !paged) call.kv_offsets = compute_offsets(kv_offsets_, &SequenceExtent::keys);
  if (c.pad_left > 0)
    call.kv_begin = collect_bounds(kv_begin_, &SequenceExtent::keys, &Span::begin);
  if (paged || c.append || (c.pad_right > 0 && !c.packed))
    call.kv_end = collect_bounds(kv_end_, &SequenceExtent::keys, &Span::end);
  if (c.q_pad_left > 0)
    call.q_begin = collect_bounds(q_begin_, &SequenceExtent::queries, &Span::begin);
  if (c.q_pad_right > 0 && !c.packed)
    call.q_end = collect_bounds(q_end_, &SequenceExtent::queries, &Span::end);
  if (!mask.holes.empty()) call.kv_hole = mask.holes.data();
}

uint32_t get_mask_tensor_dtype(const Case& c) {
  return c.spelling == MaskEncoding::kBool ? uint32_t{ATTNCHECK_BOOL}
                                           : get_dtype_info(c.mask_dtype).code;
}

void write_mask_tensor(const Problem& problem, const attncheck_tensor& tensor) {
  const Case& c = problem.c;
  std::optional<Mask> reduced;
  if (!has_materialized_rules(c)) {
    reduced = problem.mask;
    reduced->drop_position_rules();
    reduced->drop_documents();
    if (!has_materialized_padding(c)) reduced->drop_padding();
  }
  const Mask& materialized = reduced ? *reduced : problem.mask;
  const Shape shape = get_mask_tensor_shape(c);
  const double fill = get_mask_fill(c);
  std::vector<double> row_buffer(shape[3]);
  for_each_row(shape, [&](int64_t b, int64_t h, int64_t i) {
    materialized.write_bias(b, h, i, {0, shape[3]}, row_buffer.data());
    if (c.spelling == MaskEncoding::kBool) {
      for (double& bias_value : row_buffer) bias_value = bias_value == kHidden ? 0 : 1;
    } else if (fill != kHidden) {
      for (double& bias_value : row_buffer) bias_value = bias_value == kHidden ? fill : bias_value;
    }
    row(tensor, b, h, i).store(row_buffer.data(), 0, shape[3]);
  });
}

}  // namespace attncheck
