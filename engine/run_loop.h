// The main loop, shared by all invocation sources: counts verdicts and decides when a run ends.
#pragma once

#include <functional>
#include <optional>

#include "base/clock.h"
#include "engine/test_target.h"

namespace attncheck {

struct EvaluatedInvocation {
  TestInvocation invocation;
  Verdict verdict;
  int64_t index = 0;  // in the run
  // Returns the same worker's earlier invocations, oldest first. Null if there are none.
  std::function<std::vector<TestInvocation>()> list_earlier_invocations;
};

// Generates and evaluates invocations: from a plan, inside ledger entries, or with libFuzzer.
class InvocationSource {
 public:
  virtual ~InvocationSource() = default;

  // Submits and collects work, and may block briefly. Returns false if no invocation remains.
  virtual bool advance_invocations(const Deadline& deadline) = 0;
  // Removes the next evaluated invocation, if one is ready.
  virtual std::optional<EvaluatedInvocation> take_result() = 0;
  // Stops submitting invocations, and waits for each running call so that a hang is detected.
  virtual void finish_running_calls() {}
  // Records `failed` as a new finding, or as a duplicate of an earlier one.
  virtual void record_failure(const EvaluatedInvocation& failed) = 0;
};

struct RunLimits {
  double seconds = HUGE_VAL;
  int64_t invocation_count = INT64_MAX;
  int64_t expected_count = 0;  // for the progress display; 0 if it is not known
};

// Counts the verdicts of `source` in `result`. Returns whether `limits.seconds` ended the loop.
bool run_loop(InvocationSource& source, const RunLimits& limits, TestTarget& target,
              BackendResult& result);

}  // namespace attncheck
