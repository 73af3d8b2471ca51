// Renders the expected and actual masks, and finds a bug pattern that reproduces the actual one.
#pragma once

#include "properties/diagnosis/diagnosis.h"

namespace attncheck {

// Diagnoses a failure of a visibility property. If `c` passes, only `picture` is set.
Diagnosis explain_visibility(const Case& c, Backend& backend);

// Returns the cause of a shape, polarity or fill failure, which needs no diagram; otherwise "".
std::string get_failure_cause(const Verdict& verdict);

}  // namespace attncheck
