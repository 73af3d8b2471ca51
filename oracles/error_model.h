// Bounds on the error of a correct kernel. docs/spec.md derives every term.
#pragma once

#include <cmath>
#include <cstdint>

#include "spec/problem.h"

namespace attncheck {

inline constexpr double kTf32 = 0x1p-10;      // truncated to ten bits
inline constexpr double kFastTanh = 0x1p-11;  // the relative error of a GPU's tanh instruction
inline constexpr double kFunctionRoundoffs =
    64;  // a fast exp, log or tanh: 32 units in the last place
// A tensor core aligns a subnormal float16 factor as if it had this magnitude.
inline constexpr double kMinNormalF16 = 0x1p-14;

// A key's computed weight differs by a factor of at most exp(x), where
//   x = per_key_norm * |k| + per_score * (|s| + |largest s|) + constant + min(per_cap * |k|, cap).
struct RowError {
  double per_key_norm = 0;
  double per_score = 0;
  double constant = 0;
  double per_cap = 0;
  double cap = 0;
  double score_underflow = 0;  // the part of `constant` that precedes the softcap
};

// Sums over the visible keys of a row. t is w * (exp(x) - 1).
struct RowSums {
  int64_t visible = 0;
  double t = 0;
};

// The coefficients of an output element's bound, which is linear in three terms within a row.
struct OutputBound {
  double per_t_times_v = 0;  // multiplies the sum of t * |v| over the column of V
  double per_v = 0;          // multiplies an upper bound on the sum of |v| over that column
  double per_exact = 0;      // multiplies the magnitude of the exact output
  double constant = 0;

  double compute_bound(double t_times_v, double v, double exact) const {
    // If the bound is infinite the sums may have overflowed, and 0 * inf would be NaN.
    if (std::isinf(constant)) return constant;
    return per_t_times_v * t_times_v + per_v * v + per_exact * std::abs(exact) + constant;
  }
};

// Rows with fewer visible keys get the worst-case bound alone.
inline constexpr int64_t kMinLongRowKeys = 512;

// A sum of independent rounding errors is bounded by this multiple of their limits' 2-norm.
inline constexpr double kTailFactor = 6;

// The terms that the long-row bound treats apart from the per-key worst case.
struct LongRowTerms {
  double wide_roundoff = 0;
  double weight_error = 0;      // relative: a fast exponential and the rounding to an input type
  double weight_underflow = 0;  // absolute
  double tanh_error = 0;        // relative to the capped score
  double partial_roundoff = 0;
  double rescale_roundoffs = 0;  // of one rescaling with a fast exponential
};

class ErrorModel {
 public:
  // `precision` holds the precision classes of the C header.
  ErrorModel(const Case& c, uint32_t precision);
  // Also has the score errors of int8_qk, which depend on the values. `problem` must be decoded.
  ErrorModel(const Problem& problem, uint32_t precision);

  // `products` counts the non-zero elements of the query.
  RowError compute_row_error(double q_norm, int64_t products, int64_t visible, double slope) const;

  // The part of compute_row_error() that is outside LongRowTerms and independent of the key count.
  RowError get_residual_error(double q_norm, int64_t products, double slope) const;

  // The limit on the error of a sum over `visible` keys, in roundoffs of the running sum.
  double count_sum_roundoffs(int64_t visible) const;

  // The error of adding and rescaling `term_count` non-zero terms among `length`, relative to the
  // sum of their magnitudes.
  double get_sum_error(int64_t term_count, int64_t length) const;
  // The roundoffs that a tensor core adds to a sum of `products` non-zero products among `length`.
  double count_truncation_roundoffs(int64_t products, int64_t length) const;

  bool has_long_row_bound(int64_t visible) const;
  const LongRowTerms& get_long_row_terms() const { return long_row_; }

  // A lower limit on the long-row bound that needs only the worst-case sums. `min_error` is the
  // smallest x of the row, and `min_residual` is the same for get_residual_error().
  OutputBound get_long_row_floor(int64_t visible, double min_error, double min_residual) const;

  // `denominator` limits the relative error of the softmax's denominator.
  OutputBound get_quotient_bound(double denominator, int64_t visible) const;

  // These return infinity where the model gives no bound.
  OutputBound compute_output_bound(const RowSums& sums) const;
  double compute_lse_bound(const RowSums& sums, double exact) const;

  // The relative bound on a sum of positive values, for scores and row sums of this magnitude.
  double compute_relative_bound(int64_t visible, double score_magnitude = 0) const;

 private:
  void add_encoding_terms();
  double get_fp8_sum_error(int64_t visible) const;
  double compute_denominator_error(const RowSums& sums) const;
  double get_weight_error(int64_t visible) const;

  Case c_;
  double wide_roundoff_;     // roundoff of scores and sums
  double weight_error_;      // of a weight, apart from LongRowTerms::weight_error
  double partial_roundoff_;  // of a split's partial result
  double output_roundoff_;
  double per_term_;   // of a sum, for each key
  double per_dot_;    // of a score, relative to scale * |q| * |k|, apart from the dot product
  double per_score_;  // of an exponent, relative to the scores subtracted
  double weight_underflow_;
  double output_underflow_;
  double score_underflow_;
  int64_t tensor_block_ = 0;  // products in a tensor core's block, or 0 if none takes the inputs
  bool has_narrow_accumulator_;
  LongRowTerms long_row_;
  // For int8_qk: the largest errors of an element of Q and of K, and the largest norm of a key.
  double int8_q_error_ = 0;
  double int8_k_error_ = 0;
  double max_key_norm_ = 0;
};

bool has_16_bit_input(const Case& c);

// Returns whether each class in `precision` applies to the input dtypes of `c`.
bool is_class_applicable(const Case& c, uint32_t precision);

// Returns whether the values of `c` overflow in a correct kernel of the classes in `precision`.
bool has_overflow_in_class(const Case& c, uint32_t precision);

}  // namespace attncheck
