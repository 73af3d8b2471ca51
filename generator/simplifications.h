// Candidate edits that simplify a case during shrinking.
#pragma once

#include <optional>
#include <vector>

#include "spec/constraint.h"

namespace attncheck {

struct FieldAssignment {
  const Field* field;
  double value;
};
using Edit = std::vector<FieldAssignment>;

// Returns the stored fields of `c` that have non-default values, excluding the seed.
std::vector<const Field*> list_non_default_fields(const Case& c);

// Returns candidate edits of `c`, largest reduction first.
std::vector<Edit> list_simplifications(const Case& c);

// Returns the minimal cases in `space` that keep at most two non-default fields of `c`, or its
// sizes and one option, in order of increasing complexity.
std::vector<Case> generate_minimal_candidates(const Case& c, const Constraint& space);

// Applies `edit` to `c` and repairs the other fields. Returns nullopt unless the result is in
// `space` and simpler than `c`.
std::optional<Case> apply_edit(const Edit& edit, const Case& c, const Constraint& space);

}  // namespace attncheck
