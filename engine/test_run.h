// Checks one backend. Bad input and interruptions are recorded in the result, not thrown.
#pragma once

#include "engine/test_target.h"

namespace attncheck {

struct RunRequest {
  std::string backend;  // its name in reports
  const RunConfig& config;
  Executor& executor;
  RunListener& listener;
  std::vector<KnownFailure> known;  // the ledger's entries for `backend`
};

// Checks the ledger's entries, and then runs the planned invocations.
BackendResult run_tests(const RunRequest& request);

// Runs the `invocations` of one token in one worker, and diagnoses a failure of the last.
BackendResult replay_invocations(const RunRequest& request,
                                 const std::vector<TestInvocation>& invocations);

// Runs `search`, records its errors in `result`, and then calls `result.finish_counting()`.
void run_search(TestTarget& target, BackendResult& result, const std::function<void()>& search);

// Loads the backend and, if it can run, calls `check` with it and its initial result.
BackendResult run_with_target(const RunRequest& request,
                              const std::function<void(TestTarget&, BackendResult&)>& check);

}  // namespace attncheck
