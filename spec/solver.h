// Modifies a case minimally to satisfy a constraint, so that no rejection sampling is needed.
#pragma once

#include <bitset>

#include "spec/constraint.h"

namespace attncheck {

// Fields that repair_case() must not modify, by Field::index.
using PinnedFields = std::bitset<kMaxFields>;

struct RepairOptions {
  PinnedFields pinned;
  int max_moves = 64;
  bool prefer_simplest = false;  // select the move with the lowest complexity, not a random one
};

// Repairs one violated clause at a time, like WalkSAT. Returns whether `c` satisfies `constraint`.
bool repair_case(Case& c, const Constraint& constraint, Rng& rng,
                 const RepairOptions& options = {});

// Sets `field` to `value` and repairs the other unpinned fields. On failure, `c` is unchanged.
bool set_field_and_repair(Case& c, const Field& field, double value, const Constraint& constraint,
                          Rng& rng, RepairOptions options = {});

// Returns the metric that shrinking minimizes. It increases with each size and each enabled option.
double compute_complexity(const Case& c);

}  // namespace attncheck
