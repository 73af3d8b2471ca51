// Other suites' test protocols, reimplemented from their descriptions. No code is copied from them.
#pragma once

#include <string>

#include "base/hash.h"
#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck::bench {

struct Protocol {
  const char* name;
  // May return an inconsistent case, in which event the caller retries.
  Case (*generate_case)(Rng&);
  // Returns one random element of Q, K, V or dout.
  double (*sample_element)(Rng&);
  // Optional. Applies suite-specific changes that a Case cannot express.
  void (*finalize_problem)(Problem&, Rng&) = nullptr;
  // `actual` and `expected` are float64.
  bool (*is_within_tolerance)(const Problem&, const Array& actual, const Array& expected);
  // Required if the cases have a backward pass.
  bool (*are_gradients_within_tolerance)(const Problem&, const Output& actual,
                                         const Output& expected) = nullptr;
  // Optional. `fraction` is the share of visible weights that the forward pass dropped.
  bool (*is_drop_fraction_accepted)(const Case&, double fraction) = nullptr;
  bool compares_errors = false;     // The tolerance scales with plain attention's error.
  bool has_nan_redzones = false;    // Unused memory holds NaN; if false, a finite value.
  bool checks_redzones = false;     // Writes outside the output are detected.
  bool checks_determinism = false;  // Some cases run twice and are compared bitwise.
};

// Throws InputError if `name` is unknown.
const Protocol& get_protocol(const std::string& name);

}  // namespace attncheck::bench
