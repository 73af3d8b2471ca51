// Generates adversarial cases that satisfy a constraint: first a template, then its options.
#pragma once

#include <cmath>
#include <optional>

#include "generator/case_template.h"
#include "properties/property.h"
#include "spec/solver.h"

namespace attncheck {

// `size_quantile`, in [0, 1), selects the size class, so that a caller can stratify cases over all
// classes. Returns nullopt if no case in `space` was found.
std::optional<Case> generate_case(const Property& property, const Constraint& space,
                                  double size_quantile, Rng& rng, double cost_limit = HUGE_VAL);

// Three steps of generate_case(). The first samples `c.variant` uniformly from the backend's
// kernels.
void choose_variant(Case& c, const Constraint& space, Rng& rng);
// Moves `c` into `space`. Returns false, and leaves `c` unchanged, if it cannot.
bool repair_with_retries(Case& c, const Constraint& space, Rng& rng);
// Enables options one at a time. Each is then pinned, so later repairs cannot change it.
void add_options(CaseTemplate& case_template, double cost_limit, const Constraint& space, Rng& rng);

// Reduces the sizes outside `preserved_fields` until the cost is at most `cost_limit`, if possible.
void reduce_cost(Case& c, double cost_limit, const PinnedFields& preserved_fields,
                 const Constraint& space, Rng& rng);

// Returns a case in `space`, or nullopt if `max_attempts` attempts find none.
std::optional<Case> find_case(const Constraint& space, int max_attempts = 300);

enum class Satisfiability : uint8_t { kSatisfied, kUnsatisfiable, kUnknown };

// Looks for a proof that `space` has no case, and then for a case.
Satisfiability check_satisfiability(const Constraint& space);

}  // namespace attncheck
