#include "engine/workaround.h"

#include <algorithm>

#include "base/strings.h"
#include "generator/generate.h"
#include "spec/solver.h"

namespace attncheck {
namespace {

constexpr int kMaxErrors = 16;
constexpr int kNeighborCount = 24;
constexpr int kMinNeighborCount = 8;
constexpr int kGeneratedCaseCount = 60;
constexpr double kProbeCostNs = 3e5;

// Common kernel limits, least restrictive first.
constexpr const char* kCommonLimits[] = {"q_len<=kv_len",
                                         "q_len=kv_len",
                                         "q_len=1",
                                         "batch=1",
                                         "heads=1",
                                         "with_broadcast_mask=0",
                                         "dtype!=f64",
                                         "dtype=f16,bf16",
                                         "dtype=f16",
                                         "dtype=bf16",
                                         "head_dim%2=0 v_dim%2=0",
                                         "head_dim%8=0 v_dim%8=0",
                                         "head_dim%16=0 v_dim%16=0",
                                         "head_dim<=256 v_dim<=256",
                                         "head_dim<=128 v_dim<=128",
                                         "head_dim=16,32,64,128 v_dim=head_dim",
                                         "head_dim=64,128 v_dim=head_dim",
                                         "kv_len%16=0",
                                         "kv_len%64=0",
                                         "kv_len%128=0",
                                         "q_len%64=0 kv_len%64=0",
                                         "q_len%128=0 kv_len%128=0"};

std::vector<std::string> list_candidates(const Trigger& trigger) {
  std::vector<std::string> candidates(std::begin(kCommonLimits), std::end(kCommonLimits));
  if (trigger.sizes.get_clauses().size() == 1)
    candidates.insert(candidates.begin() + 2, trigger.sizes.make_negation().to_string());
  for (const Clause& clause : trigger.options.get_clauses())
    candidates.insert(candidates.begin(), Constraint(clause).make_negation().to_string());
  // A kernel that refuses one tensor's strides usually refuses those of the other tensors.
  const auto is_on_layout = [](const Clause& clause) {
    return clause.atoms[0].field->name.ends_with("_layout");
  };
  if (std::ranges::any_of(trigger.options.get_clauses(), is_on_layout))
    candidates.insert(candidates.begin(), "with_strides=0 with_inner_strides=0");
  return candidates;
}

struct ObservedError {
  std::vector<TestInvocation> invocations;
  FailureKind kind;
  Trigger trigger;
};

class WorkaroundSearch {
 public:
  WorkaroundSearch(const Property& property, const Constraint& space,
                   const InvocationRunner& run_invocation)
      : property_(property), space_(space), run_invocation_(run_invocation) {}

  // A kernel often has several assertions. Satisfying one exposes the next, and violating an
  // earlier one hides it, so the search backtracks.
  std::string extend_limits(const Constraint& limits, const ObservedError& error) {
    for (const std::string& candidate : list_candidates(error.trigger)) {
      const Constraint extended = limits + Constraint(candidate);
      if (!avoids_error(extended, error)) continue;
      const std::optional<ObservedError> next = find_other_error(extended, error);
      if (is_out_of_budget_) break;
      if (!next) return extended.to_string();
      if (++error_count_ > kMaxErrors) break;
      if (std::string found = extend_limits(extended, *next); !found.empty()) return found;
    }
    return "";
  }

 private:
  // Returns the kind of error or crash that `invocation` causes within `limits`, or kNone.
  FailureKind get_error_kind(const TestInvocation& invocation, const Constraint& limits) {
    const std::optional<Verdict> verdict = run_invocation_(invocation);
    is_out_of_budget_ = is_out_of_budget_ || !verdict;
    if (!verdict || verdict->fatal) return verdict ? verdict->kind : FailureKind();
    // Under --where, a property derives no call outside the limits.
    return verdict->kind.is_error() && limits.is_satisfied_by(verdict->last_call) ? verdict->kind
                                                                                  : FailureKind();
  }

  std::vector<TestInvocation> generate_neighbors(const ObservedError& error,
                                                 const Constraint& limits) {
    const Constraint limited_space = limits + space_;
    std::vector<TestInvocation> neighbors;
    for (int attempt = 0; attempt < kNeighborCount; ++attempt) {
      TestInvocation invocation = error.invocations[attempt % error.invocations.size()];
      for (const char* name : {"batch", "heads", "q_len", "kv_len", "head_dim"}) {
        const Field& size = get_field(name);
        if (attempt >= 2 && rng_.sample_bernoulli(0.6))
          size.set_value(invocation.c, size.get_value(invocation.c) +
                                           rng_.sample_log_uniform(size.name == "batch" ? 2 : 24));
      }
      if (repair_case(invocation.c, limited_space, rng_)) neighbors.push_back(invocation);
    }
    return neighbors;
  }

  bool avoids_error(const Constraint& limits, const ObservedError& error) {
    const std::vector<TestInvocation> neighbors = generate_neighbors(error, limits);
    return neighbors.size() >= kMinNeighborCount &&
           std::ranges::none_of(neighbors, [&](const TestInvocation& invocation) {
             return get_error_kind(invocation, limits) == error.kind || is_out_of_budget_;
           });
  }

  std::optional<ObservedError> find_other_error(const Constraint& limits,
                                                const ObservedError& previous) {
    const Constraint limited_space = limits + space_;
    std::vector<TestInvocation> probes = generate_neighbors(previous, limits);
    for (int ordinal = 0; ordinal < kGeneratedCaseCount; ++ordinal) {
      if (const std::optional<Case> c =
              generate_nth_case(property_, limited_space, 0, ordinal, kProbeCostNs))
        probes.push_back({property_.name, *c});
    }
    for (const TestInvocation& probe : probes) {
      const FailureKind kind = get_error_kind(probe, limits);
      if (kind == FailureType::kNone) continue;
      const FailurePredicate is_failing = [&](const TestInvocation& invocation) {
        return get_error_kind(invocation, limits) == kind;
      };
      const TestInvocation shrunk{probe.property,
                                  shrink_case(probe.c, limited_space, [&](const Case& c) {
                                    return is_failing({probe.property, c});
                                  })};
      return ObservedError{
          {shrunk, probe}, kind, find_trigger(shrunk, limited_space, std::nullopt, is_failing)};
    }
    return std::nullopt;
  }

  const Property& property_;
  const Constraint& space_;
  const InvocationRunner& run_invocation_;
  Rng rng_{0};
  int error_count_ = 0;
  bool is_out_of_budget_ = false;
};

}  // namespace

std::string find_workaround_constraint(const Trigger& trigger,
                                       const std::vector<TestInvocation>& failing,
                                       const FailureKind& kind, TargetType target_type,
                                       const Constraint& space,
                                       const InvocationRunner& run_invocation) {
  return WorkaroundSearch(get_property(failing[0].property, target_type), space, run_invocation)
      .extend_limits({}, {failing, kind, trigger});
}

}  // namespace attncheck
