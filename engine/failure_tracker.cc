#include "engine/failure_tracker.h"

#include <algorithm>

#include "base/strings.h"
#include "generator/case_generator.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// Beyond this count, only the first failure of each property is minimized.
constexpr int kMaxMinimizations = 40;
// For a slow backend, later failures are counted under an earlier fault after this time.
constexpr double kMaxSlowMinimizationSeconds = 60;
constexpr size_t kMaxDuplicates = 1000;
// An out-of-memory kill on a case smaller than this is attributed to the kernel.
constexpr double kSmallCaseBytes = 128 << 20;

// All numerical failure kinds are compatible. Crashes, hangs and each error message are distinct.
bool are_kinds_compatible(const FailureKind& a, const FailureKind& b) {
  const auto is_distinct_kind = [](const FailureKind& kind) {
    return kind.is_error() || kind == FailureType::kHang || kind == FailureType::kCrash;
  };
  return a == b || (!is_distinct_kind(a) && !is_distinct_kind(b));
}

bool is_standalone(const Finding& f) { return f.confirmed && f.invocations.size() == 1; }

// An incorrect output or a crash is visible in any property. A failure that only one property
// detects, such as an unpropagated NaN, does not explain failures of the others.
bool explains_failure(const Finding& finding, const TestInvocation& invocation,
                      const FailureKind& kind) {
  if (finding.known || finding.is_assumed || !is_standalone(finding) ||
      !are_kinds_compatible(finding.kind, kind))
    return false;
  if (kind.is_error()) return true;
  const std::string& finding_property = finding.get_invocation().property;
  const bool is_property_independent = finding.target_type != TargetType::kKernel ||
                                       get_property(finding_property).detects_any_wrong_output ||
                                       kind == FailureType::kCrash || kind == FailureType::kHang;
  return (is_property_independent || finding_property == invocation.property) &&
         finding.trigger.is_satisfied_by(invocation.c);
}

// A kernel cannot tell which rules produced a mask tensor, so several triggers can be one fault.
bool differ_only_in_materialized_rules(const Finding& a, const Finding& b) {
  const Case& x = a.get_invocation().c;
  const Case& y = b.get_invocation().c;
  const bool has_same_arguments = has_materialized_rules(x) && has_materialized_rules(y) &&
                                  x.spelling == y.spelling && x.q_len == y.q_len &&
                                  x.kv_len == y.kv_len && x.dtype == y.dtype &&
                                  x.mask_dtype == y.mask_dtype && a.kind == b.kind;
  // Distinct faults rarely shrink to the same kv_len, unless it is very small.
  return has_same_arguments && (x.kv_len >= 8 || a.message == b.message);
}

bool has_same_cause(const Finding& a, const Finding& b) {
  if (!is_standalone(a) || !is_standalone(b)) return !is_standalone(a) && !is_standalone(b);
  const Diagnosis& x = a.diagnosis;
  const Diagnosis& y = b.diagnosis;
  if (a.is_assumed || b.is_assumed)
    return a.is_assumed == b.is_assumed && x.declaration == y.declaration;
  const auto has_specific_cause = [](const Diagnosis& d) {
    return !d.cause.empty() && !d.is_cause_generic;
  };
  if (has_specific_cause(x) && has_specific_cause(y)) return x.cause == y.cause;
  if (!x.declaration.empty() && x.declaration == y.declaration) return true;
  if (differ_only_in_materialized_rules(a, b)) return true;
  // One property can be satisfied by a declaration that does not satisfy another.
  if (x.declaration != y.declaration && a.get_invocation().property == b.get_invocation().property)
    return false;
  return explains_failure(a, b.get_invocation(), b.kind) ||
         explains_failure(b, a.get_invocation(), a.kind);
}

template <class Predicate>
Finding* find_last_for_property(std::vector<Finding>& findings, const TestInvocation& invocation,
                                Predicate is_match) {
  const auto last = std::find_if(findings.rbegin(), findings.rend(), [&](const Finding& f) {
    return !f.known && !f.is_assumed && f.get_invocation().property == invocation.property &&
           is_match(f);
  });
  return last == findings.rend() ? nullptr : &*last;
}

constexpr auto kMatchAny = [](const Finding&) { return true; };

Finding* find_explaining_finding(std::vector<Finding>& findings, const TestInvocation& invocation,
                                 const FailureKind& kind) {
  const auto found = std::ranges::find_if(
      findings, [&](const Finding& f) { return explains_failure(f, invocation, kind); });
  return found == findings.end() ? nullptr : &*found;
}

Finding* find_compatible_fault(std::vector<Finding>& findings, const FailureKind& kind) {
  const auto found = std::ranges::find_if(findings, [&](const Finding& f) {
    return !f.known && !f.is_assumed && are_kinds_compatible(f.kind, kind);
  });
  return found == findings.end() ? nullptr : &*found;
}

std::vector<const Finding*> get_last_group(const BackendResult& result) {
  for (const std::vector<const Finding*>& group : result.group_findings()) {
    if (group[0]->group == result.findings.back().group) return group;
  }
  return {};
}

// Such as "precision" for "precision=tf32".
std::string get_declaration_key(const std::string& declaration) {
  return declaration.substr(0, declaration.find('='));
}

}  // namespace

Finding* find_matching_finding(std::vector<Finding>& findings, const TestInvocation& invocation,
                               const FailureKind& kind) {
  // Each failing property gets its own token, unless its cases take seconds to shrink.
  if (!get_property(invocation.property).has_production_shapes() &&
      !find_last_for_property(findings, invocation, kMatchAny))
    return nullptr;
  return find_explaining_finding(findings, invocation, kind);
}

void add_finding(std::vector<Finding>& findings, Finding finding) {
  const auto related = std::ranges::find_if(
      findings, [&](const Finding& f) { return !f.known && has_same_cause(f, finding); });
  finding.group = related == findings.end() ? std::ssize(findings) : related->group;
  findings.push_back(std::move(finding));
}

bool needs_base_reproduction(std::span<const Finding> earlier, const Finding& finding) {
  return is_standalone(finding) && std::ranges::none_of(earlier, [&](const Finding& f) {
           return f.get_invocation().property != finding.get_invocation().property &&
                  explains_failure(f, finding.get_invocation(), finding.kind);
         });
}

WaitPolicy FailureTracker::get_wait_policy() const {
  const bool has_hang = std::ranges::any_of(
      result_.findings, [](const Finding& f) { return !f.known && f.kind == FailureType::kHang; });
  return has_hang ? WaitPolicy::kNominal : WaitPolicy::kExtended;
}

Verdict FailureTracker::rerun_killed_invocation(const TestInvocation& invocation) {
  Verdict verdict = target_.acquire_worker()->run_invocation(invocation);
  if (!verdict.was_killed) {
    ++result_.not_judged["rerun: the system killed a worker, as when it is out of memory"];
    return verdict;
  }
  // A naive kernel allocates about three float32 copies of the scores.
  const Case& c = invocation.c;
  const double score_bytes = 12.0 * c.batch * c.heads * c.q_len * c.kv_len;
  if (estimate_memory_bytes(c) + score_bytes < kSmallCaseBytes) return verdict;
  result_.error = format_string(
      "the system killed two workers, as when it is out of memory, on {}; lower --jobs or limit "
      "the sizes with --where",
      describe_case(c, target_.get_type()));
  return {.status = Status::kSkipped, .message = "the system killed the worker twice"};
}

bool FailureTracker::deduplicate_failure(const TestInvocation& invocation, const Verdict& verdict,
                                         int64_t index) {
  Finding* finding = find_matching_finding(result_.findings, invocation, verdict.kind);
  // A token for each property is not worth a slow backend's time.
  if (!finding && target_.is_slow)
    finding = find_explaining_finding(result_.findings, invocation, verdict.kind);
  if (!finding && target_.is_slow && target_.minimization_seconds > kMaxSlowMinimizationSeconds)
    finding = find_compatible_fault(result_.findings, verdict.kind);
  if (!finding && minimization_count_ >= kMaxMinimizations)
    finding = find_last_for_property(result_.findings, invocation, kMatchAny);
  if (!finding) return false;
  ++finding->cases;
  if (target_.config.shard.count > 1 && finding->sightings.size() < kMaxDuplicates)
    finding->sightings.push_back({index, invocation, verdict.kind});
  return true;
}

void FailureTracker::minimize_failure(const Failure& failure) {
  const size_t earlier_count = result_.findings.size();
  if (add_minimized_findings(failure)) announce_last_group(earlier_count);
}

bool FailureTracker::minimize_and_assume(const Failure& failure) {
  const size_t earlier_count = result_.findings.size();
  const Clock::time_point start = Clock::now();
  const bool has_new_finding = add_minimized_findings(failure);
  target_.minimization_seconds += get_seconds_since(start);
  if (!has_new_finding) return false;
  if (target_.config.assumes_conventions && assume_last_group()) return true;
  announce_last_group(earlier_count);
  return false;
}

void FailureTracker::announce_last_group(size_t earlier_count) {
  const std::vector<const Finding*> group = get_last_group(result_);
  const auto get_index = [&](const Finding* f) -> size_t { return f - result_.findings.data(); };
  if (std::ranges::any_of(group, [&](const Finding* f) { return get_index(f) < earlier_count; }))
    return;
  result_.findings[get_index(group[0])].is_announced = true;
  target_.listener.report_finding(*group[0]);
}

bool FailureTracker::assume_last_group() {
  const std::vector<const Finding*> group = get_last_group(result_);
  Finding& representative = result_.findings[group[0] - result_.findings.data()];
  const std::string declaration = representative.diagnosis.declaration;
  Assumptions& assumptions = result_.assumptions;
  if (is_convention(group)) {
    // A kernel that alternates between two conventions follows neither.
    if (std::ranges::count(assumptions.declarations, declaration) > 0) return false;
    assumptions.declarations.push_back(declaration);
    target_.add_declaration(declaration);
  } else if (is_dtype_limit(group) && assumptions.where.empty() &&
             find_case(target_.get_possible_cases() + Constraint(representative.avoid))) {
    assumptions.where = representative.avoid;
    target_.add_limit(Constraint(assumptions.where));
  } else {
    return false;
  }
  minimizer_.reload_settings();
  // The group becomes exactly the findings that the assumption explains.
  const int64_t old_group = representative.group;
  const int64_t assumed_group = &representative - result_.findings.data();
  std::optional<int64_t> remaining_group;
  for (Finding& f : result_.findings) {
    if (f.known) continue;
    const bool is_explained =
        &f == &representative ||
        (f.is_assumed
             ? get_declaration_key(f.diagnosis.declaration) == get_declaration_key(declaration)
             : is_explained_by_assumption(f, declaration, old_group));
    if (is_explained) {
      f.is_assumed = true;
      f.is_announced = &f == &representative;
      f.diagnosis.declaration = declaration;
      f.group = assumed_group;
    } else if (f.group == old_group) {
      if (!remaining_group) remaining_group = &f - result_.findings.data();
      f.group = *remaining_group;
      if (f.diagnosis.declaration == declaration) f.diagnosis.declaration.clear();
    }
  }
  target_.listener.report_finding(representative);
  return true;
}

bool FailureTracker::is_explained_by_assumption(const Finding& finding,
                                                const std::string& declaration, int64_t group) {
  if (!is_standalone(finding) || finding.kind.is_error() || finding.kind == FailureType::kCrash ||
      finding.kind == FailureType::kHang)
    return false;
  if (declaration.empty())
    return !Constraint(result_.assumptions.where).is_satisfied_by(finding.get_invocation().c) &&
           finding.group == group;
  return !minimizer_.is_still_failing(finding);
}

bool FailureTracker::add_minimized_findings(const Failure& failure) {
  if (target_.config.skips_minimization) {
    record_unminimized_failure(failure);
    return false;
  }
  target_.listener.report_minimization(failure.invocation);
  ++minimization_count_;
  // Minimizing a call history is slow, so it is done only once.
  const auto stateful_finding = std::ranges::find_if_not(
      result_.findings, [](const Finding& f) { return f.known || is_standalone(f); });
  if (stateful_finding != result_.findings.end() &&
      are_kinds_compatible(stateful_finding->kind, failure.verdict.kind) &&
      find_last_for_property(result_.findings, failure.invocation, kMatchAny) &&
      !minimizer_.fails_in_isolation(failure)) {
    ++stateful_finding->cases;
    return false;
  }
  Finding finding;
  try {
    finding = minimizer_.minimize_failure(failure);
  } catch (...) {
    record_unminimized_failure(failure);
    throw;
  }
  // Added provisionally, in case the run ends during minimize_with_base_property().
  add_finding(result_.findings, finding);
  std::optional<Finding> base_finding = minimize_with_base_property(finding);
  result_.findings.pop_back();
  if (failure.verdict.fatal && is_standalone(finding)) {
    fatal_triggers_.push_back(finding.trigger);
    target_.exclude_cases(finding.trigger);
  }
  const bool is_derived_call =
      base_finding && base_finding->first_case != finding.get_invocation().c;
  if (base_finding) add_finding(result_.findings, std::move(*base_finding));
  add_finding(result_.findings, std::move(finding));
  // The derived call's trigger need not hold for the original case.
  if (is_derived_call) result_.findings.back().group = result_.findings.rbegin()[1].group;
  return true;
}

void FailureTracker::record_unminimized_failure(const Failure& failure) {
  Finding finding = minimizer_.make_finding(failure);
  finding.confirmed = false;
  finding.unfinished = true;
  finding.group = std::ssize(result_.findings);
  result_.findings.push_back(std::move(finding));
}

std::optional<Finding> FailureTracker::minimize_with_base_property(const Finding& finding) {
  // The last element is `finding` itself.
  const auto earlier = std::span(result_.findings).first(result_.findings.size() - 1);
  if (!needs_base_reproduction(earlier, finding)) return std::nullopt;
  const std::optional<Failure> failure = minimizer_.reproduce_with_base_property(finding);
  if (!failure) return std::nullopt;
  Finding base_finding = minimizer_.minimize_failure(*failure);
  // A stateful backend may have failed only because of earlier calls.
  if (!is_standalone(base_finding)) return std::nullopt;
  // The case is not part of the plan, so it is counted only if the run ends here.
  if (target_.config.fail_fast) result_.record_verdict(failure->invocation, failure->verdict);
  base_finding.cases = 0;
  return base_finding;
}

bool FailureTracker::is_likely_fatal(const Case& c) const {
  return std::ranges::any_of(fatal_triggers_,
                             [&](const Constraint& trigger) { return trigger.is_satisfied_by(c); });
}

}  // namespace attncheck
