// The reference output in float64, with an error bound for each element.
#pragma once

#include <cstdint>
#include <functional>

#include "spec/problem.h"

namespace attncheck {

// All arrays are float64.
struct Reference {
  Array out;        // [batch, heads, q_len, v_dim]
  Array bound;      // maximum absolute error of a correct kernel's `out`
  Array lse;        // [batch, heads, q_len, 1]
  Array lse_bound;  // maximum absolute error of `lse`
  Array visible;    // [batch, heads, q_len, 1]: the number of visible keys
  // The lower limit to which tighten_long_rows() may reduce `bound`. It is empty if no row is long.
  Array min_bound;
};

// Selects query rows [b, h, i]. An empty one selects all.
using RowFilter = std::function<bool(int64_t b, int64_t h, int64_t i)>;

// `precision` holds the precision classes of the C header. Memory is linear in the lengths.
// V must be finite at every slot from a sequence's first visible key to its last.
Reference compute_reference(const Problem& problem, uint32_t precision = 0);

// compute_reference() in two steps, for callers that need the expensive second step on few rows.
Reference compute_worst_case_reference(const Problem& problem, uint32_t precision = 0);
// Reduces the selected rows' bounds to the long-row bound where that is smaller.
void tighten_long_rows(const Problem& problem, uint32_t precision, const RowFilter& filter,
                       Reference& exact);

// Returns the attention weights in `out`, by solving `problem` with the identity matrix as V.
Reference compute_reference_weights(const Problem& problem, uint32_t precision = 0);

}  // namespace attncheck
