// Slices of a problem.
#pragma once

#include <vector>

#include "spec/problem.h"

namespace attncheck {

// Returns a problem with `sequences`, in that order, restricted to the ranges `queries` and `keys`.
Problem slice_problem(const Problem& original, const std::vector<int64_t>& sequences, Span queries,
                      Span keys);

// 0, 1, ... up to the batch size.
std::vector<int64_t> list_all_sequences(const Problem& problem);

// Updates the Case's padding and mask shape after the sequences' extents have changed.
void update_case_from_mask(Problem& problem);

}  // namespace attncheck
