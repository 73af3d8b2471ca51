// Common bug patterns. Each transforms a problem into the one that a kernel with the bug computes.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "spec/problem.h"

namespace attncheck {

inline constexpr const char* kFloat32ArithmeticCause = "float64 inputs get float32 arithmetic";

struct BugPattern {
  std::string cause;
  std::function<void(Problem&)> inject_bug;
};

// Returns the patterns in order of decreasing likelihood.
const std::vector<BugPattern>& list_bug_patterns();

}  // namespace attncheck
