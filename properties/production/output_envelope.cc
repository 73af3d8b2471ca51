#include "properties/production/output_envelope.h"

#include <cmath>

namespace attncheck {
namespace {

bool is_ordered_before(double a, double b) { return a < b || (!std::isnan(a) && std::isnan(b)); }

}  // namespace

void OutputEnvelope::select_head(const TensorInfo& info, HeadIndex head) {
  Array& lower = sides_[kLower].*info.result;
  if (lower.empty())
    lower = Array(ATTNCHECK_F64, get_logical_shape(symmetry_.get_base_case(), info));
  info_ = &info;
  head_ = head;
  base_head_ = symmetry_.find_base_head(info, head);
  is_first_copy_ = symmetry_.find_first_copy(info, base_head_) == head;
  origin_ = 1 + head.b * symmetry_.get_case().heads + head.h;
  signs_ = symmetry_.list_column_signs(info, head);
  values_.resize(signs_.size());
}

void OutputEnvelope::add_row(const TensorInfo& info, int64_t b, int64_t h, int64_t i,
                             const Row& row) {
  if (&info != info_ || head_ != HeadIndex{b, h}) select_head(info, {b, h});
  const auto get_side_row = [&](Side side) {
    return get_row_data(sides_[side].*info.result, base_head_.b, base_head_.h, i);
  };
  double* lower = get_side_row(kLower);
  double* upper = (sides_[kUpper].*info.result).empty() ? lower : get_side_row(kUpper);
  if (is_first_copy_) {
    row.load(lower);
    if (upper != lower) row.load(upper);
    return;
  }
  row.load(values_.data());
  int64_t outside_count = 0;
  for (int64_t d = 0; d < row.size; ++d) {
    const double value = values_[d] * signs_[d];
    outside_count += (value >= lower[d] ? 0 : 1) + (value <= upper[d] ? 0 : 1);
  }
  if (outside_count > 0) widen_row(i);
}

void OutputEnvelope::widen_row(int64_t i) {
  const Array& lower = sides_[kLower].*info_->result;
  Array& upper = sides_[kUpper].*info_->result;
  const auto get_row = [&](const Array& array) {
    return array.get_row(base_head_.b, base_head_.h, i);
  };
  for (int64_t d = 0; d < std::ssize(values_); ++d) {
    const double value = values_[d] * signs_[d];
    const bool is_below = is_ordered_before(value, get_row(lower)[d]);
    if (!is_below && !is_ordered_before(get_row(upper.empty() ? lower : upper)[d], value)) continue;
    if (upper.empty()) {
      upper = lower;
      for (auto& origins : origins_) origins[info_->id] = Array(ATTNCHECK_I32, lower.get_shape());
    }
    get_row(is_below ? lower : upper).set(d, value);
    get_row(origins_[is_below ? kLower : kUpper][info_->id]).set(d, origin_);
  }
}

std::vector<Output> OutputEnvelope::take_sides(uint32_t precision) {
  const bool has_upper_side =
      std::ranges::any_of(origins_[kUpper], [](const Array& origins) { return !origins.empty(); });
  for (const TensorInfo& info : kTensorTable) {
    if (!info.result) continue;
    Array& lower = sides_[kLower].*info.result;
    // A packed call in which every sequence is empty stores no row.
    if (lower.empty() && has_tensor(symmetry_.get_case(), info))
      lower = Array(ATTNCHECK_F64, get_logical_shape(symmetry_.get_base_case(), info));
    if (has_upper_side && (sides_[kUpper].*info.result).empty())
      sides_[kUpper].*info.result = lower;
  }
  std::vector<Output> sides;
  sides.push_back(std::move(sides_[kLower]));
  if (has_upper_side) sides.push_back(std::move(sides_[kUpper]));
  for (Output& side : sides) side.precision = precision;
  return sides;
}

double OutputEnvelope::locate_element(Side side, const TensorInfo& info, Shape& index) const {
  const Array& origins = origins_[side][info.id];
  const auto origin = static_cast<int64_t>(
      origins.empty() ? 0 : origins.get_row(index[0], index[1], index[2])[index[3]]);
  const int64_t head_count = symmetry_.get_case().heads;
  const HeadIndex head = origin == 0
                             ? symmetry_.find_first_copy(info, {index[0], index[1]})
                             : HeadIndex{(origin - 1) / head_count, (origin - 1) % head_count};
  index[0] = head.b;
  index[1] = head.h;
  return symmetry_.list_column_signs(info, head)[index[3]];
}

}  // namespace attncheck
