// Finds a --where that avoids a backend's errors.
#pragma once

#include <string>
#include <vector>

#include "engine/trigger.h"
#include "harness/target_type.h"

namespace attncheck {

// `failing` holds invocations that raise the error `kind`, and `trigger` is that of the first.
// Returns a constraint under which no probe raised an error, or "" if no common limit gives one.
std::string find_workaround_constraint(const Trigger& trigger,
                                       const std::vector<TestInvocation>& failing,
                                       const FailureKind& kind, TargetType target_type,
                                       const Constraint& space,
                                       const InvocationRunner& run_invocation);

}  // namespace attncheck
