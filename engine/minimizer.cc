#include "engine/minimizer.h"

#include <set>
#include <utility>

#include "base/process.h"
#include "engine/trigger.h"
#include "engine/workaround.h"
#include "generator/generate.h"
#include "generator/simplifications.h"
#include "spec/solver.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// Shrinking stops at either limit. Only a slow backend reaches the machine-dependent time limit.
constexpr double kShrinkBudgetNs = 2e10;
constexpr double kShrinkSeconds = 20;
// The cost estimate is for a CPU, and a GPU runs the largest cases hundreds of times faster.
constexpr double kMaxChargeNs = 5e8;
// One finding needs this many new workers. A run that needs more usually needs many more.
constexpr int kWorkersBeforeStandby = 3;
constexpr int kMaxStandbyWorkers = 4;

// Applies the changes from `old_case` to `new_case` to the fields of `other` that equal `old_case`.
// An earlier call often matters because it has the same shape as the last call.
void propagate_field_changes(const Case& old_case, const Case& new_case, Case& other) {
  const Case original = other;
  for (const Field& f : get_fields()) {
    if (f.is_stored() && f.get_value(original) == f.get_value(old_case) &&
        f.get_value(other) != f.get_value(new_case))
      f.set_value(other, f.get_value(new_case));
  }
}

}  // namespace

Finding FailureMinimizer::make_finding(const Failure& failure) const {
  return {.invocations = {failure.invocation},
          .kind = failure.verdict.kind,
          .message = failure.verdict.message,
          .replay = target_.format_replay_command({failure.invocation}),
          .first_trial = failure.index,
          .first_case = failure.invocation.c,
          .target_type = target_.get_type(),
          .is_zero_output = failure.verdict.is_zero_output};
}

std::optional<Finding> FailureMinimizer::replay_invocations(const Invocations& invocations,
                                                            Worker& worker, Verdict& verdict,
                                                            WaitPolicy policy) const {
  for (const TestInvocation& invocation : invocations)
    require_in_domain(invocation, target_.get_type());
  verdict = worker.run_invocations(invocations, policy);
  if (!verdict.is_failed()) return std::nullopt;
  Finding finding = make_finding({invocations.back(), verdict});
  finding.invocations = invocations;
  finding.replay = target_.format_replay_command(invocations);
  return finding;
}

void FailureMinimizer::reset_budget(const FailureKind& kind) {
  kind_ = kind;
  start_time_ = Clock::now();
  remaining_cost_ns_ = kShrinkBudgetNs;
}

bool FailureMinimizer::is_budget_exhausted() const {
  return remaining_cost_ns_ < 0 || get_seconds_since(start_time_) > kShrinkSeconds;
}

// Importing PyTorch takes far longer than shrinking, so standby workers load concurrently.
std::unique_ptr<Worker> FailureMinimizer::acquire_worker() {
  if (is_eager_) return target_.acquire_eager_worker();
  // Standby workers are idle, so a backend's declared worker count does not limit them.
  const int jobs = target_.config.jobs > 0 ? target_.config.jobs : get_processor_count();
  // Several copies of a model may not fit in memory.
  if (++acquired_worker_count_ <= kWorkersBeforeStandby || jobs == 1 ||
      target_.get_type() == TargetType::kModel)
    return target_.acquire_worker();
  while (std::ssize(standby_workers_) < std::min(jobs, kMaxStandbyWorkers))
    standby_workers_.push_back(target_.acquire_worker());
  std::unique_ptr<Worker> oldest = std::move(standby_workers_.front());
  standby_workers_.pop_front();
  return oldest;
}

bool FailureMinimizer::is_still_failing(const Finding& finding) {
  if (!worker_ || worker_->needs_restart()) worker_ = acquire_worker();
  return worker_->run_invocation(finding.get_invocation()).is_failed();
}

// Nearly every shrink step would need a compilation, and most faults also occur without one.
std::optional<Finding> FailureMinimizer::reproduce_eagerly(const Failure& failure) {
  if (!target_.has_compiled || failure.verdict.fatal) return std::nullopt;
  std::unique_ptr<Worker> eager_worker = target_.acquire_eager_worker();
  if (!eager_worker) return std::nullopt;
  const Verdict verdict = eager_worker->run_invocation(failure.invocation);
  if (!verdict.is_failed() || verdict.kind != failure.verdict.kind || verdict.compile_seconds > 0)
    return std::nullopt;
  is_eager_ = true;
  worker_ = std::move(eager_worker);
  reset_budget(verdict.kind);
  const Invocations shrunk = shrink_invocations({failure.invocation}, false);
  is_eager_ = false;
  std::optional<Finding> finding = confirm_failure(shrunk);
  is_eager_ = finding.has_value();
  worker_ = is_eager_ ? acquire_worker() : nullptr;
  return finding;
}

bool FailureMinimizer::fails_in_isolation(const Failure& failure) {
  if (std::exchange(is_eager_, false)) worker_.reset();
  reset_budget(failure.verdict.kind);
  return reproduces_failure({failure.invocation}, true);
}

// Each shrink step of a fatal failure restarts a process, which can take seconds, while a passing
// case is cheap. This therefore searches upward from the simplest case.
std::optional<TestInvocation> FailureMinimizer::find_failing_minimal_candidate(
    const TestInvocation& invocation) {
  for (const Case& c :
       generate_minimal_candidates(invocation.c, target_.get_search_space(invocation.property))) {
    TestInvocation candidate{invocation.property, c};
    if (reproduces_failure({candidate}, false)) return candidate;
    if (remaining_cost_ns_ < kShrinkBudgetNs / 2 ||
        get_seconds_since(start_time_) > kShrinkSeconds / 2)
      break;
  }
  reset_budget(kind_);
  return std::nullopt;
}

std::optional<Finding> FailureMinimizer::reproduce_failure(const Failure& failure) {
  if (std::exchange(is_eager_, false)) worker_.reset();
  std::optional<Finding> finding = reproduce_eagerly(failure);
  if (finding) return finding;
  const Invocations single_invocation = {failure.invocation};
  // Shrinking in one process is much faster, and is correct unless the backend is stateful.
  reset_budget(failure.verdict.kind);
  const std::optional<TestInvocation> minimal_candidate =
      failure.verdict.fatal ? find_failing_minimal_candidate(failure.invocation) : std::nullopt;
  if (minimal_candidate || reproduces_failure(single_invocation, false)) {
    // One run of a production shape may take the whole budget.
    reset_budget(failure.verdict.kind);
    finding = confirm_failure(
        shrink_invocations({minimal_candidate.value_or(failure.invocation)}, false));
  }
  if (!finding && fails_in_isolation(failure))
    finding = confirm_failure(shrink_invocations(single_invocation, true));
  Invocations sequence = failure.earlier_invocations;
  sequence.push_back(failure.invocation);
  if (finding || sequence.size() == 1) return finding;
  reset_budget(failure.verdict.kind);
  return reproduces_failure(sequence, true)
             ? confirm_failure(shrink_invocations(minimize_call_history(sequence), true))
             : std::nullopt;
}

Finding FailureMinimizer::minimize_failure(const Failure& failure) {
  std::optional<Finding> finding = reproduce_failure(failure);
  if (!finding) {
    Finding unconfirmed = make_finding(failure);
    unconfirmed.confirmed = false;
    return unconfirmed;
  }
  finding->first_trial = failure.index;
  finding->first_case = failure.invocation.c;
  if (finding->invocations.size() > 1) return *finding;

  if (!worker_->needs_restart())
    finding->diagnosis = worker_->diagnose_invocation(finding->get_invocation());
  reset_budget(finding->kind);
  const Constraint& space = target_.get_search_space(failure.invocation.property);
  const auto is_failing = [&](const TestInvocation& invocation) {
    return reproduces_failure({invocation}, false);
  };
  const bool is_error = kind_.is_error();
  std::optional<PropertySpace> empty_rows;
  for (const Property* p : get_properties(target_.get_type())) {
    if (p->targets_empty_rows && !is_error)
      empty_rows = {p->name, &target_.get_search_space(p->name)};
  }
  const Trigger trigger = find_trigger(finding->get_invocation(), space, empty_rows, is_failing);
  finding->trigger = trigger.options + trigger.sizes;
  const auto run_invocation = [&](const TestInvocation& invocation) {
    return run_within_budget({invocation}, false);
  };
  if (is_error) {
    reset_budget(finding->kind);
    finding->avoid =
        find_workaround_constraint(trigger, {finding->get_invocation(), failure.invocation}, kind_,
                                   target_.get_type(), space, run_invocation);
  }
  // A rounding error exceeds its bound at some sizes by chance, which is no threshold.
  const bool is_rounding_error = parse_declarations(finding->diagnosis.declaration).precision != 0;
  if (!is_error && !is_rounding_error && !failure.verdict.fatal &&
      target_.get_type() == TargetType::kKernel) {
    reset_budget(finding->kind);
    finding->onset = describe_onset(finding->get_invocation(), space, run_invocation);
  }
  if (target_.config.finds_tile_conditions && !failure.verdict.fatal) {
    reset_budget(finding->kind);
    finding->trigger += find_tile_conditions(finding->get_invocation(), space, run_invocation);
  }
  // Many kernels compute in float32 regardless of the input dtype.
  if (!is_error && trigger.options.to_string() == "dtype=f64") finding->avoid = "dtype!=f64";
  return *finding;
}

std::optional<Failure> FailureMinimizer::reproduce_with_base_property(const Finding& finding) {
  const TestInvocation& shrunk = finding.get_invocation();
  const Property& failed = get_property(shrunk.property, target_.get_type());
  const Property& base = get_base_property(target_.get_type());
  if (!base.detects_any_wrong_output || &failed == &base || finding.kind == FailureType::kHang)
    return std::nullopt;
  const std::vector<std::string>& selected = target_.config.properties;
  Invocations candidates;
  // A failure of a training step may be one of its forward pass.
  if (shrunk.c.backward) candidates.push_back({base.name, remove_backward_pass(shrunk.c)});
  for (const Property* p : get_properties(target_.get_type())) {
    if (p->detects_any_wrong_output) candidates.push_back({p->name, shrunk.c});
  }
  // A derived call may set options that the backend ignores, and that generated cases omit.
  Case last_call = last_call_.value_or(shrunk.c);
  Rng rng(0);
  repair_case(last_call, target_.get_capabilities().distinct, rng, {.prefer_simplest = true});
  candidates.push_back({base.name, remove_backward_pass(last_call)});
  for (const Property* p : get_properties(target_.get_type())) {
    if (last_call.backward && p->detects_any_wrong_output)
      candidates.push_back({p->name, last_call});
  }
  if (failed.uses_flat_scores) {
    for (const Scores scores : {Scores::kPeaked, Scores::kLow}) {
      candidates.push_back({base.name, shrunk.c});
      candidates.back().c.scores = scores;
    }
  }
  for (const TestInvocation& invocation : candidates) {
    if (invocation == shrunk ||
        !target_.get_search_space(invocation.property).is_satisfied_by(invocation.c))
      continue;
    if (!selected.empty() && std::ranges::count(selected, invocation.property) == 0) continue;
    if (!worker_ || worker_->needs_restart()) worker_ = acquire_worker();
    const Verdict verdict = worker_->run_invocation(invocation);
    if (is_new_failure(invocation, verdict))
      return Failure{invocation, verdict, finding.first_trial};
  }
  return std::nullopt;
}

std::optional<Verdict> FailureMinimizer::run_within_budget(const Invocations& invocations,
                                                           bool use_new_worker) {
  // The budget is charged after the check, so that even the largest failure is rerun once.
  if (is_budget_exhausted()) return std::nullopt;
  for (const TestInvocation& invocation : invocations)
    remaining_cost_ns_ -= std::min(estimate_cost_ns(invocation.c), kMaxChargeNs) *
                              get_property(invocation.property, target_.get_type()).calls_per_case +
                          1e6;
  if (use_new_worker || !worker_ || worker_->needs_restart()) worker_ = acquire_worker();
  return worker_->run_invocations(
      invocations, kind_ == FailureType::kHang ? WaitPolicy::kBrief : WaitPolicy::kExtended);
}

bool FailureMinimizer::reproduces_failure(const Invocations& invocations, bool use_new_worker) {
  const std::optional<Verdict> verdict = run_within_budget(invocations, use_new_worker);
  return verdict && verdict->kind == kind_ && is_new_failure(invocations.back(), *verdict);
}

bool FailureMinimizer::is_new_failure(const TestInvocation& invocation,
                                      const Verdict& verdict) const {
  return verdict.is_failed() &&
         !(target_.is_known_failure && target_.is_known_failure(invocation, verdict));
}

std::vector<TestInvocation> FailureMinimizer::shrink_invocations(Invocations invocations,
                                                                 bool use_new_worker) {
  std::set<std::string> tried_tokens;
  for (size_t index = invocations.size(); index-- > 0 && !is_budget_exhausted();) {
    const bool is_last = index + 1 == invocations.size();
    shrink_case(invocations[index].c, target_.get_search_space(invocations[index].property),
                [&](const Case& simpler) {
                  if (is_budget_exhausted()) return false;
                  Invocations candidate = invocations;
                  candidate[index].c = simpler;
                  for (size_t earlier = 0; is_last && earlier < index; ++earlier) {
                    Case& c = candidate[earlier].c;
                    propagate_field_changes(invocations[index].c, simpler, c);
                    if (!target_.get_search_space(candidate[earlier].property).is_satisfied_by(c))
                      c = invocations[earlier].c;
                  }
                  if (!tried_tokens.insert(make_token(candidate)).second ||
                      !reproduces_failure(candidate, use_new_worker))
                    return false;
                  // A full-size case needs many steps, but their costs fall geometrically.
                  const double previous_cost_ns = estimate_cost_ns(invocations[index].c);
                  if (previous_cost_ns > kMaxChargeNs &&
                      estimate_cost_ns(simpler) < 0.75 * previous_cost_ns)
                    reset_budget(kind_);
                  invocations = std::move(candidate);
                  return true;
                });
  }
  return invocations;
}

// Delta debugging: removes chunks of earlier invocations, largest first.
std::vector<TestInvocation> FailureMinimizer::minimize_call_history(Invocations invocations) {
  for (ptrdiff_t chunk_size = std::ssize(invocations) / 2; chunk_size > 0;
       chunk_size = chunk_size == 1 ? 0 : (chunk_size + 1) / 2) {
    for (ptrdiff_t first = 0; first + 1 < std::ssize(invocations);) {
      Invocations reduced = invocations;
      reduced.erase(reduced.begin() + first,
                    reduced.begin() + std::min(first + chunk_size, std::ssize(reduced) - 1));
      remaining_cost_ns_ = kShrinkBudgetNs;
      if (reproduces_failure(reduced, true)) {
        invocations = std::move(reduced);
      } else {
        first += chunk_size;
      }
    }
  }
  return invocations;
}

std::optional<Finding> FailureMinimizer::confirm_failure(const Invocations& invocations) {
  worker_ = acquire_worker();
  Verdict verdict;
  std::optional<Finding> finding = replay_invocations(invocations, *worker_, verdict);
  last_call_ = verdict.fatal ? std::nullopt : std::optional(verdict.last_call);
  return finding;
}

}  // namespace attncheck
