#include "properties/gradient_comparison.h"
#include "properties/property.h"

namespace attncheck {
namespace {

Verdict check_gradients_match(const Case& c, Backend& backend) {
  const Problem problem = backend.build_problem(c);
  GradientComparison comparison(backend.get_conventions());
  comparison.compare_with_oracle(problem, backend.run_problem(problem));
  return comparison.get_verdict();
}

}  // namespace

extern const Property kGradientsMatch = {
    .name = "gradients-match",
    .claim = "each gradient is within its derived bound of the float64 answer",
    .domain = "",
    .check_case = check_gradients_match,
    .tier = Tier::kCore,
    .case_count = 2500,
    .calls_per_case = 2,
    .size_distribution = SizeDistribution::kAllSizes,
    .call_mode = kBackwardMode,
    .detects_any_wrong_output = true};

// The cost of a backward pass leaves gradients-match few cases whose tiles touch no edge.
extern const Property kGradientsManyTiles = {
    .name = "gradients-many-tiles",
    .claim = "the gradients are within their bounds where both lengths span several tiles",
    .domain = "q_len>=130 kv_len>=200 q_len<=600 kv_len<=600",
    .check_case = check_gradients_match,
    .case_count = 120,
    .calls_per_case = 2,
    .call_mode = kBackwardMode};

// Each of the mask's 15 broadcast shapes needs a reduction of its own.
extern const Property kDmaskMatches = {
    .name = "dmask-matches",
    .claim = "the gradient of a broadcast mask is summed over its broadcast axes",
    .domain = "dmask=1 mask_shape!=bhqk kv_len>1 kv_len<=300 q_len<=300 batch>1|heads>1|q_len>1",
    .check_case = check_gradients_match,
    .case_count = 300,
    .calls_per_case = 2,
    .call_mode = kBackwardMode};

}  // namespace attncheck
