// Measures the weights of a kernel's two passes, through V and through dout.
#pragma once

#include "harness/backend.h"
#include "properties/diagnosis/diagnosis.h"

namespace attncheck {

// Returns the forward pass's weights as `expected` and the backward pass's as `observed`, around
// the first one that the backward pass gets wrong. The map is empty if none is found within the
// cost budget. Throws PropertyAbort if a backend call fails.
WeightMap read_backward_weights(Problem problem, Backend& backend);

}  // namespace attncheck
