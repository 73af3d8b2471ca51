#include "properties/diagnosis/backward.h"

#include <algorithm>
#include <optional>

#include "base/strings.h"
#include "properties/diagnosis/backward_patterns.h"
#include "properties/gradient/weight_readout.h"
#include "properties/gradient_comparison.h"
#include "spec/solver.h"

namespace attncheck {
namespace {

constexpr size_t kMinIncorrectSteps = 3;
constexpr double kMaxStepCostNs = 2e7;

// Returns the last call of `property` on `c` if it fails, since a property may derive its inputs.
std::optional<Problem> find_failing_call(const Property& property, const Case& c,
                                         Backend& backend) {
  if (!is_in_domain(property, c) || estimate_cost_ns(c) > kMaxStepCostNs) return std::nullopt;
  std::optional<Problem> last_call;
  const auto heartbeat = backend.on_call;
  backend.on_call = [&](const Problem& problem) {
    if (heartbeat) heartbeat(problem);
    last_call = problem;
  };
  const bool is_failed = evaluate_property(property, c, backend).is_failed();
  backend.on_call = heartbeat;
  return is_failed ? last_call : std::nullopt;
}

// Throws PropertyAbort if the call or its forward pass fails.
IncorrectStep run_step(const Problem& problem, Backend& backend) {
  IncorrectStep step{.problem = problem, .output = backend.run_problem(problem)};
  Comparison(backend.get_conventions()).compare_with_oracle(problem, step.output);
  step.exact = compute_gradient_reference(problem, step.output.out, step.output.precision);
  step.incorrect_gradients = GradientComparison(backend.get_conventions())
                                 .find_incorrect_gradients(problem, step.output, step.exact);
  return step;
}

// Moves `c` into `constraint` and the domain of `property`, and evaluates the property there.
std::optional<Verdict> evaluate_probe(const char* property_name, Case c,
                                      const std::string& constraint, Backend& backend) {
  const Property& property = get_property(property_name);
  Rng rng(0);
  const Constraint space = backend.capabilities.supported + backend.allowed +
                           make_domain(property) + Constraint(constraint);
  if (!repair_case(c, space, rng, {.prefer_simplest = true})) return std::nullopt;
  return evaluate_property(property, c, backend);
}

// With a Q of zeros, rounding Q or K changes no weight. In these rows the lse is large enough that
// saving it in 16 bits does.
bool has_correct_uniform_weights(const Case& c, Backend& backend) {
  return std::ranges::none_of(std::array{5, 3001, 3061, 3121}, [&](int key_count) {
    const std::optional<Verdict> verdict = evaluate_probe(
        "backward-weights", c,
        format_string("scores=flat bias=none positional=0 kv_len>={}", key_count), backend);
    return verdict && verdict->is_failed();
  });
}

// With a one-hot dout, dP is an element of V, so storing it in the input type is exact.
bool passes_with_exact_dp(const Case& c, Backend& backend) {
  Problem problem = backend.build_problem(c);
  set_one_hot_gradient(problem, sample_group_rows(c, 0));
  try {
    return run_step(problem, backend).incorrect_gradients == 0;
  } catch (const PropertyAbort&) {
    return false;
  }
}

}  // namespace

std::string find_backward_cause(const Property& property, const std::vector<Case>& cases,
                                Backend& backend) {
  std::vector<IncorrectStep> steps;
  for (const Case& c : cases) {
    const std::optional<Problem> call = find_failing_call(property, c, backend);
    if (!call || call->dout.empty()) continue;
    try {
      IncorrectStep step = run_step(*call, backend);
      if (step.incorrect_gradients != 0) steps.push_back(std::move(step));
    } catch (const PropertyAbort&) {
      continue;  // The call produced no gradients to analyze.
    }
  }
  return steps.size() < kMinIncorrectSteps ? "" : find_backward_pattern(steps);
}

bool has_backward_class_error(uint32_t precision_class, const Case& original, Backend& backend) {
  Case c = original;
  c.dropout = 0;
  const auto fails_with = [&](const char* property, const char* constraint, FailureType type) {
    const std::optional<Verdict> verdict = evaluate_probe(property, c, constraint, backend);
    return verdict && verdict->kind == type;
  };
  switch (precision_class) {
    case ATTNCHECK_ROUNDED_DP:
      return passes_with_exact_dp(c, backend);
    case ATTNCHECK_ROUNDED_Q:
      return has_correct_uniform_weights(c, backend) &&
             fails_with("gradients-match",
                        "scores=peaked values=normal grads=qkv q_len>=32 kv_len>=32 real_keys>=16 "
                        "head_dim>=24 softcap=0 with_scale=0 bias=none",
                        FailureType::kGradient);
    case ATTNCHECK_NARROW_ACCUMULATOR:
      return fails_with("gradients-precision", "kv_len>=8192", FailureType::kRmsError) ||
             fails_with("gradients-precision", "q_len>=8192", FailureType::kRmsError);
    default:
      return false;
  }
}

}  // namespace attncheck
