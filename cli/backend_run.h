// Runs an engine command on one backend, configured by the command-line options.
#pragma once

#include "cli/options.h"
#include "engine/test_run.h"
#include "engine/workers/process_executor.h"

namespace attncheck {

using BackendCommand = std::function<BackendResult(const RunRequest&, const ProcessExecutor&)>;

// Calls `command` with the backend's executor, its entries of `ledger` and a progress display. An
// InputError is caught and stored in the result's `error`.
BackendResult run_on_backend(const std::string& backend, const Options& options,
                             const std::vector<KnownFailure>& ledger,
                             const BackendCommand& command);

// Runs the planned cases on the backend.
BackendResult check_backend(const std::string& name, const Options& options,
                            const std::vector<KnownFailure>& ledger);

// Prints the report of a run that showed its findings on standard error.
void print_backend_result(const BackendResult& result, const Report& report,
                          const Options& options);

}  // namespace attncheck
