// Bounds on the error of a correct backward pass. docs/gradient-bound.md derives every term.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "oracles/error_model.h"

namespace attncheck {

// The terms of a gradient's bound that do not depend on the values of a case.
struct GradientErrorModel {
  // `precision` holds the precision classes of the C header.
  GradientErrorModel(const Case& c, uint32_t precision);

  // The error of a dot product of dout with a row of V, relative to the product of their norms.
  double get_dot_error(int64_t product_count) const;

  // Adds the roundings that follow a sum of `term_count` terms, and multiplies by `scale`. Returns
  // infinity if a partial sum can overflow.
  double finish_bound(double sum, double sum_bound, double scale, int64_t term_count) const {
    // `sum_bound` includes at least two roundoffs of each term, so it limits every partial sum.
    const double factor = std::max(1.0, std::abs(scale));
    if (!(sum_bound * factor < 2 * narrow_roundoff * largest)) return HUGE_VAL;
    if (term_count == 0) return 0;
    // The sum may be rounded before and after it is scaled. Partial results may underflow too.
    const double underflow_count =
        2.0 + static_cast<double>(has_narrow_accumulator ? 2 * term_count
                                                         : std::min(term_count, max_partial_count));
    return std::abs(scale) * (sum_bound + 2 * narrow_roundoff * (std::abs(sum) + sum_bound)) +
           underflow_count * narrow_underflow * factor;
  }

  ErrorModel forward;
  int64_t v_dim;
  int64_t max_partial_count;  // of one element: one for each query head and tile of 16
  double wide_roundoff;
  double narrow_roundoff;  // the largest among the inputs and the output
  double narrow_underflow;
  double largest;           // the smallest finite maximum among those dtypes
  double weight_underflow;  // absolute
  double dout_rounding;     // relative: a narrower copy of dout or V

  double dp_rounding;     // relative to dP, and to delta
  double dp_underflow;    // absolute
  double delta_rounding;  // relative to the sum of |dout * out|
  double ds_rounding;     // relative, with the rounding of the other operand and of partial results
  double ds_underflow;    // absolute, before the scale is applied
  double dv_rounding;     // relative to a weight, likewise
  double group_rounding;  // of one query head's part of dk or dv
  double tanh_error;      // relative
  // Added to the magnitude of an operand to cover its underflow, since it is multiplied by at least
  // a roundoff of the other operand.
  double operand_floor;
  double subnormal_floor;  // the same, for a tensor core's alignment of a subnormal factor
  bool has_narrow_accumulator;
};

}  // namespace attncheck
