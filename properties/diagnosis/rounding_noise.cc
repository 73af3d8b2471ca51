#include "properties/diagnosis/rounding_noise.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/hash.h"
#include "spec/dtype.h"
#include "spec/encoded_inputs.h"

namespace attncheck {
namespace {

constexpr int kSampleCount = 6;
// Limits on the ratio of observed to simulated RMS error. A single row's estimate has high
// variance.
constexpr double kMaxTotalRatio = 1.5;
constexpr double kMaxRowRatio = 8;
constexpr double kTf32Roundoff = 0x1p-10;

enum class NoiseUnit : uint8_t { kElement, kRow };

// Multiplies `array` by random factors whose RMS distance from 1 is `roundoff`. That is about the
// effect of five roundings to nearest.
Array perturb_array(const Array& array, double roundoff, NoiseUnit unit, Rng& rng) {
  Array result(ATTNCHECK_F64, array.get_shape());
  const auto generate_factor = [&] {
    const double uniform = static_cast<double>(rng.generate_bits() >> 11) * 0x1p-52 - 1;
    return 1 + std::numbers::sqrt3 * roundoff * uniform;
  };
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Row source = array.get_row(b, h, i), target = result.get_row(b, h, i);
    const double row_factor = generate_factor();
    for (int64_t d = 0; d < source.size; ++d)
      target.set(d, source[d] * (unit == NoiseUnit::kRow ? row_factor : generate_factor()));
  });
  return result;
}

double get_operand_roundoff(const Case& c, uint32_t precision) {
  return std::max({get_dtype_info(c.dtype).roundoff, get_dtype_info(c.k_dtype).roundoff,
                   get_dtype_info(c.v_dtype).roundoff,
                   precision & ATTNCHECK_TF32 ? kTf32Roundoff : 0});
}

Problem perturb_problem(Problem problem, uint32_t precision, Rng& rng) {
  const double roundoff = get_operand_roundoff(problem.c, precision);
  // Models the rounding of weights and partial results, which every precision class permits.
  problem.v = perturb_array(problem.v, roundoff, NoiseUnit::kElement, rng);
  if (precision & (ATTNCHECK_ROUNDED_Q | ATTNCHECK_TF32)) {
    problem.q = perturb_array(problem.q, roundoff, NoiseUnit::kElement, rng);
    problem.k = perturb_array(problem.k, roundoff, NoiseUnit::kElement, rng);
  }
  if (precision & ATTNCHECK_ROUNDED_SCORES) {
    // Scaling a row of K scales each score of that key by the same factor.
    problem.k = perturb_array(problem.k, roundoff, NoiseUnit::kRow, rng);
    if (!problem.mask.dense.empty())
      problem.mask.dense = perturb_array(problem.mask.dense, roundoff, NoiseUnit::kElement, rng);
  }
  return problem;
}

}  // namespace

bool is_rounding_noise(const Problem& problem, const Array& out, const Reference& exact,
                       uint32_t precision) {
  const Array noise_squares(ATTNCHECK_F64, exact.visible.get_shape());
  Rng rng(0);
  for (int sample = 0; sample < kSampleCount; ++sample) {
    const Array noisy =
        compute_worst_case_reference(perturb_problem(decode_inputs(problem), precision, rng)).out;
    for_each_row(out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      double squares = 0;
      for (int64_t d = 0; d < problem.c.v_dim; ++d)
        squares += std::pow(noisy.get_row(b, h, i)[d] - exact.out.get_row(b, h, i)[d], 2);
      const Row total = noise_squares.get_row(b, h, i);
      total.set(0, total[0] + squares / kSampleCount);
    });
  }
  const DtypeInfo& out_format = get_dtype_info(problem.c.out_dtype);
  const double roundoff = std::max(get_operand_roundoff(problem.c, precision), out_format.roundoff);
  bool are_rows_plausible = true;
  double total_error = 0, total_noise = 0;
  for_each_row(out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (exact.visible.get_row(b, h, i)[0] == 0 || std::isinf(exact.bound.get_row(b, h, i)[0]))
      return;
    double error = 0, noise = noise_squares.get_row(b, h, i)[0];
    for (int64_t d = 0; d < problem.c.v_dim; ++d) {
      const double expected = exact.out.get_row(b, h, i)[d];
      error += std::pow(out.get_row(b, h, i)[d] - expected, 2);
      noise += std::pow(roundoff * std::abs(expected) + out_format.underflow, 2);
    }
    are_rows_plausible &= error <= kMaxRowRatio * kMaxRowRatio * noise;
    total_error += error;
    total_noise += noise;
  });
  return are_rows_plausible && total_error <= kMaxTotalRatio * kMaxTotalRatio * total_noise;
}

}  // namespace attncheck
