// The parts of make_problem() for quantized inputs, latent attention and rotary embeddings.
#pragma once

#include "spec/problem.h"

namespace attncheck {

// Limits on the descales of V in generated problems.
inline constexpr double kMinValueDescale = 0x1p-7;
inline constexpr double kMaxValueDescale = 0x1p9;

// Zeroes all but `count` evenly spaced elements of each row of q and qv.
void sparsify_queries(Problem& problem, int64_t count, bool keeps_first_column);

// Swaps the first and last columns of q and k. A constructed score is in the first, which V would
// override and which every rotary embedding rotates.
void move_first_column_to_end(Problem& problem);

void add_rotary_tables(Problem& problem);

// Chooses descales for the tensors that have a format, and replaces their values with codes. The
// other arguments are upper limits on the magnitudes of the elements.
void quantize_inputs(Problem& problem, double q_limit, double k_limit, double v_limit);

}  // namespace attncheck
