#include "engine/results.h"

#include <algorithm>

#include "base/interrupt.h"
#include "base/strings.h"
#include "engine/python_kinds.h"
#include "generator/production_design.h"
#include "properties/diagnosis/bug_patterns.h"
#include "spec/conventions.h"
#include "spec/solver.h"

namespace attncheck {
namespace {

constexpr size_t kMaxCountedNames = 40;

// Paths and reasons are arbitrary backend strings, so the number of distinct names is capped.
void increment_count(std::map<std::string, int64_t>& counts, const std::string& name) {
  ++counts[counts.size() < kMaxCountedNames || counts.contains(name) ? name : "others"];
}

// Resets the decoding schedule unless the property uses it.
Case get_effective_case(const TestInvocation& invocation) {
  Case c = invocation.c;
  if (get_property(invocation.property).uses_decoding_schedule) return c;
  c.steps = 1;
  c.rollback = c.reorder = false;
  return c;
}

}  // namespace

PropertyResult& BackendResult::get_property_result(const std::string& property_name) {
  const auto found = std::ranges::find(properties, property_name, &PropertyResult::name);
  return found == properties.end() ? properties.emplace_back(PropertyResult{.name = property_name})
                                   : *found;
}

void BackendResult::record_verdict(const TestInvocation& invocation, const Verdict& verdict) {
  get_property_result(invocation.property).record_verdict(verdict);
  refusal_tracker.record_verdict(invocation.c, verdict);
  compile_seconds += verdict.compile_seconds;
  compiling_cases += verdict.compile_seconds > 0 ? 1 : 0;
  if (verdict.status == Status::kPassed) scope.record_case(invocation.c);
  if (verdict.status == Status::kPassed && verdict.stated_precision != 0)
    ++stated_precision[join_strings(
        Conventions{.precision = verdict.stated_precision}.list_declarations(), " ")];
  if (verdict.status == Status::kPassed || verdict.is_failed()) {
    if (subject == TargetType::kKernel) coverage.add_coverage(get_effective_case(invocation));
    if (invocation.c.symmetric) shape_coverage.add_coverage(invocation.c, get_shape_levels());
    if (!verdict.path.empty()) increment_count(paths, verdict.path);
    return;
  }
  const char* status = verdict.status == Status::kUnsupported
                           ? "unsupported: "
                           : (verdict.status == Status::kVacuous ? "vacuous: " : "skipped: ");
  increment_count(not_judged, status + verdict.message.substr(
                                           0, std::min<size_t>(160, verdict.message.find('\n'))));
}

bool BackendResult::has_new_failure() const {
  return std::ranges::any_of(findings, [](const Finding& finding) { return !finding.known; });
}

bool BackendResult::has_unassumed_failure() const {
  return std::ranges::any_of(findings, [](const Finding& f) { return !f.known && !f.is_assumed; });
}

BackendResult BackendResult::accept_assumptions() const {
  BackendResult accepted = *this;
  std::erase_if(accepted.findings, [](const Finding& f) { return f.is_assumed; });
  // The failed cases were then rerun under the assumptions.
  if (!has_unassumed_failure() && !assumptions.empty()) {
    for (PropertyResult& p : accepted.properties) p.failed = 0;
  }
  accepted.declared = parse_declarations(join_strings(declared, " ") + " " +
                                         join_strings(assumptions.declarations, " "))
                          .list_declarations();
  accepted.supports = join_strings(split_string(supports + " " + assumptions.where), " ");
  accepted.assumptions = {};
  return accepted;
}

void BackendResult::finish_counting(const Constraint& space) {
  refusals = refusal_tracker.make_summary();
  // Features that are not examined within the time limit remain marked as missed.
  try {
    run_with_time_limit(stop_cause == StopCause::kTimeLimit ? 0.5 : 10, [&] {
      coverage.mark_impossible(space);
      shape_coverage.mark_impossible(space);
    });
  } catch (const Interrupted&) {
    return;
  }
}

VerdictDecision BackendResult::get_verdict() const {
  return decide_verdict({.target_type = subject,
                         .properties = properties,
                         .refusals = refusals,
                         // A replay reports any failure, including a known one.
                         .has_failure = is_replay ? !findings.empty() : has_new_failure(),
                         .error = error.empty() ? not_run : error,
                         .stop_cause = stop_cause,
                         .is_shard = is_shard,
                         .inferred_limits = Constraint(is_replay ? "" : get_inferred_limits())});
}

std::string BackendResult::get_error_message() const {
  if (!error.empty() || !not_run.empty()) return error;
  return stop_cause == StopCause::kSignal ? "interrupted" : get_verdict().reason;
}

bool BackendResult::is_python() const { return has_python_kind(name) || !interface.empty(); }

std::string BackendResult::get_inferred_limits() const {
  const auto limits = interface.find(kInferredLimitsKey);
  return limits == interface.end() ? "" : limits->second;
}

bool BackendResult::has_results() const {
  return std::ranges::any_of(properties,
                             [](const PropertyResult& p) { return p.get_attempted_count() > 0; });
}

std::vector<std::vector<const Finding*>> BackendResult::group_findings() const {
  std::map<int64_t, std::vector<const Finding*>> by_group;
  for (const Finding& finding : findings) {
    if (!finding.known) by_group[finding.group].push_back(&finding);
  }
  std::vector<std::vector<const Finding*>> sorted_groups;
  for (auto& [group, members] : by_group) {
    // Orders by complexity, with a penalty for a finding that has no diagnosed cause.
    std::ranges::stable_sort(members, {}, [](const Finding* f) {
      return std::tuple(
          !f->confirmed, f->invocations.size(), f->avoid.empty(),
          attncheck::get_property(f->get_invocation().property, f->target_type).fails_in_later_call,
          compute_complexity(f->get_invocation().c) + (f->diagnosis.cause.empty() ? 6 : 0));
    });
    sorted_groups.push_back(std::move(members));
  }
  std::ranges::stable_sort(sorted_groups, {}, is_convention);
  return sorted_groups;
}

bool is_dtype_limit(const std::vector<const Finding*>& group) {
  return !group[0]->avoid.empty() && group[0]->diagnosis.cause == kFloat32ArithmeticCause;
}

std::string get_release() { return ATTNCHECK_VERSION; }

int Report::get_exit_status() const {
  RunVerdict worst = RunVerdict::kPass;
  for (const BackendResult& backend : backends) {
    if (backend.not_run.empty()) worst = std::max(worst, backend.get_verdict().verdict);
  }
  return static_cast<int>(worst);
}

}  // namespace attncheck
