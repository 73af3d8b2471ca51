// Measures weights through V. If V is zero except for a few marked keys per column, each output is
// a short sum of the kernel's weights, so one incorrect key among thousands causes a large error.
#pragma once

#include <cstdint>

#include "spec/problem.h"

namespace attncheck {

// Returns the maximum number of markers per column at which one key's weight exceeds the bound.
int64_t compute_markers_per_column(const Case& c, uint32_t precision);

// Replaces V, so that column d of the output is the weight of key `keys.begin + d`.
void set_one_hot_values(Problem& problem, Span keys);

// Replaces V. Each block of v_dim keys in `keys` gets one marker per column, in a rotated order.
// Markers have random signs, which keeps the sums and their rounding errors small.
void mark_keys(Problem& problem, Span keys);

}  // namespace attncheck
