// Describes the abnormal termination of a child process.
#pragma once

#include <optional>
#include <string>

#include "base/process.h"
#include "harness/verdict.h"

namespace attncheck {

// Returns the start of a sanitizer report in `output`, or otherwise its last lines.
std::string extract_crash_output(const std::string& output);

// `status` is empty if the process closed its connection and still runs.
Verdict make_crash_verdict(const std::optional<ExitStatus>& status, const std::string& output);

}  // namespace attncheck
