// Records a backend's findings, and groups failures that have the same cause.
#pragma once

#include "engine/minimizer.h"

namespace attncheck {

class FailureTracker {
 public:
  FailureTracker(TestTarget& target, BackendResult& result)
      : target_(target), result_(result), minimizer_(target) {}

  // After one confirmed hang the run fails, so later calls use the nominal timeout.
  WaitPolicy get_wait_policy() const;
  // Reruns an invocation whose worker was killed, and returns the verdict to record instead.
  Verdict rerun_killed_invocation(const TestInvocation& invocation);

  // Counts the failure as a duplicate of a matching earlier finding. Returns false if none matches.
  bool deduplicate_failure(const TestInvocation& invocation, const Verdict& verdict,
                           int64_t index = 0);
  // Minimizes `failure` into a new finding, unless it duplicates one that depends on earlier calls.
  void minimize_failure(const Failure& failure);
  // Like minimize_failure(). If a convention or a dtype limit explains the finding, also adds that
  // to the target's settings, and returns true.
  bool minimize_and_assume(const Failure& failure);

  // Whether `c` satisfies the trigger of an earlier crash or hang, which forces a worker restart.
  bool is_likely_fatal(const Case& c) const;

 private:
  // Returns whether a finding was added.
  bool add_minimized_findings(const Failure& failure);
  bool assume_last_group();
  // `declaration` is empty for a dtype limit, which explains only members of `group`.
  bool is_explained_by_assumption(const Finding& finding, const std::string& declaration,
                                  int64_t group);
  void announce_last_group(size_t earlier_count);
  // Records `failure` unminimized, for a run that ends during its minimization.
  void record_unminimized_failure(const Failure& failure);
  // Reproduces `finding` as an incorrect output, which shrinks further and groups more reliably.
  std::optional<Finding> minimize_with_base_property(const Finding& finding);

  TestTarget& target_;
  BackendResult& result_;
  FailureMinimizer minimizer_;
  std::vector<Constraint> fatal_triggers_;
  int minimization_count_ = 0;
};

// Returns the earlier finding that the failure duplicates, or null.
Finding* find_matching_finding(std::vector<Finding>& findings, const TestInvocation& invocation,
                               const FailureKind& kind);

// Appends `finding`, in the group of an earlier finding that appears to have the same cause.
void add_finding(std::vector<Finding>& findings, Finding finding);

// Whether to check if the case of `finding` also fails a more general property.
bool needs_base_reproduction(std::span<const Finding> earlier, const Finding& finding);

}  // namespace attncheck
