// Causes that no change of the problem can express. Each is tested with calls designed for it.
#pragma once

#include <string>

#include "harness/backend.h"

namespace attncheck {

// Returns kFailed, kPassed or kVacuous for the comparison of `output` with the oracle.
Status check_against_oracle(const Problem& problem, const Output& output,
                            const Conventions& conventions);
bool is_finite(const Array& array);

// Each returns a cause of the failure on `c` or `problem`, or "".
std::string find_layout_cause(const Case& c, Backend& backend);
std::string find_overflow_cause(const Problem& problem, Backend& backend);
std::string find_rescaling_cause(const Case& c, Backend& backend);

}  // namespace attncheck
