// Case templates: the sizes of a case, and the options that are fixed before the others are
// sampled.
#pragma once

#include "generator/stratified_sampler.h"
#include "properties/property.h"
#include "spec/solver.h"

namespace attncheck {

// Bit flags that identify size fields.
enum SizeFlags : uint8_t {
  kBatch = 1,
  kHeads = 2,
  kQueries = 4,
  kKeys = 8,
  kLengths = kQueries | kKeys,
  kHeadSizes = 16 | 32
};

struct CaseTemplate {
  Case c;
  double cost_budget = 0;   // sizes are reduced until the cost is at most this
  int preserved_sizes = 0;  // the SizeFlags under test, which are reduced last
  double option_density = 1;
  PinnedFields fixed_fields;  // options that are not resampled
  // Few keys are masked, and only by flags. Such calls use a kernel's fastest paths, and one
  // incorrect key among many is detectable only in a row with many visible keys.
  bool has_simple_mask = false;
  bool needs_long_row = false;  // options are resampled if they leave only short rows

  template <class Value>
  void fix_field(const char* name, Value value) {
    get_field(name).set_value(c, static_cast<double>(value));
    fixed_fields.set(get_field(name).index);
  }
};

// `size_quantile`, in [0, 1), selects the size class, from the smallest to the largest.
CaseTemplate generate_template(const Property& property, double size_quantile, Rng& rng);

// Returns a template with a few keys and queries, or dozens if `is_medium`.
CaseTemplate generate_small_template(bool is_medium, Rng& rng);

// Returns a template with a real model's shape and lengths that fit `cost_budget`.
CaseTemplate generate_model_template(double cost_budget, StratifiedSampler& sampler, Rng& rng);

}  // namespace attncheck
