// Chooses the cases of a backend that compiles, so that each compilation serves many cases.
#pragma once

#include <set>

#include "engine/plan.h"

namespace attncheck {

// What a worker does with a planned invocation.
enum class Dispatch : uint8_t {
  kRun,
  kRunAndEndBatch,  // it may compile, and later decisions depend on how long that takes
  kDefer,           // another worker has compiled its shape
  kSkip,            // no compiled shape suits it
  kDrop             // the run has enough cases without it, so it is not counted
};

// A worker adds no shape after this time, which includes the time spent on minimization.
inline constexpr double kSpecializationSeconds = 80;

// Leaves the plan unchanged until the backend reports compilation. From then on, each worker runs
// its own shapes of a pool, and adds a shape whenever those have had their cases.
class SpecializationPolicy {
 public:
  SpecializationPolicy(TestTarget& target, const Plan& plan, BackendResult& result);

  // May replace the case of `planned`.
  Dispatch assign_case(PlannedInvocation& planned, size_t worker_index);
  void record_verdict(const PlannedInvocation& planned, size_t worker_index,
                      const Verdict& verdict);
  void remove_excluded_shapes();

 private:
  struct ShapeUsage {
    size_t worker_index = 0;
    const Property* leader = nullptr;
    int64_t quota = 0;  // cases of `leader` before the worker adds a shape
    std::map<const Property*, int64_t> case_counts;
    bool has_verdict = false;

    bool has_reached_quota(int64_t factor = 1) const {
      const auto count = case_counts.find(leader);
      return count != case_counts.end() && count->second >= factor * quota;
    }
  };

  double get_elapsed_seconds(size_t worker_index) const;
  // Returns the first planned property with the call mode of `property`, such as a backward pass.
  const Property* find_leader(const Property& property) const;
  bool needs_new_shape(const Property& property, size_t worker_index) const;
  void add_shape(const Property& property, size_t worker_index);
  Dispatch choose_shape(const Property& property, PlannedInvocation& planned, size_t worker_index);

  TestTarget& target_;
  BackendResult& result_;
  const std::vector<const Property*> properties_;
  std::unique_ptr<ShapePool> pool_;  // created at the first activation
  std::vector<ShapeUsage> usages_;   // by shape index
  std::vector<double> worker_seconds_;
  std::set<const Property*> shapeless_properties_;  // no shape could be generated for them
  std::set<const Property*> retired_properties_;    // they compile even on the pool's shapes
  bool is_active_ = false;
  double production_compile_seconds_ = 0;
  double unpooled_compile_seconds_ = 0;  // since the policy was last active
  int uncompiled_shape_count_ = 0;       // consecutive new shapes that needed no compilation
};

}  // namespace attncheck
