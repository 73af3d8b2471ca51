// Case generation and shrinking with RapidCheck.
#pragma once

#include <cmath>
#include <functional>
#include <optional>

#include "harness/capabilities.h"
#include "properties/property.h"

namespace attncheck {

// Returns the constraint for the cases of `property` that are supported, distinct and in `allowed`.
Constraint make_search_space(const Property& property, const BackendCapabilities& capabilities,
                             const Constraint& allowed);

// Returns whether the search space has a case whose derived calls also satisfy `allowed`.
bool has_runnable_case(const Property& property, const BackendCapabilities& capabilities,
                       const Constraint& allowed);

struct Applicability {
  bool applies = true;  // false only if the property is known to have no case
  std::string reason;   // why it gets no case, or "" if it gets some
};

Applicability check_applicability(const Property& property, const BackendCapabilities& capabilities,
                                  const Constraint& where);

// Repeatedly replaces `c` with a simpler case in `space` for which `is_failing` returns true.
Case shrink_case(const Case& c, const Constraint& space,
                 const std::function<bool(const Case&)>& is_failing);

// Returns case number `ordinal` of a run. Any range of ordinals is stratified over the size
// classes.
std::optional<Case> generate_nth_case(const Property& property, const Constraint& space,
                                      uint64_t seed, int64_t ordinal, double cost_limit = HUGE_VAL);

// Like generate_nth_case(), but retries a case whose derived calls are outside `limits`, since it
// would only be skipped.
std::optional<Case> generate_runnable_case(const Property& property, const Constraint& space,
                                           const CallLimits& limits, uint64_t seed, int64_t ordinal,
                                           double cost_limit = HUGE_VAL);

}  // namespace attncheck
