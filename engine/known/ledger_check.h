// Checks that each ledger entry still matches the failure that it records.
#pragma once

#include "engine/test_target.h"

namespace attncheck {

// Runs each entry's token, and cases inside its constraint. A failure that no entry explains
// becomes a new finding. A pass inside an entry is not counted. Returns the seconds of --time used.
double check_known_failures(TestTarget& target, BackendResult& result);

}  // namespace attncheck
