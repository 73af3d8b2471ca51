// Runs a few generated cases for each core property. The fuzzer is coverage-guided, so a short run
// could otherwise evaluate no case of such a property.
#pragma once

#include "fuzz/driver/findings.h"

namespace attncheck {

void check_core_properties(TestTarget& target, FuzzFindings& findings, BackendResult& result);

}  // namespace attncheck
