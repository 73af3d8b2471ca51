// Common bugs with descales, latent attention, index lists and rotary embeddings.
#pragma once

#include <string>
#include <vector>

#include "harness/backend.h"
#include "properties/diagnosis/bug_patterns.h"

namespace attncheck {

// Unlike those of list_bug_patterns(), these transform a problem that is not yet decoded.
const std::vector<BugPattern>& list_serving_patterns();

// Runs `problems`, and returns the mistake that explains each wrongly stored key, or "".
std::string find_key_rotation_cause(const std::vector<Problem>& problems, Backend& backend);

}  // namespace attncheck
