// Converts a failure to a finding: shrinks it, confirms it in a new process, and diagnoses it.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "engine/run_loop.h"

namespace attncheck {

struct Failure {
  TestInvocation invocation;
  Verdict verdict;
  int64_t index = 0;                                // in the run
  std::vector<TestInvocation> earlier_invocations;  // on the same worker, oldest first
};

inline Failure make_failure(const EvaluatedInvocation& failed) {
  return {failed.invocation, failed.verdict, failed.index,
          failed.list_earlier_invocations ? failed.list_earlier_invocations()
                                          : std::vector<TestInvocation>()};
}

class FailureMinimizer {
 public:
  explicit FailureMinimizer(TestTarget& target) : target_(target) {}

  // Returns a finding for `failure` without shrinking it.
  Finding make_finding(const Failure& failure) const;
  Finding minimize_failure(const Failure& failure);
  // Whether `failure` reproduces in a new process with no earlier calls.
  bool fails_in_isolation(const Failure& failure);

  // Call this after the target's settings have changed.
  void reload_settings() {
    if (worker_) worker_->set_settings(target_.get_settings());
  }
  bool is_still_failing(const Finding& finding);

  // A narrow property domain limits shrinking. Returns the case of `finding` as a failure of a
  // property that accepts any size, if such a property fails on it.
  std::optional<Failure> reproduce_with_base_property(const Finding& finding);

  // Runs `invocations` as the `replay` command does. Returns a finding if the last one fails.
  std::optional<Finding> replay_invocations(const std::vector<TestInvocation>& invocations,
                                            Worker& worker, Verdict& verdict,
                                            WaitPolicy policy = WaitPolicy::kExtended) const;

 private:
  using Invocations = std::vector<TestInvocation>;

  // Resets the budget, and sets the failure `kind` that subsequent runs must reproduce.
  void reset_budget(const FailureKind& kind);
  bool is_budget_exhausted() const;
  std::unique_ptr<Worker> acquire_worker();
  std::optional<Finding> reproduce_eagerly(const Failure& failure);
  std::optional<TestInvocation> find_failing_minimal_candidate(const TestInvocation& invocation);
  std::optional<Finding> reproduce_failure(const Failure& failure);
  // Returns nullopt once the budget is exhausted.
  std::optional<Verdict> run_within_budget(const Invocations& invocations, bool use_new_worker);
  bool reproduces_failure(const Invocations& invocations, bool use_new_worker);
  bool is_new_failure(const TestInvocation& invocation, const Verdict& verdict) const;
  Invocations shrink_invocations(Invocations invocations, bool use_new_worker);
  Invocations minimize_call_history(Invocations invocations);
  std::optional<Finding> confirm_failure(const Invocations& invocations);

  TestTarget& target_;
  std::unique_ptr<Worker> worker_;
  std::deque<std::unique_ptr<Worker>> standby_workers_;
  int acquired_worker_count_ = 0;
  bool is_eager_ = false;          // workers run without the backend's compiler, except to confirm
  FailureKind kind_;               // of the failure being minimized
  std::optional<Case> last_call_;  // of the last confirmed failure; may be a derived call
  Clock::time_point start_time_;
  double remaining_cost_ns_ = 0;
};

}  // namespace attncheck
