#include "engine/specialization_policy.h"

#include <algorithm>
#include <utility>

#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr double kActivationCompileSeconds = 2;
// After this many shapes without a compilation, the ordinary plan resumes: it covers more.
constexpr int kMaxUncompiledShapes = 8;
// After this time, a property that still compiles gets no more cases.
constexpr double kRetirementSeconds = 1.5 * kSpecializationSeconds;
// Production shapes are dropped once they have taken this long to compile.
constexpr double kProductionCompileSeconds = 0.5 * kSpecializationSeconds;
constexpr double kMinQuota = 8;
constexpr double kMaxQuota = 40;
constexpr double kQuotaCostNs = 1.2e8;
// With --cases, the quota leaves enough cases for this many shapes.
constexpr int64_t kMinShapesPerRun = 12;
// When no shape can be added, the existing ones get this many times their quota.
constexpr int64_t kFinalQuotaFactor = 4;
// A property that derives other shapes varies only its value recipes, so its cases soon repeat.
constexpr int64_t kMaxDerivingCases = 32;

}  // namespace

SpecializationPolicy::SpecializationPolicy(TestTarget& target, const Plan& plan,
                                           BackendResult& result)
    : target_(target),
      result_(result),
      properties_(plan.list_properties()),
      worker_seconds_(target.get_worker_count()) {}

Dispatch SpecializationPolicy::assign_case(PlannedInvocation& planned, size_t worker_index) {
  if (!is_active_) return Dispatch::kRun;
  const Property& property = get_property(planned.invocation.property, target_.get_type());
  // A production shape is the point of its case. The design puts the most valuable ones first.
  if (property.has_production_shapes())
    return production_compile_seconds_ < kProductionCompileSeconds ? Dispatch::kRunAndEndBatch
                                                                   : Dispatch::kDrop;
  if (retired_properties_.contains(&property)) return Dispatch::kSkip;
  // A rerun keeps its case.
  if (planned.shape_index) {
    return usages_[*planned.shape_index].worker_index == worker_index ? Dispatch::kRun
                                                                      : Dispatch::kDefer;
  }
  if (needs_new_shape(property, worker_index)) add_shape(property, worker_index);
  return choose_shape(property, planned, worker_index);
}

void SpecializationPolicy::record_verdict(const PlannedInvocation& planned, size_t worker_index,
                                          const Verdict& verdict) {
  const bool has_compiled = verdict.compile_seconds > 0;
  target_.has_compiled |= has_compiled;
  if (planned.invocation.c.symmetric) production_compile_seconds_ += verdict.compile_seconds;
  if (target_.config.shapes > 0 || (is_active_ && planned.invocation.c.symmetric)) return;
  worker_seconds_[worker_index] += planned.shape_index ? verdict.seconds : verdict.compile_seconds;
  if (!planned.shape_index) {
    unpooled_compile_seconds_ += verdict.compile_seconds;
    if (is_active_ || unpooled_compile_seconds_ < kActivationCompileSeconds) return;
    if (!pool_) pool_ = std::make_unique<ShapePool>(target_, properties_);
    is_active_ = target_.is_slow = true;
    uncompiled_shape_count_ = 0;
    return;
  }
  if (has_compiled && get_elapsed_seconds(worker_index) > kRetirementSeconds &&
      usages_[*planned.shape_index].has_verdict)
    retired_properties_.insert(&get_property(planned.invocation.property, target_.get_type()));
  if (std::exchange(usages_[*planned.shape_index].has_verdict, true)) return;
  ++result_.compiled_shapes;
  uncompiled_shape_count_ = has_compiled ? 0 : uncompiled_shape_count_ + 1;
  if (uncompiled_shape_count_ < kMaxUncompiledShapes) return;
  is_active_ = false;
  unpooled_compile_seconds_ = 0;
}

void SpecializationPolicy::remove_excluded_shapes() {
  if (pool_) pool_->remove_excluded_shapes();
}

double SpecializationPolicy::get_elapsed_seconds(size_t worker_index) const {
  return worker_seconds_[worker_index] + target_.minimization_seconds;
}

const Property* SpecializationPolicy::find_leader(const Property& property) const {
  return *std::ranges::find_if(properties_, [&](const Property* p) {
    return std::string_view(p->call_mode) == property.call_mode;
  });
}

bool SpecializationPolicy::needs_new_shape(const Property& property, size_t worker_index) const {
  if (shapeless_properties_.contains(&property)) return false;
  const bool has_time =
      get_elapsed_seconds(worker_index) < std::max(kSpecializationSeconds, target_.config.time);
  const std::vector<size_t> shapes = pool_->list_shapes_for(property);
  // Without a case of each core property, the verdict would be incomplete.
  if (shapes.empty()) return has_time || property.tier == Tier::kCore;
  return has_time && &property == find_leader(property) && !property.derives_other_shapes &&
         std::ranges::all_of(shapes, [&](size_t index) {
           return usages_[index].worker_index != worker_index || usages_[index].has_reached_quota();
         });
}

void SpecializationPolicy::add_shape(const Property& property, size_t worker_index) {
  if (pool_->add_shape(property)) usages_.push_back({worker_index, find_leader(property)});
  if (!pool_->has_shape_for(property)) shapeless_properties_.insert(&property);
}

Dispatch SpecializationPolicy::choose_shape(const Property& property, PlannedInvocation& planned,
                                            size_t worker_index) {
  const RunConfig& config = target_.config;
  std::vector<size_t> shapes = pool_->list_shapes_for(property);
  if (shapes.empty()) return Dispatch::kSkip;
  if (config.has_default_size() && planned.ordinal >= kMinTimedCases) {
    if (property.derives_other_shapes && planned.ordinal >= kMaxDerivingCases)
      return Dispatch::kDrop;
    std::erase_if(
        shapes, [&](size_t index) { return usages_[index].has_reached_quota(kFinalQuotaFactor); });
    if (shapes.empty()) return Dispatch::kDrop;
  }
  std::erase_if(shapes, [&](size_t index) { return usages_[index].worker_index != worker_index; });
  if (shapes.empty()) return Dispatch::kDefer;
  const size_t shape_index = std::ranges::min(shapes, {}, [&](size_t index) {
    return std::pair(usages_[index].has_reached_quota(), usages_[index].case_counts[&property]);
  });
  ShapeUsage& usage = usages_[shape_index];
  const bool may_compile =
      usage.quota == 0 || (property.derives_other_shapes && usage.case_counts[&property] == 0);
  if (usage.quota > 0 && may_compile && property.tier != Tier::kCore &&
      get_elapsed_seconds(worker_index) > kRetirementSeconds)
    return Dispatch::kSkip;
  planned.shape_index = shape_index;
  planned.invocation.c = pool_->generate_case_with_shape(property, shape_index, planned.ordinal);
  ++usage.case_counts[&property];
  usage.quota = static_cast<int64_t>(
      std::clamp(kQuotaCostNs / estimate_cost_ns(planned.invocation.c), kMinQuota, kMaxQuota));
  if (config.cases > 0)
    usage.quota = std::clamp<int64_t>(config.cases / kMinShapesPerRun, 1, usage.quota);
  return may_compile ? Dispatch::kRunAndEndBatch : Dispatch::kRun;
}

}  // namespace attncheck
