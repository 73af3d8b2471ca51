// Finds the failure conditions of a ledger entry's token that its constraint does not state.
#pragma once

#include "engine/known/ledger.h"
#include "engine/trigger.h"
#include "harness/capabilities.h"

namespace attncheck {

// Returns the conditions that are necessary for the token to fail within the entry's constraint. A
// failure that satisfies the constraint but not these conditions has a different cause.
Constraint find_entry_trigger(const KnownFailure& entry, const BackendCapabilities& capabilities,
                              const InvocationRunner& run_invocation);

}  // namespace attncheck
