// Builds a Problem and an Output from user-supplied tensors.
#pragma once

#include <cstdint>
#include <string>

#include "attncheck/backend.h"
#include "spec/conventions.h"
#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck {

// Copies `tensor`, converting to `dtype` through float64, which represents every dtype exactly.
Array copy_to_array(const attncheck_tensor& tensor, uint32_t dtype);

// Returns the layout that is closest to the strides of `tensor`.
Layout classify_layout(const attncheck_tensor& tensor);

// call.mask and `bias` are combined, and either may be absent. Of call.out, only the dtype is read.
// The Case describes the form of `call`, so that the problem can be passed to a backend. Throws if
// the shapes, lengths, offsets or page numbers are inconsistent.
Problem make_problem_from_call(const attncheck_call& call, const attncheck_tensor& bias,
                               const Conventions& conventions);

// Copies the results that `call` has. `problem` was made from `call`.
Output make_output_from_call(const attncheck_call& call, const Problem& problem);

// The oracles require finite inputs, except at pads. Returns a message that names the first element
// that is not finite, or "" if there is none.
std::string find_non_finite_input(const Problem& problem);

}  // namespace attncheck
