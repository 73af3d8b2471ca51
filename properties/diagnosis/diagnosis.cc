#include "properties/diagnosis/diagnosis.h"

#include <algorithm>

#include "base/strings.h"
#include "properties/diagnosis/backward.h"
#include "properties/diagnosis/backward_readout.h"
#include "properties/diagnosis/bug_patterns.h"
#include "properties/diagnosis/declarations.h"
#include "properties/diagnosis/experiments.h"
#include "properties/diagnosis/readout.h"
#include "properties/diagnosis/serving_patterns.h"
#include "spec/encoded_inputs.h"
#include "spec/solver.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr size_t kMaxRecordedCalls = 6;
constexpr int kMaxRetries = 8;
constexpr int kNeighborCount = 20;
constexpr size_t kMinIncorrectResults = 3;
constexpr double kMaxPatternCostNs = 2e7;

bool can_increase_field(const Field& f, const Case& c) {
  if (f.role == Role::kSize) return true;
  return f.role == Role::kOption && f.integral && f.max > 256 && !f.compute_default &&
         !f.is_default(c);
}

// Returns `c` and some slightly larger cases. On a tiny case, many bug patterns match by chance.
std::vector<Case> generate_neighbor_cases(const Case& c, const Backend& backend) {
  std::vector<Case> neighbors = {c};
  Rng rng(c.seed);
  const Constraint space = backend.capabilities.supported + backend.allowed;
  double cost_budget = 8 * kMaxPatternCostNs;
  for (int attempt = 1; attempt <= kNeighborCount; ++attempt) {
    Case neighbor = c;
    neighbor.seed = attempt;
    for (const Field& f : get_fields()) {
      // Only some sizes are increased, because the bug may depend on the values of the others.
      const bool is_length = f.name == "q_len" || f.name == "kv_len";
      if (!can_increase_field(f, c) || !rng.sample_bernoulli(is_length ? 0.65 : 0.3)) continue;
      set_field_and_repair(neighbor, f,
                           f.get_value(neighbor) + rng.sample_integer(1, is_length ? 7 : 2), space,
                           rng, {.max_moves = 4, .prefer_simplest = true});
    }
    cost_budget -= estimate_cost_ns(neighbor);
    if (cost_budget > 0 && estimate_cost_ns(neighbor) < kMaxPatternCostNs &&
        backend.is_allowed(neighbor))
      neighbors.push_back(neighbor);
  }
  return neighbors;
}

struct CallResult {
  Problem problem;
  Output output;
};

std::vector<CallResult> collect_incorrect_results(const std::vector<Problem>& problems,
                                                  Backend& backend) {
  std::vector<CallResult> incorrect_results;
  for (const Problem& problem : problems) {
    if (estimate_cost_ns(problem.c) > kMaxPatternCostNs || !is_finite(problem.k) ||
        !is_finite(problem.v) || !is_finite(problem.q))
      continue;
    try {
      Output output = backend.run_problem(problem);
      if (check_against_oracle(problem, output, backend.get_conventions()) == Status::kFailed)
        incorrect_results.push_back({problem, std::move(output)});
    } catch (const PropertyAbort&) {
      continue;  // The call produced no output to analyze.
    }
  }
  return incorrect_results;
}

// Returns the cause of the first bug pattern that reproduces all `incorrect_results`, or "".
std::string match_patterns(const std::vector<BugPattern>& patterns,
                           const std::vector<CallResult>& incorrect_results,
                           const Conventions& conventions) {
  for (const BugPattern& pattern : patterns) {
    bool has_passed = false;
    const bool is_match = std::ranges::all_of(incorrect_results, [&](const CallResult& result) {
      Problem buggy_problem = result.problem;
      pattern.inject_bug(buggy_problem);
      const Status status = check_against_oracle(buggy_problem, result.output, conventions);
      has_passed = has_passed || status == Status::kPassed;
      return status != Status::kFailed;
    });
    if (is_match && has_passed) return pattern.cause;
  }
  return "";
}

std::string find_bug_pattern(std::vector<CallResult> incorrect_results,
                             const Conventions& conventions) {
  if (incorrect_results.size() < kMinIncorrectResults) return "";
  if (const Case& c = incorrect_results[0].problem.c;
      has_encoded_inputs(c) || c.sparse != Sparse::kNone) {
    std::string cause = match_patterns(list_serving_patterns(), incorrect_results, conventions);
    if (!cause.empty()) return cause;
  }
  for (CallResult& result : incorrect_results) result.problem = decode_inputs(result.problem);
  return match_patterns(list_bug_patterns(), incorrect_results, conventions);
}

std::string find_forward_cause(std::vector<Problem> calls, const std::vector<Case>& neighbors,
                               Backend& backend) {
  for (size_t i = 1; i < neighbors.size(); ++i)
    calls.push_back(backend.build_problem(neighbors[i]));
  return find_bug_pattern(collect_incorrect_results(calls, backend), backend.get_conventions());
}

bool needs_extreme_values(const Property& property, const std::vector<Case>& cases,
                          Backend& backend) {
  return std::ranges::all_of(cases, [&](Case c) {
    const Case extreme = c;
    if (c.scores >= Scores::kRising) c.scores = Scores::kNormal;
    if (c.values >= Values::kLarge) c.values = Values::kNormal;
    if (c.bias >= Bias::kLarge) c.bias = Bias::kNormal;
    c.poison = Poison::kModerate;
    return c != extreme &&
           (!is_in_domain(property, c) || !evaluate_property(property, c, backend).is_failed());
  });
}

WeightMap find_first_incorrect_weights(const std::vector<Problem>& calls, Backend& backend) {
  for (const Problem& call : calls) {
    // Without dropout's mask there are no expected weights.
    if (!is_finite(call.q) || (call.c.dropout > 0 && call.keep.empty())) continue;
    try {
      WeightMap map =
          call.dout.empty() ? read_weights(call, backend) : read_backward_weights(call, backend);
      if (&call != calls.data() && call.dout.empty()) map.call = "in a later call";
      if (!map.expected.empty()) return map;
    } catch (const PropertyAbort&) {
      break;
    }
  }
  return {};
}

}  // namespace

Diagnosis diagnose_failure(const Property& property, const Case& c, Backend& backend) {
  if (property.explain_failure) return property.explain_failure(c, backend);
  // Records the first calls, up to a limit, and the last call before the failure.
  std::vector<Problem> calls;
  const auto heartbeat = backend.on_call;
  backend.on_call = [&](const Problem& problem) {
    if (heartbeat) heartbeat(problem);
    if (calls.size() == (estimate_cost_ns(c) > kMaxPatternCostNs / 20 ? 2 : kMaxRecordedCalls))
      calls.pop_back();
    calls.push_back(problem);
  };
  Verdict verdict = evaluate_property(property, c, backend);
  // A kernel that adds with atomics gives equal bits in some repetitions.
  for (int retry = 0; retry < kMaxRetries && !verdict.is_failed(); ++retry) {
    calls.clear();
    verdict = evaluate_property(property, c, backend);
  }
  backend.on_call = heartbeat;
  if (!verdict.is_failed() || verdict.fatal) return {};
  const bool is_training_step = c.backward || c.dropout > 0;
  if (is_training_step) {
    Case forward = remove_backward_pass(c);
    forward.dropout = 0;
    const Property& base = get_base_property(TargetType::kKernel);
    if (evaluate_property(base, forward, backend).is_failed())
      return diagnose_failure(base, forward, backend);
  } else if (std::string cause = find_layout_cause(c, backend); !cause.empty()) {
    // A kernel that misreads its layout has no meaningful weights, and often raises shape errors.
    return {.cause = std::move(cause)};
  }
  // An error has its own message and produces no output to analyze.
  if (verdict.kind.is_error() || calls.empty()) return {};

  Diagnosis diagnosis{.weights = find_first_incorrect_weights(calls, backend)};
  const std::vector<Case> neighbors = generate_neighbor_cases(c, backend);
  diagnosis.declaration = find_declaration(property, neighbors, backend);
  const bool is_extreme = needs_extreme_values(property, neighbors, backend);
  if (verdict.kind == FailureType::kAppend)
    diagnosis.cause = find_key_rotation_cause(calls, backend);
  // Extreme values saturate the weights, so many bug patterns would match.
  if (!is_extreme && diagnosis.cause.empty()) {
    diagnosis.cause = is_training_step ? find_backward_cause(property, neighbors, backend)
                                       : find_forward_cause(calls, neighbors, backend);
  }
  if (!is_training_step && diagnosis.cause.empty() && diagnosis.declaration.empty() &&
      !has_encoded_inputs(c)) {
    diagnosis.cause = find_overflow_cause(calls.back(), backend);
    if (diagnosis.cause.empty()) diagnosis.cause = find_rescaling_cause(calls.back().c, backend);
  }
  if (parse_declarations(diagnosis.declaration).precision != 0) {
    if (!diagnosis.cause.empty()) diagnosis.declaration.clear();
    if (diagnosis.cause.empty())
      diagnosis.cause = "the kernel works in a lower precision class than it declares";
  }
  diagnosis.is_cause_generic = diagnosis.cause.empty() && is_extreme;
  if (diagnosis.is_cause_generic) diagnosis.cause = kExtremeValuesCause;
  return diagnosis;
}

}  // namespace attncheck
