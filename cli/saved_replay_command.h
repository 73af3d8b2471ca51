// `attncheck replay TARGET FILE`: judges and shrinks a call on the user's own tensors.
#pragma once

#include <string>

#include "cli/options.h"

namespace attncheck {

// Returns whether the argument of `replay` names a file, which need not exist, and not a token.
bool is_saved_call_argument(const std::string& argument);

// Returns the exit status.
int run_saved_replay(const Options& options);

}  // namespace attncheck
