// Converts fuzzer failures to findings, stores them, and excludes crashing cases from the search.
#pragma once

#include "engine/failure_tracker.h"
#include "fuzz/driver/corpus.h"

namespace attncheck {

class FuzzFindings {
 public:
  // `fuzzed_target` runs the fuzzed cases. `uninstrumented_target` is the build that `check` runs.
  FuzzFindings(TestTarget& fuzzed_target, TestTarget& uninstrumented_target, const Corpus& corpus,
               BackendResult& result);

  // Replays the ledger's tokens and the findings that earlier runs stored in the corpus.
  void replay_stored_findings();
  void record_failure(const Failure& failure);
  // Returns `verdict`, or the verdict of a rerun of `invocation` if its worker was killed.
  Verdict resolve_verdict(const TestInvocation& invocation, const Verdict& verdict) {
    return verdict.was_killed ? fuzzed_tracker_.rerun_killed_invocation(invocation) : verdict;
  }

  // Excludes cases with exactly the sizes of `c` from generation.
  void exclude_shape(const Case& c);
  // Returns the constraint that excludes cases expected to crash or hang a process.
  const Constraint& get_safe_constraint() const { return safe_constraint_; }

 private:
  void replay_stored_findings(const TokenFile& file);
  Finding* find_earlier_crash(const Failure& failure);

  TestTarget& fuzzed_target_;
  TestTarget& uninstrumented_target_;
  const Corpus& corpus_;
  BackendResult& result_;
  FailureTracker fuzzed_tracker_;
  FailureTracker uninstrumented_tracker_;
  Constraint safe_constraint_;
};

}  // namespace attncheck
