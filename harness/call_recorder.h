// Saves a backend's calls as safetensors files. docs/ci.md lists their contents.
#pragma once

#include <string>

#include "harness/backend.h"

namespace attncheck {

// Saves each subsequent call as call-N.safetensors in `output_directory`. Inputs are written before
// the call, so they are available after a crash or a hang.
void record_calls(Backend& backend, const std::string& output_directory);

}  // namespace attncheck
