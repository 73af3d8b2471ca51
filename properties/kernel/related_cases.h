// Cases that resemble another, to detect stale cached plans and stale scratch memory.
#pragma once

#include <vector>

#include "harness/backend.h"

namespace attncheck {

struct RelatedCase {
  Case c;
  const char* context;  // how it differs, for messages
};

// Each case differs from the one before it in its values and at most one parameter.
std::vector<RelatedCase> list_related_cases(const Case& c, const Backend& backend);

}  // namespace attncheck
