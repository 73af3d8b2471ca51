#include "properties/rounding_statistics.h"

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "spec/dtype.h"

namespace attncheck {
namespace {

// The RMS relative error of rounding to nearest, in unit roundoffs, over log-uniform numbers.
constexpr double kRoundingRms = 0.425;
constexpr double kMaxBias = 0.5;
constexpr int64_t kMinRows = 16;

}  // namespace

void RoundingStatistics::add_row(const double* actual, const double* expected, int64_t size,
                                 double min_mean_square) {
  double squares = 0;
  for (int64_t d = 0; d < size; ++d) {
    const double error = actual[d] - expected[d];
    squared_error_ += error * error;
    error_times_exact_ += error * expected[d];
    squares += expected[d] * expected[d];
  }
  ++row_count_;
  squared_exact_ += squares;
  squared_magnitude_ += std::max(squares, size * min_mean_square);
}

double RoundingStatistics::require_within_limits(std::string_view name, Dtype dtype,
                                                 double rms_limit, uint32_t precision) const {
  if (row_count_ < kMinRows) abort_property(Status::kVacuous, "too few rows have enough terms");
  const double roundoff = get_dtype_info(dtype).roundoff;
  const double ratio = std::sqrt(squared_error_ / squared_magnitude_) / (kRoundingRms * roundoff);
  if (ratio > rms_limit) {
    fail_property(FailureType::kRmsError,
                  format_string("the RMS error of {} is {:.1f} times that of one rounding, and a "
                                "correct kernel stays under {}",
                                name, ratio, rms_limit));
  }
  const double bias = error_times_exact_ / squared_exact_ / roundoff;
  if (std::abs(bias) > kMaxBias && !(precision & ATTNCHECK_TF32)) {
    fail_property(
        FailureType::kBias,
        format_string("the elements of {} are too {} by {:.2f} unit roundoffs on average; "
                      "rounding to nearest stays under {}",
                      name, bias < 0 ? "small" : "large", std::abs(bias), kMaxBias));
  }
  return ratio / rms_limit;
}

void require_wide_accumulator(const Output& output) {
  if (output.precision & ATTNCHECK_NARROW_ACCUMULATOR)
    abort_property(Status::kSkipped, "the backend declares precision=narrow_accumulator");
}

}  // namespace attncheck
