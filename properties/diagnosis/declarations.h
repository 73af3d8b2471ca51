// Finds the convention or precision class that a failing kernel follows without declaring it.
#pragma once

#include <string>
#include <vector>

#include "properties/property.h"

namespace attncheck {

// Returns a declaration under which `cases` pass, or "" if there is none. `cases` holds the failing
// case, then its neighbors. The result is the exact text that was tested, to be appended to the
// backend's declarations.
std::string find_declaration(const Property& property, const std::vector<Case>& cases,
                             Backend& backend);

}  // namespace attncheck
