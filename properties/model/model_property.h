// Functions shared by the model properties.
#pragma once

#include "properties/diagnosis/diagnosis.h"

namespace attncheck {

// Returns a diagram of the expected and actual dependencies of outputs on tokens, and the likely
// cause of any difference.
Diagnosis explain_dependence(const Case& c, Backend& backend);

constexpr Property make_model_property(Property property) {
  property.target_type = TargetType::kModel;
  property.calls_per_case = 4;
  if (!property.explain_failure) property.explain_failure = explain_dependence;
  return property;
}

// Returns whether the model fails property `name` on `c`.
inline bool is_model_failing(const char* name, const Case& c, Backend& backend) {
  return evaluate_property(get_property(name, TargetType::kModel), c, backend).is_failed();
}

}  // namespace attncheck
