// The properties that a worker evaluates on the file Backend::saved_call_path. Their Case only has
// to be that of the file's problem. They are not in the registry, since they generate no cases.
#pragma once

#include <string_view>

#include "properties/property.h"

namespace attncheck {

// Both judge the call. The diagnosis of the first finds a cause from the output, which needs a call
// that is not tiny. That of the second measures the kernel's weights.
inline constexpr const char* kSavedOutputProperty = "saved-output";
inline constexpr const char* kSavedWeightsProperty = "saved-weights";

// Returns null for any other name.
const Property* find_saved_call_property(std::string_view name);

}  // namespace attncheck
