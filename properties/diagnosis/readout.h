// Measures a kernel's attention weights by placing markers in V.
#pragma once

#include "harness/backend.h"
#include "properties/diagnosis/diagnosis.h"

namespace attncheck {

// Returns the weights around the first incorrect one, or an empty map if all weights measured
// within the cost budget are correct. Throws Stop if a backend call fails.
WeightMap read_weights(Problem problem, Backend& backend);

}  // namespace attncheck
