// Properties: plain functions from a case and a backend to a verdict.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "harness/capabilities.h"
#include "harness/verdict.h"
#include "spec/case.h"

namespace attncheck {

class Backend;
struct Diagnosis;

enum class Tier : uint8_t {
  kCore,  // it is an error if such a property applies but checks no case
  kDefault,
  kOnRequest  // stricter than the spec; runs only when selected by name
};

// The distribution of case sizes for a property. The most expensive cases are reserved for
// properties that detect any incorrect output.
enum class SizeDistribution : uint8_t { kModerate, kAllSizes, kLongRows };

// Values of Property::call_mode.
inline constexpr const char* kForwardMode = "backward=0 dropout=0 symmetric=0";
inline constexpr const char* kBackwardMode = "backward=1 dropout=0 symmetric=0";

struct Property {
  const char* name;
  const char* claim;
  const char* domain;  // a constraint
  Verdict (*check_case)(const Case&, Backend&);
  Tier tier = Tier::kDefault;
  int case_count = 600;    // in the default run
  int calls_per_case = 1;  // approximate number of backend calls
  SizeDistribution size_distribution = SizeDistribution::kModerate;
  const char* call_mode = kForwardMode;  // a constraint that is added to either domain
  TargetType target_type = TargetType::kKernel;
  Diagnosis (*explain_failure)(const Case&, Backend&) = nullptr;  // for non-kernel targets
  // Replaces `domain` for a backend that supports only q_len=1.
  const char* single_query_domain = nullptr;
  // Returns whether the calls derived from a case satisfy the limits. Null if no check is needed.
  bool (*can_run)(const Case&, const CallLimits&) = nullptr;
  bool needs_guard_pages = false;

  // The property compares whole outputs with the oracle, so its failures explain those of others.
  bool detects_any_wrong_output = false;
  // The property uses `steps`, `rollback` and `reorder`, which other properties ignore.
  bool uses_decoding_schedule = false;
  // The property makes calls whose shapes, layouts or mask encodings differ from those of its case.
  bool derives_other_shapes = false;
  // The failing call is not the one that the case describes.
  bool fails_in_later_call = false;
  // The domain consists of the cases that have a row with no visible key.
  bool targets_empty_rows = false;
  // The scores are nearly uniform, so any kind of bug can cause this property's failure.
  bool uses_flat_scores = false;
  // Set if the cases are production shapes: the property that makes the same claim on other cases.
  const char* small_counterpart = nullptr;

  bool has_production_shapes() const { return small_counterpart != nullptr; }
};

// Returns `property.domain` with `property.call_mode`.
Constraint make_domain(const Property& property);

// Returns the first clause of the property's domain that `c` violates, or "" if `c` is in either of
// its domains.
std::string find_domain_violation(const Property& property, const Case& c);
inline bool is_in_domain(const Property& property, const Case& c) {
  return find_domain_violation(property, c).empty();
}

const std::vector<const Property*>& get_properties(TargetType target_type = TargetType::kKernel);
// Returns the property with the widest domain, which is the first one for `target_type`.
inline const Property& get_base_property(TargetType target_type) {
  return *get_properties(target_type)[0];
}
// Names are unique only within a target type. If `target_type` has no property `name`, returns that
// of another type. Throws InputError if no type has one.
const Property& get_property(std::string_view name, TargetType target_type = TargetType::kKernel);
// Returns the properties called `name` of all target types. Throws InputError if there is none.
std::vector<const Property*> find_properties_by_name(std::string_view name);

// Evaluates `property` on `c`. If `c` is unsupported, returns kUnsupported without a backend call.
Verdict evaluate_property(const Property& property, const Case& c, Backend& backend);

}  // namespace attncheck
