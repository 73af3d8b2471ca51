#include "engine/speed_policy.h"

#include <algorithm>

#include "spec/traits.h"

namespace attncheck {
namespace {

// The maximum fraction of --time that one case should take.
constexpr double kMaxCaseTimeFraction = 0.05;
// Less than this says little about a backend's speed.
constexpr double kMinMeasuredSeconds = 4;
constexpr int64_t kMinMeasuredCases = 4;
// In a reduced run, one case in this many may be large. It is prime, to reach every property.
constexpr int64_t kLargeCasePeriod = 7;
constexpr double kLargeCaseSeconds = 0.5;
// These costs allow about 40 x 72 scores, and several tiles of 128 keys.
constexpr double kMinSmallCostNs = 2e5;
constexpr double kMinLargeCostNs = 2e6;

double compute_budget_seconds(const TestTarget& target) {
  // Shards must divide one plan, and a model states its own effort.
  if (!target.config.has_default_size() || target.config.shard.count > 1 ||
      target.get_type() != TargetType::kKernel)
    return HUGE_VAL;
  return kDefaultRunSeconds * std::max(2, target.get_worker_count());
}

}  // namespace

SpeedPolicy::SpeedPolicy(const TestTarget& target, int64_t planned_count)
    : config_(target.config),
      planned_count_(planned_count),
      budget_seconds_(compute_budget_seconds(target)),
      is_gpu_((target.get_capabilities().description.copies & ATTNCHECK_COPIES_TO_GPU) != 0) {}

void SpeedPolicy::record_verdict(const Case& c, const Verdict& verdict, bool is_first_of_worker) {
  // A first call may initialize a library.
  if (is_first_of_worker || verdict.compile_seconds > 0) return;
  // Production shapes are few and large, so they have a budget of their own.
  if (c.symmetric) {
    production_seconds_ += verdict.seconds;
    return;
  }
  ++measured_count_;
  measured_cost_ns_ += estimate_cost_ns(c);
  measured_seconds_ += verdict.seconds;
}

bool SpeedPolicy::is_slow() const {
  return measured_seconds_ >= kMinMeasuredSeconds && measured_count_ >= kMinMeasuredCases &&
         measured_seconds_ * planned_count_ > budget_seconds_ * measured_count_;
}

double SpeedPolicy::compute_timed_cost_limit() const {
  if (config_.time == 0 || config_.cases > 0) return HUGE_VAL;
  if (measured_seconds_ == 0) return 3e5;
  return std::max(1e5, measured_cost_ns_ / measured_seconds_ * config_.time * kMaxCaseTimeFraction);
}

double SpeedPolicy::compute_cost_limit(const PlannedInvocation& planned) const {
  const bool is_production_shape = planned.invocation.c.symmetric;
  // On a GPU, the time of a small case says nothing about that of a large one.
  if (is_production_shape && is_gpu_) return HUGE_VAL;
  const double cost_per_second = measured_cost_ns_ / measured_seconds_;
  return is_production_shape || planned.index % kLargeCasePeriod == 0
             ? std::max(kMinLargeCostNs, cost_per_second * kLargeCaseSeconds)
             : std::max(kMinSmallCostNs, cost_per_second * budget_seconds_ / planned_count_);
}

bool SpeedPolicy::should_drop(const PlannedInvocation& planned) const {
  if (planned.invocation.c.symmetric)
    return production_seconds_ > budget_seconds_ * (is_slow() && !is_gpu_ ? 0.2 : 0.5);
  return measured_seconds_ > budget_seconds_ && planned.ordinal >= kMinTimedCases;
}

}  // namespace attncheck
