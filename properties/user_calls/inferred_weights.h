// Infers a kernel's weights around one wrong row, where they cannot be measured with further calls.
#pragma once

#include <cstdint>

#include "properties/diagnosis/diagnosis.h"
#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck {

// Returns the weights of `problem` and of `buggy`, the problem that the kernel solved instead,
// around the key at which row [b, h, i] differs most. The map is empty if they are equal.
WeightMap compare_problem_weights(const Problem& problem, const Problem& buggy, int64_t b,
                                  int64_t h, int64_t i);

// Returns the weights of row [b, h, i] if one wrong weight and a common factor on the others
// explain its output. Otherwise the map is empty.
WeightMap fit_one_wrong_weight(const Problem& problem, const Output& output, int64_t b, int64_t h,
                               int64_t i);

}  // namespace attncheck
