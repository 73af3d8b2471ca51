// The order of a run's invocations. It depends only on the seed and the case counts.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "engine/shape_pool.h"
#include "engine/test_target.h"
#include "generator/production_design.h"

namespace attncheck {

// Returns the properties that `config` selects for `target_type`.
std::vector<const Property*> select_properties(const RunConfig& config,
                                               TargetType target_type = TargetType::kKernel);

struct PlannedInvocation {
  TestInvocation invocation;
  int64_t index = 0;                  // in the unsharded run
  int64_t ordinal = 0;                // among the invocations of its property
  double cost_limit = HUGE_VAL;       // with which its case was generated
  std::optional<size_t> shape_index;  // set by SpecializationPolicy
};

// Interleaves the properties in proportion to their counts, so any prefix of a run covers them all.
class Plan {
 public:
  // Records in `result` why a property has no cases. Throws InputError if --where excludes all.
  Plan(const TestTarget& target, BackendResult& result);

  // Returns nullopt at the end of the plan, which is unbounded with --time and no --cases. Throws
  // InputError for a case that exceeds the memory limit.
  std::optional<PlannedInvocation> generate_next_invocation(double cost_limit);

  // Returns later cases for a worker to generate. Those that have not been stored by the time that
  // they are due are generated here, with the same result.
  std::vector<CaseRequest> make_case_requests();
  void store_generated_cases(const std::vector<CaseRequest>& requests);

  void remove_excluded_shapes() {
    if (pool_) pool_->remove_excluded_shapes();
  }
  // Regenerates the case of `planned`. Returns false if its property has no case left.
  bool regenerate_case(PlannedInvocation& planned, double cost_limit) const;

  int64_t get_total_count() const { return total_count_; }
  // Returns the properties that have cases.
  std::vector<const Property*> list_properties() const;

 private:
  struct Stream {
    const Property* property;
    int64_t count;
    int64_t generated_count = 0;
  };

  bool schedule_next_invocation();
  bool use_generated_case(PlannedInvocation& planned, double cost_limit);
  int64_t add_production_design(const Property& property, int64_t count, bool needs_symmetry);

  const TestTarget& target_;
  // Each computes its cases on demand, and they depend only on their ordinals.
  mutable std::map<const Property*, ProductionDesign> designs_;
  std::optional<ShapePool> pool_;
  std::vector<Stream> streams_;
  std::deque<PlannedInvocation> upcoming_;  // scheduled, and still without cases
  std::map<int64_t, Case> generated_;       // by the index in the run
  int64_t total_count_ = 0;
  int64_t index_ = 0;
};

// Returns nullopt, and sets `result.stop_cause`, if --time expires during planning.
std::optional<Plan> make_plan(const TestTarget& target, BackendResult& result);

}  // namespace attncheck
