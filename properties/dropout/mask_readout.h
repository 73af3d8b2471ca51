// Reads which weights a kernel drops, through its outputs alone.
#pragma once

#include <vector>

#include "harness/backend.h"

namespace attncheck {

// A kernel may round its keep probability to a multiple of this.
inline constexpr double kKeepRateStep = 1.0 / 256;

struct DropoutMask {
  Array keep;              // boolean [batch, heads, q_len, kv_len]
  Array visible;           // the same, for the weights that `keep` describes
  double mean_factor = 0;  // by which kept weights were multiplied, or 0 if none was kept
};

// Returns `problem` with equal scores, so that no weight underflows.
Problem make_uniform_problem(Problem problem);

// Returns the masks of `call_count` consecutive forward passes after the generator is seeded. Skips
// the property if the seed does not determine them.
std::vector<DropoutMask> read_dropout_masks(const Problem& problem, Backend& backend,
                                            int32_t call_count = 1);

}  // namespace attncheck
