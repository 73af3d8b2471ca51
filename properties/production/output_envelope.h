// Reduces the outputs of a symmetric case to the shape of its base problem.
#pragma once

#include <array>
#include <vector>

#include "spec/symmetry.h"

namespace attncheck {

// For each element of the base problem's outputs, the least and the greatest of its copies, with
// their column signs removed. A bound is an interval, so it holds for every copy exactly if it
// holds for both. NaN is ordered above every number.
class OutputEnvelope {
 public:
  enum Side : uint8_t { kLower, kUpper };

  explicit OutputEnvelope(const Case& c) : symmetry_(c) {}

  // Adds row [b, h, i] of the output or gradient `info`. Heads must arrive in row-major order.
  void add_row(const TensorInfo& info, int64_t b, int64_t h, int64_t i, const Row& row);

  // Returns the lower side, and then the upper side if any copies differ. Call it once.
  std::vector<Output> take_sides(uint32_t precision);

  // Changes `index` from an element of `side` to the copy that supplied it, and returns the sign of
  // that copy's column.
  double locate_element(Side side, const TensorInfo& info, Shape& index) const;

 private:
  void select_head(const TensorInfo& info, HeadIndex head);
  void widen_row(int64_t i);

  HeadSymmetry symmetry_;
  // An array of the upper side is empty until two copies differ. Most kernels round x and -x alike,
  // so it usually stays empty.
  std::array<Output, 2> sides_;
  // By side and TensorInfo::id, an I32 array of 1 + b * heads + h, or 0 for the first copy.
  std::array<std::array<Array, std::size(kTensorTable)>, 2> origins_;

  // The head whose rows are being added.
  const TensorInfo* info_ = nullptr;
  HeadIndex head_{};
  HeadIndex base_head_{};
  bool is_first_copy_ = false;
  int64_t origin_ = 0;
  std::vector<double> signs_;
  std::vector<double> values_;
};

}  // namespace attncheck
