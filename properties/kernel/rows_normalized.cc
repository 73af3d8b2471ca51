// If V is all ones, the output is the sum of the weights. This property does not use the oracle.
#include <algorithm>

#include "oracles/error_model.h"
#include "properties/comparison.h"
#include "properties/property.h"
#include "spec/encoded_inputs.h"
#include "spec/quantization.h"

namespace attncheck {
namespace {

// Returns the largest Euclidean norm of a row, or if `is_elementwise`, the largest finite magnitude
// of an element.
double compute_max_norm(const Array& array, bool is_elementwise = false) {
  double max_squares = 0;
  std::vector<double> row_values(array.get_shape()[3]);
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    array.get_row(b, h, i).load(row_values.data());
    double squares = 0;
    for (const double x : row_values)
      squares = is_elementwise ? std::max(squares, x == kHidden ? 0 : x * x) : squares + x * x;
    max_squares = std::max(max_squares, squares);
  });
  return std::sqrt(max_squares);
}

// Score errors cancel in a row's sum, except in a log-sum-exp that merges partial results.
double compute_score_magnitude(const Problem& p) {
  const double dot = std::abs(p.c.scale) * compute_max_norm(p.q) * compute_max_norm(p.k);
  const double bias = p.c.bias == Bias::kNone ? 0 : compute_max_norm(p.mask.dense, true);
  return (p.c.softcap > 0 ? std::min(dot, p.c.softcap) : dot) + bias +
         (p.c.alibi ? p.c.q_len + p.c.kv_len : 0);
}

void fill_values_with_ones(Problem& problem) {
  if (has_encoded_inputs(problem.c)) clear_values(problem);
  const InputTensor v(problem, Stream::kV);
  const std::vector<double> ones(problem.c.v_dim, 1);
  for_each_row(problem.v.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    if (b + h + j == 0 || !v.descales.empty()) return v.store_values(b, h, j, ones.data());
    copy_row(problem.v.get_row(0, 0, 0), problem.v.get_row(b, h, j));
  });
}

Verdict check_rows_normalized(const Case& c, Backend& backend) {
  Problem problem = backend.build_problem(c);
  fill_values_with_ones(problem);
  Output output = backend.run_problem(problem);
  output.lse = output.weights = {};

  const ErrorModel model(c, output.precision);
  const double magnitude = needs_decoding(problem) ? compute_score_magnitude(decode_inputs(problem))
                                                   : compute_score_magnitude(problem);
  Reference ones{.out = Array(ATTNCHECK_F64, output.out.get_shape()),
                 .bound = Array(ATTNCHECK_F64, output.out.get_shape()),
                 .visible = Array(ATTNCHECK_F64, {c.batch, c.heads, c.q_len, 1})};
  for_each_row(output.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const int64_t visible_count = problem.mask.count_visible(b, h, i);
    ones.visible.get_row(b, h, i).set(0, visible_count);
    fill_row(ones.out.get_row(b, h, i), 1);
    fill_row(ones.bound.get_row(b, h, i), model.compute_relative_bound(visible_count, magnitude));
  });
  Comparison comparison(backend.get_conventions());
  comparison.compare_with_reference(
      problem, output, ones, "with V all ones",
      [&](int64_t b, int64_t h, int64_t i) { return ones.visible.get_row(b, h, i)[0] > 0; });
  return comparison.get_verdict();
}

}  // namespace

extern const Property kRowsNormalized = {
    .name = "rows-normalized",
    .claim = "the weights of each row that sees a key sum to 1",
    .domain = "sinks=0 values=normal real_keys>0 real_queries>0",
    .check_case = check_rows_normalized,
    .tier = Tier::kCore,
    .case_count = 1200};

}  // namespace attncheck
