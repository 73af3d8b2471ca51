// Formats a failure as the source code of a GoogleTest regression test.
#pragma once

#include "engine/results.h"

namespace attncheck {

std::string format_regression_test(const BackendResult& backend, const Finding& finding);

// Returns a name for `finding` that is a valid identifier and file name, such as no_pad_3fa2c1.
std::string make_finding_identifier(const Finding& finding);

}  // namespace attncheck
