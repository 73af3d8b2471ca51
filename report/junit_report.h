// JUnit XML: a suite for each backend, and a test for each property and ledger entry.
#pragma once

#include "engine/results.h"

namespace attncheck {

std::string format_junit_report(const Report& report);

}  // namespace attncheck
