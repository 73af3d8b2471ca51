// Checks the log-sum-exp merge that split-key decoding and ring attention rely on.
#include <algorithm>
#include <numbers>

#include "base/hash.h"
#include "base/strings.h"
#include "properties/comparison.h"
#include "properties/property.h"
#include "spec/recipes.h"
#include "spec/select.h"

namespace attncheck {
namespace {

struct PartialResult {
  Output output;
  Reference exact;
};

PartialResult run_half(const Problem& full_problem, Span keys, Backend& backend) {
  const Problem half = slice_problem(full_problem, list_all_sequences(full_problem),
                                     {0, full_problem.c.q_len}, keys);
  if (!backend.is_allowed(half.c))
    abort_property(Status::kSkipped, "half of the keys lies outside the constraints");
  Output output = backend.run_problem(half);
  Reference exact = compute_reference(half, output.precision);
  return {std::move(output), std::move(exact)};
}

// Merges row (b, h, i) of `halves` into `merged`, and adds their propagated error to `bound`.
void merge_row(const PartialResult (&halves)[2], double lse_unit, int64_t b, int64_t h, int64_t i,
               const Row& merged, const Row& bound) {
  const auto get_row = [&](const Array& array) { return array.get_row(b, h, i); };
  double lse[2];
  double lse_error = 0;
  for (int half_index = 0; half_index < 2; ++half_index) {
    const bool is_empty_row = get_row(halves[half_index].exact.visible)[0] == 0;
    lse[half_index] = is_empty_row ? kHidden : get_row(halves[half_index].output.lse)[0] * lse_unit;
    lse_error += get_row(halves[half_index].exact.lse_bound)[0];
  }
  for (int half_index = 0; half_index < 2; ++half_index) {
    if (lse[half_index] == kHidden) continue;
    const PartialResult& half = halves[half_index];
    const double merge_weight = 1 / (1 + std::exp(lse[1 - half_index] - lse[half_index]));
    for (int64_t d = 0; d < merged.size; ++d) {
      merged.set(d, merged[d] + merge_weight * get_row(half.output.out)[d]);
      const double added_error =
          merge_weight * (get_row(half.exact.bound)[d] +
                          std::expm1(lse_error) * std::abs(get_row(half.exact.out)[d]));
      bound.set(d, std::isnan(added_error) ? HUGE_VAL : bound[d] + added_error);
    }
  }
}

Verdict check_halves_merge(const Case& c, Backend& backend) {
  const Problem full_problem = backend.build_problem(c);
  const int64_t split_index =
      Rng(compute_hash(c.seed, Stream::kProperty)).sample_integer(1, c.kv_len - 1);
  const PartialResult halves[2] = {run_half(full_problem, {0, split_index}, backend),
                                   run_half(full_problem, {split_index, c.kv_len}, backend)};
  const Output output = backend.run_problem(full_problem);
  Reference expected = compute_reference(full_problem, output.precision);
  expected.out = output.out;
  const Output merged{.out = Array(ATTNCHECK_F64, output.out.get_shape())};
  const double lse_unit = backend.get_conventions().lse_base_2 ? std::numbers::ln2 : 1;
  for_each_row(merged.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    merge_row(halves, lse_unit, b, h, i, merged.out.get_row(b, h, i),
              expected.bound.get_row(b, h, i));
  });
  Comparison comparison(backend.get_conventions());
  comparison.compare_with_reference(
      full_problem, merged, expected,
      format_string("with the keys split at {} and merged by log-sum-exp", split_index),
      [&](int64_t b, int64_t h, int64_t i) { return expected.visible.get_row(b, h, i)[0] > 0; });
  return comparison.get_verdict();
}

}  // namespace

extern const Property kHalvesMerge = {
    .name = "halves-merge",
    .claim = "two halves of the keys, merged by their log-sum-exps, give the whole",
    .domain =
        "lse=1 kv_len>1 positional=0 sinks=0 append=0 real_keys>0 real_queries>0 "
        "sparse=none,indices",
    .check_case = check_halves_merge,
    .case_count = 250,
    .calls_per_case = 3,
    .derives_other_shapes = true};

}  // namespace attncheck
