// A worst-case bound cannot detect a narrow accumulator or truncation, but the RMS error and the
// bias of many long sums can. docs/spec.md derives the limits.
#pragma once

#include <cstdint>
#include <string_view>

#include "harness/backend.h"

namespace attncheck {

class RoundingStatistics {
 public:
  // The row's errors are measured against a mean square of at least `min_mean_square`.
  void add_row(const double* actual, const double* expected, int64_t size,
               double min_mean_square = 0);

  // Throws PropertyAbort if too few rows were added, or if the RMS error of the values named `name`
  // exceeds `rms_limit` roundings to `dtype`, or if they are biased. Returns the RMS error over its
  // limit.
  double require_within_limits(std::string_view name, Dtype dtype, double rms_limit,
                               uint32_t precision) const;

 private:
  int64_t row_count_ = 0;
  double squared_error_ = 0;
  double squared_magnitude_ = 0;
  double error_times_exact_ = 0;
  double squared_exact_ = 0;
};

// Skips the property if `output` is of the class narrow_accumulator.
void require_wide_accumulator(const Output& output);

}  // namespace attncheck
