#include "oracles/gradient_error_model.h"

#include <algorithm>
#include <cmath>

#include "spec/dtype.h"

namespace attncheck {

GradientErrorModel::GradientErrorModel(const Case& c, uint32_t precision)
    : forward(c, precision),
      v_dim(c.v_dim),
      max_partial_count(c.group * (std::max(c.q_len, c.kv_len) / 16 + 1)),
      wide_roundoff(forward.get_long_row_terms().wide_roundoff),
      narrow_roundoff(std::max(forward.get_long_row_terms().partial_roundoff, wide_roundoff)),
      narrow_underflow(0),
      largest(HUGE_VAL),
      weight_underflow(forward.get_long_row_terms().weight_underflow),
      has_narrow_accumulator((precision & ATTNCHECK_NARROW_ACCUMULATOR) != 0) {
  bool has_mixed_dtypes = false;
  for (const Dtype dtype : {c.dtype, c.k_dtype, c.v_dtype, c.out_dtype}) {
    narrow_underflow = std::max(narrow_underflow, get_dtype_info(dtype).underflow);
    largest = std::min(largest, get_dtype_info(dtype).largest);
    has_mixed_dtypes = has_mixed_dtypes || dtype != c.dtype;
  }
  const bool has_rounded_scores = (precision & ATTNCHECK_ROUNDED_SCORES) != 0;
  const bool has_rounded_dp = has_rounded_scores || (precision & ATTNCHECK_ROUNDED_DP) != 0;
  const double tf32 = (precision & ATTNCHECK_TF32) && c.dtype != Dtype::kF64 ? 2 * kTf32 : 0;
  const double conversion = has_mixed_dtypes ? narrow_roundoff : 0;
  // Dropout's factor is rounded, and so is its product with dP.
  const double dp_roundings = c.dropout > 0 ? 3 : 1;
  const double inverse_scale = c.scale == 0 ? 1 : std::max(1.0, 1 / std::abs(c.scale));
  const double inverse_cap = c.softcap > 0 ? std::max(1.0, 1 / c.softcap) : 1;
  // Unfused code rounds dS after each of the four steps of the softcap's derivative.
  const double ds_roundings = 2 + (has_rounded_scores && c.softcap > 0 ? 4 : 0);

  dout_rounding = tf32 + 2 * conversion;
  dp_rounding = dp_roundings * (has_rounded_dp ? narrow_roundoff : 0) + 4 * wide_roundoff;
  dp_underflow = has_rounded_dp || has_mixed_dtypes
                     ? dp_roundings * narrow_underflow / (1 - c.dropout)
                     : get_dtype_info(get_accumulator_dtype(c)).underflow * c.v_dim;
  delta_rounding =
      (c.v_dim + 4) * wide_roundoff + conversion + (has_rounded_dp ? 2 * narrow_roundoff : 0);
  // One more rounding is that of a partial result.
  ds_rounding = (ds_roundings + 1) * narrow_roundoff + tf32 + conversion +
                (precision & ATTNCHECK_ROUNDED_Q ? 2 * narrow_roundoff : 0);
  // A kernel that applies dropout's factor last rounds dS times the keep probability.
  ds_underflow = ds_roundings * narrow_underflow * inverse_scale * inverse_cap / (1 - c.dropout);
  dv_rounding = narrow_roundoff + tf32 + conversion;
  group_rounding = c.group > 1 ? narrow_roundoff : 0;
  tanh_error = kFunctionRoundoffs * wide_roundoff + (has_16_bit_input(c) ? kFastTanh : 0) +
               (has_rounded_scores ? 2 * narrow_roundoff : 0);
  subnormal_floor = has_f16_tensor(c) ? kMinNormalF16 : 0;
  operand_floor =
      narrow_underflow / narrow_roundoff *
      (precision & (ATTNCHECK_ROUNDED_Q | ATTNCHECK_ROUNDED_SCORES) ? inverse_scale : 1);
}

double GradientErrorModel::get_dot_error(int64_t product_count) const {
  return (product_count + forward.count_truncation_roundoffs(product_count, v_dim) + 4) *
             wide_roundoff +
         dout_rounding;
}

}  // namespace attncheck
