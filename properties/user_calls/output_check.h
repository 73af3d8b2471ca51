// Judges one output of a call on the user's own tensors.
#pragma once

#include <string>

#include "harness/verdict.h"
#include "spec/conventions.h"
#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck {

// The verdict is a pass if `output` is within the bound and every row was checked. The inputs of
// `problem` must be finite.
Verdict judge_forward_pass(const Problem& problem, const Output& output,
                           const Conventions& conventions);

// Also judges the gradients, if `problem` has a backward pass and `output` has its results.
Verdict judge_output(const Problem& problem, const Output& output, const Conventions& conventions);

// Returns the smallest extension of `declared` under which `output` passes, or "" if there is none.
std::string find_passing_declarations(const Problem& problem, const Output& output,
                                      const Conventions& declared);

}  // namespace attncheck
