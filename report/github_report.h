// Annotations and the job summary for GitHub Actions.
#pragma once

#include "engine/results.h"

namespace attncheck {

// Returns workflow commands to print to standard output.
std::string format_github_annotations(const Report& report);

// Returns the text to append to $GITHUB_STEP_SUMMARY.
std::string format_github_summary(const Report& report);

}  // namespace attncheck
