// The reference gradients in float64, with an error bound for each element.
#pragma once

#include <cstdint>

#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck {

// `value` and `bound` have the gradients that the case asks for, and no other array.
struct GradientReference {
  Output value;
  // It is 0 where no gradient flows, and infinite where a correct kernel may overflow.
  Output bound;
  // [batch, heads, q_len, 1]: a row's largest weight, or 1 if no gradient flows through the row.
  Array max_weight;
};

// `kernel_out` is the float64 output of the kernel's forward pass, from which the backward pass may
// compute `delta`. `precision` holds the precision classes of the C header. Memory is linear in the
// lengths, apart from the mask's gradient. K and V must be finite at every slot from a sequence's
// first visible key to its last, and Q and dout in every row.
GradientReference compute_gradient_reference(const Problem& problem, const Array& kernel_out,
                                             uint32_t precision = 0);

}  // namespace attncheck
