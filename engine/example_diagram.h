// Renders the mask of a passing mask builder or model, so that its author can verify the intent.
#pragma once

#include <string>

#include "engine/test_target.h"

namespace attncheck {

// Returns the diagram of one small case, or "" if `target` is a kernel.
std::string render_example_diagram(TestTarget& target);

}  // namespace attncheck
