// Judges both passes with the oracles, given the mask that the forward pass used.
#include <cmath>

#include "base/strings.h"
#include "properties/dropout/mask_readout.h"
#include "properties/gradient/weight_readout.h"
#include "properties/gradient_comparison.h"
#include "properties/property.h"
#include "spec/dtype.h"

namespace attncheck {
namespace {

// One call reads the mask of v_dim keys, so this limits the number of calls.
constexpr const char* kDropoutDomain =
    "kv_len<=16|v_dim>=8 kv_len<=80|v_dim>=32 kv_len<=1100|v_dim>=64 kv_len<=2200 "
    "kv_len<=600|q_len<=20 q_len<=600|kv_len<=40 q_len<=4200 values=normal shared=none append=0";

// The reciprocal of the keep probability, and of that probability rounded either way.
std::vector<double> list_keep_scales(const Case& c) {
  const double steps = (1 - c.dropout) / kKeepRateStep;
  return {1 / (1 - c.dropout), 1 / (std::floor(steps) * kKeepRateStep),
          1 / (std::ceil(steps) * kKeepRateStep)};
}

// Gives a wrong factor a message of its own. A smaller error is left to the oracle's bound.
void check_mean_factor(const Case& c, double mean_factor) {
  const double tolerance =
      2 * kKeepRateStep / (1 - c.dropout) + 8 * get_dtype_info(Dtype::kBf16).roundoff;
  if (mean_factor == 0 || !(std::abs(mean_factor * (1 - c.dropout) - 1) > tolerance)) return;
  fail_property(FailureType::kDropout,
                format_string("the weights that dropout keeps are multiplied by {:.3g}, but should "
                              "be by 1 / (1 - {}) = {:.3g}",
                              mean_factor, c.dropout, 1 / (1 - c.dropout)));
}

// Returns the verdict of `compare` under the first of the permitted scales that does not fail.
template <class Compare>
Verdict compare_with_any_scale(Problem& problem, Compare compare) {
  std::optional<PropertyAbort> first_failure;
  for (const double keep_scale : list_keep_scales(problem.c)) {
    problem.keep_scale = keep_scale;
    try {
      return compare();
    } catch (const PropertyAbort& stopped) {
      if (!first_failure) first_failure = stopped;
    }
  }
  throw PropertyAbort(first_failure.value_or(PropertyAbort{}));
}

constexpr const char* kContext = "given the dropout mask of the same seed's forward pass";

Problem build_problem_with_mask(const Case& c, Backend& backend) {
  Problem problem = backend.build_problem(c);
  DropoutMask mask = read_dropout_masks(problem, backend)[0];
  check_mean_factor(c, mask.mean_factor);
  problem.keep = std::move(mask.keep);
  problem.keep_scale = 1 / (1 - c.dropout);
  return problem;
}

Verdict check_dropout_matches(const Case& c, Backend& backend) {
  Problem problem = build_problem_with_mask(c, backend);
  const Output output = backend.run_problem(problem);
  return compare_with_any_scale(problem, [&] {
    Comparison comparison(backend.get_conventions());
    comparison.compare_with_oracle(problem, output, kContext);
    return comparison.get_verdict();
  });
}

void check_backward_mask(const Problem& problem, Backend& backend) {
  const Case& c = problem.c;
  Problem probe = make_uniform_problem(problem);
  const std::vector<GroupRow> rows = sample_group_rows(c, 0);
  set_one_hot_gradient(probe, rows);
  // Between a forward pass and its backward pass, a model's other layers advance the generator.
  std::array steps = {probe, probe};
  steps[1].dropout_call = 1;
  const Array dv = backend.run_overlapping_steps(steps, std::array<size_t, 1>{0})[0].dv;
  for_each_row(dv.get_shape(), [&](int64_t b, int64_t kv_head, int64_t j) {
    for (int64_t d = 0; d < std::ssize(rows); ++d) {
      const int64_t h = kv_head * c.group + rows[d].member, i = rows[d].query;
      const double weight = get_row_data(dv, b, kv_head, j)[d];
      const bool is_kept = problem.keep.get_row(b, h, i)[j] != 0;
      if (std::isnan(weight) || is_kept == (weight != 0) || !problem.mask.is_visible(b, h, i, j))
        continue;
      fail_property(
          FailureType::kDropout,
          format_string("the forward pass {} the weight [b={}, h={}, q={}, k={}], but "
                        "the backward pass {} it",
                        is_kept ? "keeps" : "drops", b, h, i, j, is_kept ? "drops" : "keeps"));
    }
  });
}

Verdict check_dropout_gradients(const Case& c, Backend& backend) {
  Problem problem = build_problem_with_mask(c, backend);
  if (get_gradient_bits(c) & ATTNCHECK_DV) check_backward_mask(problem, backend);
  const Output output = backend.run_problem(problem);
  return compare_with_any_scale(problem, [&] {
    GradientComparison comparison(backend.get_conventions());
    comparison.compare_with_oracle(problem, output, kContext);
    return comparison.get_verdict();
  });
}

}  // namespace

extern const Property kDropoutMatches = {
    .name = "dropout-matches",
    .claim = "given the weights that it drops, the output is within its bound",
    .domain = kDropoutDomain,
    .check_case = check_dropout_matches,
    .case_count = 150,
    .calls_per_case = 6,
    .call_mode = "backward=0 dropout>0"};

extern const Property kDropoutGradients = {
    .name = "dropout-gradients",
    .claim = "the backward pass drops the weights that the forward pass dropped",
    .domain = kDropoutDomain,
    .check_case = check_dropout_gradients,
    .case_count = 100,
    .calls_per_case = 10,
    .size_distribution = SizeDistribution::kLongRows,
    .call_mode = "backward=1 dropout>0"};

}  // namespace attncheck
