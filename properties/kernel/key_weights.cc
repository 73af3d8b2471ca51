#include <algorithm>

#include "base/strings.h"
#include "properties/comparison.h"
#include "properties/kernel/key_markers.h"
#include "properties/property.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// The cost limit for all calls of one case. The first call runs even if it exceeds the limit.
constexpr double kMaxCostNs = 1.6e7;

Verdict check_key_weights(const Case& c, Backend& backend) {
  Problem problem = backend.build_problem(c);
  const int64_t keys_per_pass =
      compute_markers_per_column(c, backend.get_conventions().precision) * c.v_dim;
  const int64_t required_passes = (c.kv_len + keys_per_pass - 1) / keys_per_pass;
  const auto pass_count = std::clamp<int64_t>(
      static_cast<int64_t>(kMaxCostNs / estimate_cost_ns(c)), 1, required_passes);
  // If the limit excludes some keys, tests the last blocks, or consecutive blocks chosen by the
  // seed.
  const int64_t first_pass = pass_count == required_passes || c.seed % 3 != 0
                                 ? required_passes - pass_count
                                 : c.seed % required_passes;
  Comparison comparison(backend.get_conventions());
  for (int64_t pass = first_pass; pass < first_pass + pass_count; ++pass) {
    // The last block overlaps the previous one, so that it also has keys_per_pass keys.
    const int64_t end = std::min((pass % required_passes + 1) * keys_per_pass, c.kv_len);
    const Span keys{std::max<int64_t>(0, end - keys_per_pass), end};
    mark_keys(problem, keys);
    const Output output = backend.run_problem(problem);
    // The marker count is chosen so that the worst-case bound resolves each marker.
    comparison.compare_with_reference(
        problem, output, compute_worst_case_reference(problem, output.precision),
        format_string("with V set to 1 or -1 at keys {} to {} and to 0 elsewhere", keys.begin,
                      keys.end - 1));
  }
  return comparison.get_verdict();
}

}  // namespace

extern const Property kKeyWeights = {
    .name = "key-weights",
    .claim = "every visible key has its weight, and no other key has any",
    .domain = "scores=flat,gentle,dominant values=normal bias=none,normal weights=0 codes!=all",
    .check_case = check_key_weights,
    .case_count = 1500,
    .size_distribution = SizeDistribution::kLongRows,
    .detects_any_wrong_output = true};

}  // namespace attncheck
