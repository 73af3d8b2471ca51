// Reads the backward pass's own weights: with a one-hot dout, a column of dv is a row of them.
#pragma once

#include <vector>

#include "spec/problem.h"

namespace attncheck {

// A query row of every key head. `member` is the query head's index in its group.
struct GroupRow {
  int64_t member;
  int64_t query;
};

// Returns up to v_dim different rows: the last one, and others that are often at a tile's edge.
std::vector<GroupRow> sample_group_rows(const Case& c, uint64_t salt);

// Sets dout to 1 in column d of `rows[d]`, wherever that row sees a key, and to 0 elsewhere.
void set_one_hot_gradient(Problem& problem, const std::vector<GroupRow>& rows);

}  // namespace attncheck
