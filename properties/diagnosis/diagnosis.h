// Diagnoses a failure: measures the kernel's weights, and finds a bug pattern that reproduces them.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "properties/property.h"

namespace attncheck {

// The region of one head's weights around the first incorrect weight. Empty if none was found.
struct WeightMap {
  int64_t sequence = 0;
  int64_t head = 0;
  int64_t first_query = 0;
  int64_t first_key = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  std::string call;  // identifies the call, if the property made several
  // Each has `queries * keys` elements.
  std::vector<double> expected;
  std::vector<double> observed;
  std::vector<uint8_t> differs;
  bool compares_passes = false;  // `expected` is the forward pass's, and `observed` the backward's
};

// A diagram is centered on the first incorrect weight, unless the error of a later weight is larger
// by more than this factor.
inline constexpr double kErrorDominanceFactor = 2;

inline double compute_weight_error(double expected, double observed) {
  return std::isnan(observed) ? HUGE_VAL : std::abs(observed - expected);
}

struct Diagnosis {
  WeightMap weights;
  std::string cause;        // empty if no cause was identified
  std::string declaration;  // a convention under which the case passes, such as "empty_rows=nan"
  std::string picture;      // plain ASCII; only for non-kernel targets
  bool is_cause_generic = false;  // `cause` is kExtremeValuesCause, which many bugs share
};

inline constexpr const char* kExtremeValuesCause =
    "extreme values only: the same case passes with ordinary ones";

// Diagnoses the failure of `property` on `c`. Makes additional calls to `backend`.
Diagnosis diagnose_failure(const Property& property, const Case& c, Backend& backend);

// Renders the expected and observed weights side by side, in plain ASCII and at most 100 columns.
std::string render_weights(const WeightMap& map);

}  // namespace attncheck
