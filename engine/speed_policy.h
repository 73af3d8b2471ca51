// Fits a run to the measured speed of the backend, by limiting the size and the number of cases.
#pragma once

#include "engine/plan.h"

namespace attncheck {

// A default run that would keep each worker busy for longer than this is reduced.
inline constexpr double kDefaultRunSeconds = 60;

class SpeedPolicy {
 public:
  SpeedPolicy(const TestTarget& target, int64_t planned_count);

  // Compilation is not counted, since SpecializationPolicy limits it.
  void record_verdict(const Case& c, const Verdict& verdict, bool is_first_of_worker);

  // Whether this is a default run that would exceed its time at the measured speed.
  bool is_slow() const;
  // Returns the largest estimate_cost_ns() that suits --time, or infinity.
  double compute_timed_cost_limit() const;
  // Returns the largest estimate_cost_ns() for the case of `planned`. Requires is_slow().
  double compute_cost_limit(const PlannedInvocation& planned) const;
  // Whether the run's time is spent, and the property of `planned` has had its minimum of cases.
  bool should_drop(const PlannedInvocation& planned) const;

 private:
  const RunConfig& config_;
  const int64_t planned_count_;
  const double budget_seconds_;  // for all workers together; infinite unless this is a default run
  const bool is_gpu_;
  double production_seconds_ = 0;
  int64_t measured_count_ = 0;
  double measured_cost_ns_ = 0;
  double measured_seconds_ = 0;
};

}  // namespace attncheck
