#include "fuzz/driver/core_cases.h"

#include <utility>

#include "engine/plan.h"
#include "generator/generate.h"

namespace attncheck {
namespace {

constexpr int64_t kMaxAttemptsPerProperty = 4 * kMinTimedCases;
constexpr double kMaxCaseCostNs = 1e6;

class CoreCaseSource : public InvocationSource {
 public:
  CoreCaseSource(TestTarget& target, FuzzFindings& findings, BackendResult& result)
      : target_(target),
        findings_(findings),
        result_(result),
        properties_(select_properties(target.config, target.get_type())) {}

  bool advance_invocations(const Deadline& /*deadline*/) override {
    if (attempt_count_ >= kMaxAttemptsPerProperty * std::ssize(properties_)) return false;
    const int64_t ordinal = attempt_count_ / std::ssize(properties_);
    const Property& next_property = *properties_[attempt_count_++ % properties_.size()];
    const PropertyResult& counts = result_.get_property_result(next_property.name);
    if (next_property.tier != Tier::kCore || !counts.not_checked.empty() ||
        counts.get_evaluated_count() >= kMinTimedCases)
      return true;
    const std::optional<Case> c = generate_nth_case(
        next_property,
        target_.get_search_space(next_property.name) + findings_.get_safe_constraint(),
        target_.config.seed, ordinal, kMaxCaseCostNs);
    if (c) evaluate_invocation({next_property.name, *c});
    return true;
  }

  std::optional<EvaluatedInvocation> take_result() override {
    return std::exchange(evaluated_, {});
  }
  void record_failure(const EvaluatedInvocation& failed) override {
    findings_.record_failure(make_failure(failed));
  }

 private:
  void evaluate_invocation(const TestInvocation& invocation) {
    if (!worker_ || worker_->needs_restart()) {
      worker_ = target_.acquire_worker();
      earlier_invocations_.clear();
    }
    evaluated_ = {invocation,
                  findings_.resolve_verdict(invocation, worker_->run_invocation(invocation)), 0,
                  [earlier = earlier_invocations_] { return earlier; }};
    earlier_invocations_.push_back(invocation);
  }

  TestTarget& target_;
  FuzzFindings& findings_;
  BackendResult& result_;
  std::vector<const Property*> properties_;
  int64_t attempt_count_ = 0;
  std::unique_ptr<Worker> worker_;
  std::vector<TestInvocation> earlier_invocations_;
  std::optional<EvaluatedInvocation> evaluated_;
};

}  // namespace

void check_core_properties(TestTarget& target, FuzzFindings& findings, BackendResult& result) {
  CoreCaseSource source(target, findings, result);
  run_loop(source, {.seconds = target.config.get_time_limit() / 2}, target, result);
}

}  // namespace attncheck
