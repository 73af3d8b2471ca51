// The closing lines of a failed check: one command, whose outcome the run has verified.
#pragma once

#include "cli/options.h"
#include "engine/results.h"

namespace attncheck {

// Returns "" if `result` has no confirmed finding.
std::string format_next_step(const BackendResult& result, const Options& options);

}  // namespace attncheck
