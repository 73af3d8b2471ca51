// The baseline in FlashAttention's and PyTorch's tests: unfused attention in the input dtype. Each
// operation accumulates in float32 or wider, and rounds its result.
#pragma once

#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck::bench {

// Both functions return float64 arrays. The gradients are those of autograd, and are computed if
// `problem` has a dout. Results are rounded to the input dtype, and others to `intermediate_dtype`.
Output compute_plain_attention(const Problem& problem, Dtype intermediate_dtype);
Array round_array_to_dtype(Dtype dtype, const Array& values);

}  // namespace attncheck::bench
