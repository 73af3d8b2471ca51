// Diagnoses the failure of a training step whose forward pass is correct.
#pragma once

#include <string>
#include <vector>

#include "harness/backend.h"
#include "properties/property.h"

namespace attncheck {

// Returns a bug of the backward pass that reproduces the failures of `property` on `cases`, or "".
std::string find_backward_cause(const Property& property, const std::vector<Case>& cases,
                                Backend& backend);

// Returns whether the backward pass has the typical error of `precision_class`, which is not
// declared. A wider bound would also admit other bugs, so passing under it is not enough.
bool has_backward_class_error(uint32_t precision_class, const Case& c, Backend& backend);

}  // namespace attncheck
