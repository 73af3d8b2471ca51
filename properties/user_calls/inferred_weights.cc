#include "properties/user_calls/inferred_weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "oracles/oracle.h"

namespace attncheck {
namespace {

constexpr int64_t kMapQueries = 12;
constexpr int64_t kMapKeys = 16;
constexpr double kMinWeightDifference = 1e-9;
// With fewer columns, the two coefficients of a fit would explain nearly any output.
constexpr int64_t kMinFittedColumns = 8;

// Returns, in column d of each row, the total weight of block d of `block_size` keys within `keys`.
Array compute_block_weights(Problem problem, Span keys, int64_t block_size) {
  problem.c.v_dim = (keys.size() + block_size - 1) / block_size;
  problem.v = Array(problem.v.get_dtype(),
                    {problem.c.batch, problem.c.kv_heads(), problem.c.kv_len, problem.c.v_dim});
  for_each_row({problem.c.batch, problem.c.kv_heads(), keys.size()},
               [&](int64_t b, int64_t h, int64_t j) {
                 problem.v.get_row(b, h, keys.begin + j).set(j / block_size, 1);
               });
  return compute_worst_case_reference(problem).out;
}

// Returns the key at which the weights differ most. A key that only one problem sees comes first.
int64_t find_most_different_key(const Problem& problem, const Problem& buggy, int64_t b, int64_t h,
                                int64_t i) {
  for (int64_t j = 0; j < problem.c.kv_len; ++j) {
    if (problem.mask.is_visible(b, h, i, j) != buggy.mask.is_visible(b, h, i, j)) return j;
  }
  Span keys{0, problem.c.kv_len};
  while (keys.size() > 1) {
    const int64_t block_size = (keys.size() + kMapKeys - 1) / kMapKeys;
    const Array expected = compute_block_weights(problem, keys, block_size),
                observed = compute_block_weights(buggy, keys, block_size);
    const auto get_difference = [&](int64_t d) {
      return std::abs(expected.get_row(b, h, i)[d] - observed.get_row(b, h, i)[d]);
    };
    int64_t block = 0;
    for (int64_t d = 1; d < expected.get_shape()[3]; ++d)
      block = get_difference(d) > get_difference(block) ? d : block;
    keys = {keys.begin + block * block_size,
            std::min(keys.end, keys.begin + (block + 1) * block_size)};
  }
  return keys.begin;
}

WeightMap make_empty_map(Span queries, Span keys) {
  return {.first_query = queries.begin,
          .first_key = keys.begin,
          .queries = queries.size(),
          .keys = keys.size(),
          .call = "inferred from the output"};
}

std::vector<double> load_row(const Row& row) {
  std::vector<double> values(row.size);
  row.load(values.data());
  return values;
}

double compute_dot_product(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// The output is approximately `factor` times the expected one, plus `added_weight` times a row of
// V.
struct WeightFit {
  int64_t key = -1;
  double factor = 1;
  double added_weight = 0;
  double squared_error = HUGE_VAL;
};

WeightFit fit_key(int64_t key, const std::vector<double>& value,
                  const std::vector<double>& expected, const std::vector<double>& actual) {
  const double ee = compute_dot_product(expected, expected),
               ev = compute_dot_product(expected, value), vv = compute_dot_product(value, value);
  const double ae = compute_dot_product(actual, expected), av = compute_dot_product(actual, value);
  const double determinant = ee * vv - ev * ev;
  if (!(determinant > kMinWeightDifference * ee * vv)) return {};
  WeightFit fit{key, (ae * vv - av * ev) / determinant, (av * ee - ae * ev) / determinant, 0};
  for (size_t d = 0; d < actual.size(); ++d)
    fit.squared_error +=
        std::pow(actual[d] - fit.factor * expected[d] - fit.added_weight * value[d], 2);
  return fit;
}

}  // namespace

WeightMap compare_problem_weights(const Problem& problem, const Problem& buggy, int64_t b,
                                  int64_t h, int64_t i) {
  const Span queries = make_centered_span(i, problem.c.q_len, kMapQueries);
  const Span keys = make_centered_span(find_most_different_key(problem, buggy, b, h, i),
                                       problem.c.kv_len, kMapKeys);
  const Array expected = compute_block_weights(problem, keys, 1),
              observed = compute_block_weights(buggy, keys, 1);
  WeightMap map = make_empty_map(queries, keys);
  for_each_row({1, queries.size(), keys.size()}, [&](int64_t, int64_t query, int64_t d) {
    map.expected.push_back(expected.get_row(b, h, queries.begin + query)[d]);
    map.observed.push_back(observed.get_row(b, h, queries.begin + query)[d]);
    map.differs.push_back(std::abs(map.expected.back() - map.observed.back()) >
                          kMinWeightDifference);
  });
  return std::ranges::count(map.differs, 1) > 0 ? map : WeightMap{};
}

WeightMap fit_one_wrong_weight(const Problem& problem, const Output& output, int64_t b, int64_t h,
                               int64_t i) {
  if (problem.c.v_dim < kMinFittedColumns) return {};
  const Reference exact = compute_worst_case_reference(problem, output.precision);
  const std::vector<double> expected = load_row(exact.out.get_row(b, h, i)),
                            actual = load_row(output.out.get_row(b, h, i));
  WeightFit best;
  for (int64_t j = 0; j < problem.c.kv_len; ++j) {
    const WeightFit fit =
        fit_key(j, load_row(problem.v.get_row(b, h / problem.c.group, j)), expected, actual);
    if (fit.squared_error < best.squared_error) best = fit;
  }
  // The key must explain nearly all of the error that the factor alone leaves.
  const double ae = compute_dot_product(actual, expected);
  const double error_without_key =
      compute_dot_product(actual, actual) - ae * ae / compute_dot_product(expected, expected);
  const std::vector<double> bound = load_row(exact.bound.get_row(b, h, i));
  if (!(best.squared_error <= std::min(compute_dot_product(bound, bound), error_without_key / 16)))
    return {};
  const Span keys = make_centered_span(best.key, problem.c.kv_len, kMapKeys);
  WeightMap map = make_empty_map({i, i + 1}, keys);
  map.expected = load_row(compute_block_weights(problem, keys, 1).get_row(b, h, i));
  for (int64_t j = keys.begin; j < keys.end; ++j) {
    map.observed.push_back(best.factor * map.expected[j - keys.begin] +
                           (j == best.key ? best.added_weight : 0));
    map.differs.push_back(j == best.key);
  }
  return map;
}

}  // namespace attncheck
