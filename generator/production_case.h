// Generates one case with the heads of a real model, as large as a cost budget allows.
#pragma once

#include <optional>

#include "spec/solver.h"

namespace attncheck {

enum class ProductionPhase : uint8_t {
  kPrefill,
  kChunkedPrefill,
  kDecode,
  kSpeculativeDecode,
  kCross
};

ProductionPhase classify_phase(const Case& c);

struct ProductionBudget {
  double cost_ns = 0;
  bool is_gpu = false;
  bool is_backward = false;

  // Returns the cost of the symmetric case `c` on this kind of device, or infinity if it exceeds
  // the memory limit.
  double estimate_device_cost_ns(const Case& c) const;
};

// Returns a case in `space` with a model's heads, `phase` if possible, a dtype and one of the usual
// masks, and no other option. It exceeds `budget` only if `space` requires that.
std::optional<Case> generate_production_shape(const Constraint& space, ProductionPhase phase,
                                              ProductionBudget budget, Rng& rng);

// Adds layouts and a few other options to the result of generate_production_shape().
Case add_production_options(const Case& shape, const Constraint& space, Rng& rng);

}  // namespace attncheck
