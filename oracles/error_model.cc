#include "oracles/error_model.h"

#include <algorithm>
#include <cmath>

#include "spec/dtype.h"
#include "spec/encoded_recipes.h"
#include "spec/format.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

// A fast exp builds 2^n or 2^(n - 1) in an exponent field, so it gives 0 a little above underflow.
constexpr double kExpCutoff = 4;

// The smallest blocks of products that a tensor core adds at once.
constexpr int64_t kHalfTensorBlock = 8;
constexpr int64_t kTf32TensorBlock = 4;

// A tensor core adds 32 fp8 products at once, and keeps 13 fraction bits of each term and of the
// sum.
constexpr int64_t kFp8TensorBlock = 32;
constexpr double kFp8SumRoundoff = 0x1p-13;
// A kernel of the default class moves such a sum to float32 at least this often.
constexpr int64_t kMaxFp8SumKeys = 256;
// It multiplies its weights by at least this much before it rounds them to fp8.
constexpr double kFp8WeightFactor = 256;

// Half of a step, relative to the largest magnitude that shares the scale.
constexpr double kInt8Roundoff = 1.0 / 254;
// Six standard deviations of a uniform error, in units of its limit.
constexpr double kUniformTailFactor = 3.5;

struct Magnitudes {
  double max_element = 0;
  double max_norm = 0;
};

// Ignores rows with NaN, which no query sees.
Magnitudes measure_magnitudes(const Array& array) {
  Magnitudes result;
  std::vector<double> values(array.get_shape()[3]);
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    array.get_row(b, h, i).load(values.data());
    double squares = 0;
    for (const double value : values) {
      squares += value * value;
      result.max_element = std::fmax(result.max_element, std::abs(value));
    }
    result.max_norm = std::fmax(result.max_norm, std::sqrt(squares));
  });
  return result;
}

double get_max_over_inputs(const Case& c, double DtypeInfo::* property) {
  return std::max({get_dtype_info(c.dtype).*property, get_dtype_info(c.k_dtype).*property,
                   get_dtype_info(c.v_dtype).*property});
}

}  // namespace

bool has_16_bit_input(const Case& c) {
  return get_max_over_inputs(c, &DtypeInfo::roundoff) > get_dtype_info(Dtype::kF32).roundoff;
}

ErrorModel::ErrorModel(const Case& c, uint32_t precision)
    : c_(c), has_narrow_accumulator_((precision & ATTNCHECK_NARROW_ACCUMULATOR) != 0) {
  const double input = get_max_over_inputs(c, &DtypeInfo::roundoff);
  // The oracle's own arithmetic obeys the same model, in float64.
  wide_roundoff_ =
      get_dtype_info(get_accumulator_dtype(c)).roundoff + get_dtype_info(Dtype::kF64).roundoff;
  output_roundoff_ = get_dtype_info(c.out_dtype).roundoff;
  partial_roundoff_ = std::max(input, output_roundoff_);
  weight_error_ = kFunctionRoundoffs * wide_roundoff_;
  per_term_ = 2 * wide_roundoff_;
  per_dot_ = 10 * wide_roundoff_;
  per_score_ = 6 * wide_roundoff_;
  const double input_underflow = get_max_over_inputs(c, &DtypeInfo::underflow);
  score_underflow_ = get_dtype_info(get_accumulator_dtype(c)).underflow;
  weight_underflow_ = std::max(input_underflow, kExpCutoff * score_underflow_);
  if (c.dropout > 0) {
    // The factor and its product with a weight or an output may each be rounded to an input type.
    weight_error_ += 2 * input;
    weight_underflow_ *= 2 / (1 - c.dropout);
  }
  output_underflow_ = std::max(input_underflow, get_dtype_info(c.out_dtype).underflow);
  long_row_ = {.wide_roundoff = wide_roundoff_,
               .weight_error = input * 1.125,
               .weight_underflow = weight_underflow_,
               .tanh_error = c.softcap > 0 && has_16_bit_input(c) ? kFastTanh : 0,
               .partial_roundoff = partial_roundoff_,
               .rescale_roundoffs = kFunctionRoundoffs + 1};
  if (has_16_bit_input(c) && c.dtype != Dtype::kF64) tensor_block_ = kHalfTensorBlock;

  if (precision & ATTNCHECK_ROUNDED_Q) per_dot_ += 3 * input;
  if (precision & ATTNCHECK_ROUNDED_SCORES) {
    per_dot_ += (c.softcap > 0 ? 6 : 3) * input;
    per_score_ += 2 * input;
  }
  if (precision & (ATTNCHECK_ROUNDED_Q | ATTNCHECK_ROUNDED_SCORES))
    score_underflow_ = input_underflow;
  if ((precision & ATTNCHECK_TF32) && c.dtype != Dtype::kF64) {
    per_dot_ += 2 * kTf32;
    weight_error_ += 2 * kTf32;
    tensor_block_ = kTf32TensorBlock;
  }
  if (has_narrow_accumulator_) per_term_ += 2 * input;
  if (precision & ATTNCHECK_INT8_Q) {
    const DtypeInfo& scale_dtype = get_dtype_info(Dtype::kF16);
    const double block_columns = std::min<int64_t>(c.head_dim, ATTNCHECK_BLOCK_COLUMNS);
    per_dot_ += std::sqrt(block_columns) * kInt8Roundoff + 2 * scale_dtype.roundoff;
    score_underflow_ = std::max(score_underflow_, 64 * scale_dtype.underflow);
  }
  add_encoding_terms();
}

ErrorModel::ErrorModel(const Problem& problem, uint32_t precision)
    : ErrorModel(problem.c, precision) {
  if (!(precision & ATTNCHECK_INT8_QK)) return;
  const double roundoff = kInt8Roundoff + get_max_over_inputs(c_, &DtypeInfo::roundoff);
  const Magnitudes keys = measure_magnitudes(problem.k);
  int8_q_error_ = roundoff * measure_magnitudes(problem.q).max_element;
  // A kernel may subtract the mean key first, which at most doubles an element.
  int8_k_error_ = 2 * roundoff * keys.max_element;
  max_key_norm_ = keys.max_norm;
}

// The terms for quantized inputs and rotary embeddings.
void ErrorModel::add_encoding_terms() {
  const double input = get_max_over_inputs(c_, &DtypeInfo::roundoff);
  const double input_underflow = get_max_over_inputs(c_, &DtypeInfo::underflow);
  // A descale and its product with a code may each be rounded to an input type.
  const double dequantization = c_.descale_values == DescaleValues::kAny ? 2 * input : 0;
  const bool has_quantized_keys =
      c_.k_format != Format::kNone || (c_.v_format != Format::kNone && c_.latent == Latent::kQv);
  if (has_quantized_keys)
    per_dot_ += 4 * wide_roundoff_ + (c_.q_format == Format::kNone ? dequantization : 0);
  if (c_.rotary != Rotary::kNone) per_dot_ += 5 * input;
  if (has_quantized_keys || c_.rotary != Rotary::kNone)
    score_underflow_ = std::max(score_underflow_, 2 * input_underflow);
  if (c_.v_format != Format::kNone) {
    weight_error_ += 2 * wide_roundoff_ + dequantization;
    // The descale may multiply the weights before they are rounded, or the output after it is.
    if (c_.descale == Descale::kToken) weight_underflow_ /= kMinValueDescale;
    output_underflow_ *=
        c_.codes == Codes::kSmall || c_.latent == Latent::kVInK ? kMaxValueDescale : 2;
  }
  if (c_.q_format != Format::kNone) {
    const DtypeInfo& fp8 = get_dtype_info(get_format_info(c_.q_format).code_dtype);
    weight_error_ += fp8.roundoff;
    weight_underflow_ = std::max(weight_underflow_, fp8.underflow / kFp8WeightFactor);
  }
  long_row_.weight_underflow = weight_underflow_;
}

// It affects only the numerator, because the denominator is not summed by a tensor core.
double ErrorModel::get_fp8_sum_error(int64_t visible) const {
  if (c_.q_format == Format::kNone || visible < 2) return 0;
  const int64_t count = has_narrow_accumulator_ ? visible : std::min(visible, kMaxFp8SumKeys);
  return kFp8SumRoundoff *
         (count + std::min(count, kMaxFp8SumKeys / kFp8TensorBlock + count / kFp8TensorBlock));
}

// A tensor core truncates the sum of each block that holds a non-zero product, at a cost of 2u.
double ErrorModel::count_truncation_roundoffs(int64_t products, int64_t length) const {
  if (tensor_block_ == 0) return 0;
  // The first and the last block may both be partial.
  return 2.0 * std::min(products, length / tensor_block_ + 2);
}

double ErrorModel::count_sum_roundoffs(int64_t visible) const {
  return visible + count_truncation_roundoffs(visible, c_.kv_len);
}

double ErrorModel::get_sum_error(int64_t term_count, int64_t length) const {
  return term_count * per_term_ + count_truncation_roundoffs(term_count, length) * wide_roundoff_;
}

// The part of x that is common to a row's keys and absent from get_residual_error().
double ErrorModel::get_weight_error(int64_t visible) const {
  return long_row_.weight_error + partial_roundoff_ + get_sum_error(visible, c_.kv_len) +
         get_fp8_sum_error(visible);
}

RowError ErrorModel::get_residual_error(double q_norm, int64_t products, double slope) const {
  const double scale = std::abs(c_.scale);
  double dot = (products + count_truncation_roundoffs(products, c_.head_dim)) * wide_roundoff_;
  // A lone product of two fp8 codes is exact.
  if (c_.q_format != Format::kNone && products > 1)
    dot += kFp8SumRoundoff * (products + std::min(products, c_.head_dim / kFp8TensorBlock + 2));
  const double int8_factor = scale * std::min(std::sqrt(products), kUniformTailFactor);
  const double int8_q_error = int8_factor * int8_q_error_;
  const double int8_error = int8_q_error * (max_key_norm_ + kUniformTailFactor * int8_k_error_) +
                            int8_factor * int8_k_error_ * q_norm;
  double underflow = 2 * score_underflow_ * std::sqrt(c_.head_dim) * std::max(1.0, scale);
  if (tensor_block_ > 0 && has_f16_tensor(c_)) underflow += dot * kMinNormalF16 * scale;
  return {.per_key_norm = (per_dot_ + dot) * scale * q_norm + underflow + int8_q_error,
          .per_score = per_score_,
          .constant = weight_error_ + int8_error + underflow * (1 + q_norm) +
                      per_score_ * std::abs(slope) * (c_.q_len + c_.kv_len) +
                      kFunctionRoundoffs * wide_roundoff_ * std::max(0.0, c_.softcap),
          .score_underflow = underflow * (1 + q_norm)};
}

RowError ErrorModel::compute_row_error(double q_norm, int64_t products, int64_t visible,
                                       double slope) const {
  RowError error = get_residual_error(q_norm, products, slope);
  error.constant += get_weight_error(visible);
  error.per_cap = long_row_.tanh_error * std::abs(c_.scale) * q_norm;
  error.cap = long_row_.tanh_error * c_.softcap;
  return error;
}

// A narrow accumulator's errors are correlated, and float64's worst-case bound is already tight.
// The long-row bound has no term for sums of fp8 products.
bool ErrorModel::has_long_row_bound(int64_t visible) const {
  return visible >= kMinLongRowKeys && !has_narrow_accumulator_ && c_.dtype != Dtype::kF64 &&
         c_.v_dtype != Dtype::kF64 && c_.dropout == 0 && c_.q_format == Format::kNone;
}

OutputBound ErrorModel::get_long_row_floor(int64_t visible, double min_error,
                                           double min_residual) const {
  // The 2-norm of n terms is at least their 1-norm over sqrt(n).
  const double rounding =
      (long_row_.weight_error + partial_roundoff_) * kTailFactor / std::sqrt(visible);
  return {.per_t_times_v = (min_residual + rounding) / min_error,
          .per_exact = output_roundoff_ + long_row_.weight_error + visible * wide_roundoff_ / 2};
}

double ErrorModel::compute_denominator_error(const RowSums& sums) const {
  return sums.t - partial_roundoff_ - get_fp8_sum_error(sums.visible) +
         sums.visible * weight_underflow_;
}

OutputBound ErrorModel::compute_output_bound(const RowSums& sums) const {
  if (sums.visible == 0) return {};
  return get_quotient_bound(compute_denominator_error(sums), sums.visible);
}

OutputBound ErrorModel::get_quotient_bound(double denominator, int64_t visible) const {
  if (!(denominator < 1)) return {.constant = HUGE_VAL};
  // The division magnifies the errors before it, and the output's rounding adds to them.
  const double growth = (1 + output_roundoff_) / (1 - denominator);
  const double roundings = has_narrow_accumulator_ ? 2 + 2 * visible : 2;
  return {.per_t_times_v = growth,
          .per_v = growth * weight_underflow_,
          .per_exact = growth * denominator + output_roundoff_,
          .constant = roundings * output_underflow_ +
                      visible * get_dtype_info(get_accumulator_dtype(c_)).underflow};
}

double ErrorModel::compute_lse_bound(const RowSums& sums, double exact) const {
  const double denominator = compute_denominator_error(sums);
  if (!(denominator < 1)) return HUGE_VAL;
  return -std::log1p(-denominator) + per_score_ * std::abs(exact) +
         kFunctionRoundoffs * wide_roundoff_ * (1 + std::log1p(sums.visible));
}

double ErrorModel::compute_relative_bound(int64_t visible, double score_magnitude) const {
  const double t =
      std::expm1(weight_error_ + get_weight_error(visible) + 2 * per_score_ * score_magnitude);
  return compute_output_bound({visible, t}).compute_bound(t, static_cast<double>(visible), 1);
}

bool is_class_applicable(const Case& c, uint32_t precision) {
  if (has_16_bit_input(c)) return (precision & ATTNCHECK_TF32) == 0;
  return (precision & ~uint32_t{ATTNCHECK_TF32}) == 0 && (precision == 0 || c.dtype == Dtype::kF32);
}

bool has_overflow_in_class(const Case& c, uint32_t precision) {
  if (!has_f16_tensor(c)) return false;
  if ((precision & ATTNCHECK_NARROW_ACCUMULATOR) &&
      (c.values == Values::kLarge || c.v_format != Format::kNone))
    return true;
  return (precision & ATTNCHECK_ROUNDED_SCORES) &&
         get_score_bound(c) > get_dtype_info(Dtype::kF16).largest;
}

}  // namespace attncheck
