// Parts of a problem, selected along any of its axes.
#pragma once

#include <cstdint>
#include <vector>

#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck {

using Indices = std::vector<int64_t>;

Indices list_indices(Span span);

// The indices that are kept along each axis. Each list is ascending and not empty.
struct Selection {
  // Selects everything.
  explicit Selection(const Case& c);

  Indices sequences;
  Indices kv_heads;
  Indices group_members;  // the query heads of each key head
  Indices queries;
  Indices keys;
  Indices columns;  // of Q and K
  Indices v_columns;

  Indices list_query_heads(int64_t group) const;
};

// The rules of the mask apply to the new indices, and the scale is unchanged.
Problem select_problem(const Problem& original, const Selection& selection);

// `c` is the case of the problem that `output` belongs to.
Output select_output(const Output& output, const Case& c, const Selection& selection);

// Sets the alignment. Returns false if that changes the position of some query.
bool set_alignment(Problem& problem, bool is_bottom_right);

}  // namespace attncheck
