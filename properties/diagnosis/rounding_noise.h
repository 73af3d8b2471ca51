// Distinguishes the rounding noise of a precision class from a bug that stays within its bound.
#pragma once

#include <cstdint>

#include "oracles/oracle.h"

namespace attncheck {

// Returns whether the errors of `out` are no larger than those that the classes in `precision`
// typically cause on `problem`. Simulates all classes except narrow_accumulator.
bool is_rounding_noise(const Problem& problem, const Array& out, const Reference& exact,
                       uint32_t precision);

}  // namespace attncheck
