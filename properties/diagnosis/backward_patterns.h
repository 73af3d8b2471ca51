// Common bugs of a backward pass, and the search for one that reproduces a kernel's gradients.
#pragma once

#include <string>
#include <vector>

#include "oracles/gradient_oracle.h"

namespace attncheck {

struct IncorrectStep {
  Problem problem;
  Output output;
  GradientReference exact;
  uint32_t incorrect_gradients = 0;  // bits of attncheck_call::gradients
};

// Returns a bug that reproduces every incorrect gradient of `steps`, or "".
std::string find_backward_pattern(const std::vector<IncorrectStep>& steps);

}  // namespace attncheck
