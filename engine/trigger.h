// Generalizes a shrunk case to a constraint: the conditions that appear necessary for its failure.
#pragma once

#include <functional>
#include <optional>

#include "harness/verdict.h"
#include "spec/constraint.h"
#include "spec/token.h"

namespace attncheck {

struct Trigger {
  Constraint options;  // options that shrinking could not disable
  Constraint sizes;    // lower bounds on sizes that shrinking could not reduce
};

using FailurePredicate = std::function<bool(const TestInvocation&)>;

struct PropertySpace {
  std::string property;
  const Constraint* space;
};

// `space` is the search space of `shrunk.property`. `empty_rows` is the property for empty rows.
Trigger find_trigger(const TestInvocation& shrunk, const Constraint& space,
                     const std::optional<PropertySpace>& empty_rows,
                     const FailurePredicate& is_failing);

// Runs an invocation, or returns nullopt if the budget is exhausted.
using InvocationRunner = std::function<std::optional<Verdict>(const TestInvocation&)>;

// Returns clauses such as kv_len%64!=0, for a failure that requires a partial last tile.
Constraint find_tile_conditions(const TestInvocation& failing, const Constraint& space,
                                const InvocationRunner& run_invocation);

// Describes the sizes at which a shrunk failure starts, and a partial tile that it needs, from
// further runs. Returns "" if it needs neither.
std::string describe_onset(const TestInvocation& shrunk, const Constraint& space,
                           const InvocationRunner& run_invocation);

}  // namespace attncheck
