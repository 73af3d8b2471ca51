#include "properties/comparison.h"
#include "properties/property.h"

namespace attncheck {
namespace {

// Returns whether `output` is all zeros despite ordinary inputs and a long row. A local bug can
// zero a row with few visible keys, and extreme values can underflow.
bool is_zero_output(const Problem& problem, const Output& output) {
  const Case& c = problem.c;
  if (c.scores > Scores::kPeaked || c.values > Values::kPositive) return false;
  bool is_zero = true;
  bool has_long_row = false;
  for_each_row(output.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Row row = output.out.get_row(b, h, i);
    for (int64_t d = 0; is_zero && d < row.size; ++d) is_zero = row[d] == 0;
    if (is_zero && !has_long_row) has_long_row = 2 * problem.mask.count_visible(b, h, i) > c.kv_len;
  });
  return is_zero && has_long_row;
}

Verdict check_matches_oracle(const Case& c, Backend& backend) {
  const Problem problem = backend.build_problem(c);
  const Output output = backend.run_problem(problem);
  Comparison comparison(backend.get_conventions());
  try {
    comparison.compare_with_oracle(problem, output);
  } catch (PropertyAbort& stopped) {
    stopped.verdict.is_zero_output = is_zero_output(problem, output);
    throw;
  }
  return comparison.get_verdict();
}

}  // namespace

extern const Property kMatchesOracle = {
    .name = "matches-oracle",
    .claim = "each output is within its derived bound of the float64 answer",
    .domain = "",
    .check_case = check_matches_oracle,
    .tier = Tier::kCore,
    .case_count = 8000,
    .size_distribution = SizeDistribution::kAllSizes,
    .detects_any_wrong_output = true};

}  // namespace attncheck
