// Proves that no case satisfies a constraint, which a search for cases cannot do.
#pragma once

#include "spec/constraint.h"

namespace attncheck {

// Returns false if a case exists, and also if no proof is found within a fixed budget.
bool is_provably_unsatisfiable(const Constraint& constraint);

// Clauses that follow from `constraint` and force options on. A local search can miss such options.
Constraint find_implied_clauses(const Constraint& constraint);

// The clauses that the prover assumes, from each derived field's `definition` and `invariant`.
const Constraint& get_derived_field_axioms();

}  // namespace attncheck
