// The arguments of docs/serving.md in user-supplied tensors.
#pragma once

#include "attncheck/backend.h"
#include "spec/problem.h"

namespace attncheck {

// Throws InputError if one of those arguments does not fit the others. `call` is otherwise valid.
void require_valid_serving_inputs(const attncheck_call& call);

// Hides the keys outside the call's indices, block mask or tree mask, if it has one.
void apply_sparse_pattern(const attncheck_call& call, Mask& mask);

// `problem` holds the call's q, k and v. Appends the new rows, and replaces the inputs with their
// dequantized and rotated values, as decode_inputs() does.
void decode_serving_inputs(const attncheck_call& call, Problem& problem);

}  // namespace attncheck
