// Selects a run's production shapes by greedy construction of a covering array.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "generator/production_case.h"
#include "harness/capabilities.h"
#include "properties/property.h"

namespace attncheck {

// Returns the levels of each factor of the design: dtype, head size, group size, batch, phase, key
// length, mask and pass. The levels of one factor are mutually exclusive.
const std::vector<Constraint>& get_shape_levels();

// Each case is the candidate that adds the most to the coverage of the earlier ones: pairs of
// levels first, and then combinations of up to four of the conditions on which libraries dispatch.
class ProductionDesign {
 public:
  ProductionDesign(const Property& property, Constraint space, uint64_t seed,
                   const BackendDescription& backend);

  // Returns case number `ordinal`, changed if necessary to be in `space`, which may have become
  // narrower since construction, and to cost at most `cost_limit`.
  std::optional<Case> generate_nth_case(int64_t ordinal, const Constraint& space,
                                        double cost_limit = HUGE_VAL);

  // Returns `count`, or fewer if cases as large as `smallest` would exceed the budget of so many.
  int64_t limit_case_count(int64_t count, const Case& smallest) const;

 private:
  ProductionBudget get_budget(int64_t ordinal) const;
  std::optional<Case> select_next_case();
  // These return the gain in coverage, and record it if `should_record`.
  int64_t cover_level_pairs(const Case& c, bool should_record);
  int64_t cover_conditions(const Case& c, bool should_record);

  Constraint space_;
  uint64_t seed_;
  ProductionBudget base_budget_;
  std::vector<std::optional<Case>> cases_;
  std::vector<uint64_t> covered_levels_;      // for each level, a bit for each level seen with it
  std::vector<uint64_t> covered_conditions_;  // likewise for each three conditions
};

}  // namespace attncheck
