// Finds the worst element of a comparison, and reports it.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <string_view>

#include "base/strings.h"
#include "harness/staged_call.h"
#include "harness/verdict.h"

namespace attncheck {

// Changes `index` from a compared element to the element of the call that it stands for. Returns
// the factor, 1 or -1, that converts the former's value to the latter's.
using ElementLocator = std::function<double(const TensorInfo&, Shape& index)>;

// Tracks the element with the largest ratio of error to bound.
class MaxErrorTracker {
 public:
  explicit MaxErrorTracker(ElementLocator locator = {}) : locator_(std::move(locator)) {}

  void set_current_row(const TensorInfo& tensor, int64_t b, int64_t h, int64_t i) {
    current_row_ = {&tensor, b, h, i};
  }

  void record_element(int64_t d, double actual, double expected, double bound) {
    const double error = std::abs(actual - expected);
    if (error <= bound * ratio_ && std::isfinite(actual)) return;
    if (actual == expected || (std::isnan(actual) && std::isnan(expected))) return;
    if (std::isfinite(error) && std::isinf(bound)) return;
    const double ratio = std::isfinite(error) ? error / bound : HUGE_VAL;
    // If the ratio is infinite, as with a bound of 0, elements are ranked by absolute error.
    const bool is_larger =
        std::isinf(ratio) && std::isfinite(error) && error > std::abs(actual_ - expected_);
    if (ratio <= ratio_ && !is_larger) return;
    ratio_ = ratio;
    max_error_row_ = current_row_;
    d_ = d;
    actual_ = actual;
    expected_ = expected;
    bound_ = bound;
  }

  // Returns the largest ratio of error to bound. Throws PropertyAbort if it exceeds 1.
  double require_within_bound(std::string_view context, const char* expected_label,
                              FailureType type) const {
    if (ratio_ <= 1) return ratio_;
    const int digits = count_distinguishing_digits();
    const auto [tensor, b, h, i] = max_error_row_;
    Shape index = {b, h, i, d_};
    const bool is_negated = locator_ && locator_(*tensor, index) < 0;
    const auto apply_sign = [&](double value) { return is_negated ? 0 - value : value; };
    std::string message =
        format_string("{}{}{} is {:.{}g}, {} {:.{}g}", context, context.empty() ? "" : ", ",
                      format_element(*tensor, index), apply_sign(actual_), digits, expected_label,
                      apply_sign(expected_), digits);
    if (bound_ > 0 && std::isfinite(bound_))
      message += format_string(" with a bound of {:.2g}", bound_);
    fail_property(std::isfinite(actual_) || std::isinf(expected_) ? type : FailureType::kNotFinite,
                  message);
  }

 private:
  struct RowLocation {
    const TensorInfo* tensor = nullptr;
    int64_t b = 0, h = 0, i = 0;
  };

  int count_distinguishing_digits() const {
    const double relative = std::abs((actual_ - expected_) / expected_);
    return relative > 0 && relative < 1
               ? std::clamp(3 - static_cast<int>(std::log10(relative)), 6, 17)
               : 6;
  }

  ElementLocator locator_;
  RowLocation current_row_, max_error_row_;
  int64_t d_ = 0;
  double ratio_ = 0, actual_ = 0, expected_ = 0, bound_ = 0;
};

}  // namespace attncheck
