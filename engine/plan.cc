#include "engine/plan.h"

#include <algorithm>

#include "base/interrupt.h"
#include "base/strings.h"
#include "generator/case_generator.h"
#include "generator/generate.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// A case that is nearer than this would be due before a worker had generated it.
constexpr size_t kMinRequestDistance = 256;
constexpr size_t kMaxUpcomingCount = 8192;
// A default run leaves cases that cost more than this to the properties that verify by symmetry.
constexpr double kMaxDefaultCostNs = 2e10;
// With this --cases, a property of production shapes gets its default count.
constexpr int64_t kTypicalCaseCount = 2000;
constexpr const char* kTooLargeReason =
    "its cases would take too much memory or time at these sizes";

void require_within_memory_limit(const Case& c) {
  if (estimate_memory_bytes(c) > kMemoryLimit) {
    throw InputError(format_string(
        "the constraints require a case of about {:.0f} GiB, and the limit is {:.0f} GiB",
        estimate_memory_bytes(c) / (1 << 30), kMemoryLimit / (1 << 30)));
  }
}

// Returns a case in `space`, which is within the memory limit if smaller sizes can achieve that.
std::optional<Case> find_small_case(const Constraint& space) {
  std::optional<Case> c = find_case(space, 2000);
  Rng rng(0);
  if (c && estimate_memory_bytes(*c) > kMemoryLimit) reduce_cost(*c, 0, {}, space, rng);
  return c;
}

}  // namespace

std::vector<const Property*> select_properties(const RunConfig& config, TargetType target_type) {
  std::vector<const Property*> selected;
  std::ranges::copy_if(
      get_properties(target_type), std::back_inserter(selected), [&](const Property* p) {
        if (config.properties.empty()) return p->tier != Tier::kOnRequest;
        return std::ranges::find(config.properties, p->name) != config.properties.end();
      });
  return selected;
}

Plan::Plan(const TestTarget& target, BackendResult& result) : target_(target) {
  const RunConfig& config = target.config;
  const std::vector<const Property*> selected = select_properties(config, target.get_type());
  // Registers every property first, so that it is reported even if planning times out.
  for (const Property* p : selected) result.get_property_result(p->name);
  const Constraint requested = target.get_capabilities().supported + config.where;
  const bool is_contradictory = check_satisfiability(requested) == Satisfiability::kUnsatisfiable;
  const std::optional<Case> example = is_contradictory ? std::nullopt : find_small_case(requested);
  if (!example) {
    result.properties.clear();
    throw InputError(
        format_string("no case {} {}", is_contradictory ? "exists" : "was found",
                      config.where.get_clauses().empty()
                          ? "that satisfies its 'supports'"
                          : format_string("that it supports and that satisfies --where '{}'",
                                          config.where.to_string())));
  }
  const bool is_default_run = config.properties.empty() && config.has_default_size();
  const bool is_too_large = estimate_memory_bytes(*example) > kMemoryLimit ||
                            (is_default_run && estimate_cost_ns(*example) > kMaxDefaultCostNs);
  const std::optional<Case> symmetric_example =
      is_too_large && std::ranges::any_of(selected, &Property::has_production_shapes)
          ? find_small_case(requested + Constraint("symmetric=1"))
          : std::nullopt;
  const bool needs_symmetry = symmetric_example.has_value();
  // Checked early, because generating cases of this size would take minutes.
  require_within_memory_limit(symmetric_example.value_or(*example));
  if (config.shapes > 0 && !needs_symmetry)
    pool_.emplace(target, selected).add_shapes(config.shapes);
  for (const Property* p : selected) {
    PropertyResult& counts = result.get_property_result(p->name);
    const Applicability applicability =
        needs_symmetry && !p->has_production_shapes()
            ? Applicability{false, kTooLargeReason}
            : check_applicability(*p, target.get_capabilities(), config.where);
    counts.applies = applicability.applies;
    counts.not_checked = applicability.reason;
    if (counts.not_checked.empty() && !target.known.empty() &&
        !has_runnable_case(*p, target.get_capabilities(),
                           target.get_settings().allowed_calls.at(p->name)))
      counts.not_checked = "the ledger covers every case";
    if (counts.not_checked.empty() && pool_ && !pool_->has_shape_for(*p))
      counts.not_checked = p->has_production_shapes()
                               ? "each case needs a new shape, which --shapes forbids"
                               : "no shape in the pool suits it; raise --shapes";
    if (!counts.not_checked.empty()) continue;
    const auto default_count = static_cast<int64_t>(
        std::max(8.0, p->case_count * target.get_capabilities().description.effort));
    int64_t count = config.cases > 0 ? config.cases : default_count;
    if (p->has_production_shapes()) count = add_production_design(*p, count, needs_symmetry);
    if (count == 0) counts.not_checked = kTooLargeReason;
    if (count > 0) streams_.push_back({p, count});
    total_count_ += count;
  }
}

// Returns how many of the `count` cases to run, which is 0 if none fits in memory.
int64_t Plan::add_production_design(const Property& property, int64_t count, bool needs_symmetry) {
  const RunConfig& config = target_.config;
  const Constraint& space = target_.get_search_space(property.name);
  const std::optional<Case> example = find_small_case(space);
  if (!example || estimate_memory_bytes(*example) > kMemoryLimit) return 0;
  const ProductionDesign& design = designs_
                                       .try_emplace(&property, property, space, config.seed,
                                                    target_.get_capabilities().description)
                                       .first->second;
  if (config.cases == 0) return design.limit_case_count(count, *example);
  // Each of these cases takes as long as a hundred of the others.
  const bool runs_beside_others = config.properties.empty() && !needs_symmetry;
  return runs_beside_others ? std::max<int64_t>(1, count * property.case_count / kTypicalCaseCount)
                            : count;
}

// Appends to `upcoming_`. Returns false at the end of the plan.
bool Plan::schedule_next_invocation() {
  const RunConfig& config = target_.config;
  const bool is_unbounded = config.time > 0 && config.cases == 0;
  while (!streams_.empty() && (is_unbounded || index_ < total_count_)) {
    // The first 4 cases of each property are scheduled round-robin, for slow backends under --time.
    Stream& stream = *std::ranges::min_element(streams_, {}, [](const Stream& s) {
      // Most faults show in a small case, which runs and shrinks faster than a production shape.
      if (s.property->has_production_shapes()) return (s.generated_count + 0.5) / s.count;
      return s.generated_count < std::min<int64_t>(4, s.count)
                 ? s.generated_count - 4.0
                 : static_cast<double>(s.generated_count) / s.count;
    });
    const int64_t ordinal = stream.generated_count++;
    if (!config.shard.contains_index(index_++)) continue;
    upcoming_.push_back({{stream.property->name}, index_ - 1, ordinal});
    return true;
  }
  return false;
}

std::optional<PlannedInvocation> Plan::generate_next_invocation(double cost_limit) {
  while (!upcoming_.empty() || schedule_next_invocation()) {
    PlannedInvocation planned = std::move(upcoming_.front());
    upcoming_.pop_front();
    if (use_generated_case(planned, cost_limit) || regenerate_case(planned, cost_limit))
      return planned;
  }
  return std::nullopt;
}

bool Plan::use_generated_case(PlannedInvocation& planned, double cost_limit) {
  generated_.erase(generated_.begin(), generated_.lower_bound(planned.index));
  if (generated_.empty() || generated_.begin()->first != planned.index) return false;
  const Case& c = generated_.begin()->second;
  // The search space may have changed since, and the kernel can write to its worker's memory.
  if (estimate_cost_ns(c) > cost_limit ||
      !target_.get_search_space(planned.invocation.property).is_satisfied_by(c))
    return false;
  require_within_memory_limit(c);
  planned.invocation.c = c;
  planned.cost_limit = cost_limit;
  return true;
}

std::vector<CaseRequest> Plan::make_case_requests() {
  std::vector<CaseRequest> requests;
  if (pool_ || target_.get_type() != TargetType::kKernel) return requests;
  while (std::ssize(requests) < kMaxCaseRequests && upcoming_.size() < kMaxUpcomingCount &&
         schedule_next_invocation()) {
    const PlannedInvocation& planned = upcoming_.back();
    const Property* property = &get_property(planned.invocation.property);
    if (upcoming_.size() <= kMinRequestDistance || designs_.contains(property)) continue;
    const auto position = std::ranges::find(get_properties(), property) - get_properties().begin();
    requests.push_back(
        {static_cast<int>(position), target_.config.seed, planned.ordinal, planned.index});
  }
  return requests;
}

void Plan::store_generated_cases(const std::vector<CaseRequest>& requests) {
  for (const CaseRequest& request : requests) {
    if (request.generated) generated_.emplace(request.index, *request.generated);
  }
}

std::vector<const Property*> Plan::list_properties() const {
  std::vector<const Property*> planned(streams_.size());
  std::ranges::transform(streams_, planned.begin(), &Stream::property);
  return planned;
}

bool Plan::regenerate_case(PlannedInvocation& planned, double cost_limit) const {
  const Property& p = get_property(planned.invocation.property, target_.get_type());
  planned.cost_limit = cost_limit;
  planned.shape_index.reset();
  if (pool_) {
    const std::vector<size_t> shapes = pool_->list_shapes_for(p);
    if (shapes.empty()) return false;
    planned.invocation.c = pool_->generate_case_with_shape(
        p, shapes[planned.ordinal % shapes.size()], planned.ordinal);
    require_within_memory_limit(planned.invocation.c);
    return true;
  }
  const Constraint& space = target_.get_search_space(p.name);
  const CallLimits limits{target_.get_capabilities().supported,
                          target_.get_settings().allowed_calls.at(p.name)};
  std::optional<Case> c;
  const auto design = designs_.find(&p);
  if (design != designs_.end())
    c = design->second.generate_nth_case(planned.ordinal, space, cost_limit);
  if (!c)
    c = generate_runnable_case(p, space, limits, target_.config.seed, planned.ordinal, cost_limit);
  if (!c) c = find_case(space);
  if (!c) return false;
  require_within_memory_limit(*c);
  planned.invocation.c = *c;
  return true;
}

std::optional<Plan> make_plan(const TestTarget& target, BackendResult& result) {
  std::optional<Plan> plan;
  if (!run_with_time_limit(target.config.get_time_limit(), [&] { plan.emplace(target, result); }))
    result.stop_cause = StopCause::kTimeLimit;
  return plan;
}

}  // namespace attncheck
