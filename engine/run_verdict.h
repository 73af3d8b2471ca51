// The verdict of a run. Every command and binding takes it from decide_verdict().
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "engine/refusals.h"
#include "properties/property.h"

namespace attncheck {

struct PropertyResult {
  std::string name;
  int64_t passed = 0;
  int64_t failed = 0;
  int64_t unsupported = 0;
  int64_t vacuous = 0;
  int64_t skipped = 0;
  double margin = 0;        // the maximum ratio of error to bound, over the passes
  std::string not_checked;  // why no case was generated or evaluated, if none was
  bool applies = true;      // false if the backend or --where excludes it
  // A case failed inside a ledger entry with a nonempty constraint, with a kind that it states.
  bool has_known_failure = false;

  void record_verdict(const Verdict& verdict);
  int64_t get_evaluated_count() const { return passed + failed; }
  int64_t get_attempted_count() const {
    return get_evaluated_count() + unsupported + vacuous + skipped;
  }
};

// The minimum evaluated case count of each core property, when --time ends the run.
inline constexpr int64_t kMinTimedCases = 10;

// Why a run without a failure stopped before the end of its plan.
enum class StopCause : uint8_t { kNone, kTimeLimit, kSignal };

struct RunEvidence {
  TargetType target_type = TargetType::kKernel;
  std::span<const PropertyResult> properties;
  RefusalSummary refusals;
  bool has_failure = false;  // one that no ledger entry explains
  std::string error;         // that prevented the run from starting or finishing
  StopCause stop_cause = StopCause::kNone;
  bool is_shard = false;       // a shard may have few or no cases of a property
  Constraint inferred_limits;  // from the kernel's own assertions
};

// Each value is the exit status.
enum class RunVerdict : uint8_t { kPass, kFail, kIncomplete };

struct VerdictDecision {
  RunVerdict verdict = RunVerdict::kPass;
  std::string reason;  // why it is incomplete
};

// The prefix of a `reason`, and of `error` in the reports of release 0.1.
inline constexpr const char* kNoEvaluatedCaseReason = "no case was judged";

VerdictDecision decide_verdict(const RunEvidence& evidence);

// "pass", "fail" or "incomplete"
const char* get_verdict_name(RunVerdict verdict);

}  // namespace attncheck
