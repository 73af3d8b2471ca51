#include "engine/run_verdict.h"

#include <algorithm>
#include <map>

#include "base/strings.h"
#include "spec/prover.h"

namespace attncheck {
namespace {

void check_core_properties(const RunEvidence& evidence, std::vector<std::string>& reasons) {
  std::map<std::string, std::vector<std::string>> unevaluated_by_cause;
  std::vector<std::string> time_limited_names;
  for (const PropertyResult& p : evidence.properties) {
    const Property& definition = get_property(p.name, evidence.target_type);
    if (!p.applies || definition.tier != Tier::kCore) continue;
    // A known fault can cover a narrow domain, as an incorrect causal mask covers no-future's.
    if (p.has_known_failure && *definition.domain != '\0') continue;
    if (evidence.is_shard && p.get_attempted_count() == 0 && p.not_checked.empty()) continue;
    if (p.get_evaluated_count() == 0) {
      unevaluated_by_cause[p.not_checked].push_back(p.name);
    } else if (evidence.stop_cause == StopCause::kTimeLimit &&
               p.get_evaluated_count() < kMinTimedCases) {
      time_limited_names.push_back(p.name);
    }
  }
  for (const auto& [cause, names] : unevaluated_by_cause) {
    reasons.push_back(format_string("{} for {}{}", kNoEvaluatedCaseReason,
                                    join_strings(names, ", "),
                                    cause.empty() ? "" : " (" + cause + ")"));
  }
  if (!time_limited_names.empty()) {
    reasons.push_back(format_string("--time left fewer than {} cases for {}", kMinTimedCases,
                                    join_strings(time_limited_names, ", ")));
  }
}

void check_refusals(const RefusalSummary& refusals, std::vector<std::string>& reasons) {
  if (refusals.unexplained > refusals.accepted) {
    reasons.push_back(format_string(
        "the backend accepted {} and refused {} that no simple limit explains; state its limits "
        "with `supports` or --where",
        format_count(refusals.accepted, "case"), refusals.unexplained));
  } else if (refusals.long_refused > 0 && refusals.long_accepted == 0) {
    reasons.push_back(format_string(
        "the backend refused every case with over {} keys; if intended, state its limit with "
        "`supports` or --where",
        kShortKeyLength));
  }
}

}  // namespace

void PropertyResult::record_verdict(const Verdict& verdict) {
  int64_t* const counts[] = {&passed, &failed, &unsupported, &vacuous, &skipped};
  ++*counts[static_cast<int>(verdict.status)];
  if (verdict.is_inapplicable || get_evaluated_count() > 0) applies = get_evaluated_count() > 0;
  if (verdict.status == Status::kPassed) margin = std::max(margin, verdict.margin);
}

VerdictDecision decide_verdict(const RunEvidence& evidence) {
  if (evidence.has_failure) return {RunVerdict::kFail};
  if (!evidence.error.empty()) return {RunVerdict::kIncomplete, evidence.error};
  if (evidence.stop_cause == StopCause::kSignal) return {RunVerdict::kIncomplete, "interrupted"};
  std::vector<std::string> reasons;
  check_core_properties(evidence, reasons);
  const auto has_no_pass = [](const PropertyResult& p) { return p.passed == 0; };
  if (reasons.empty() && std::ranges::all_of(evidence.properties, has_no_pass))
    reasons.emplace_back(kNoEvaluatedCaseReason);
  check_refusals(evidence.refusals, reasons);
  if (!evidence.inferred_limits.get_clauses().empty() &&
      is_provably_unsatisfiable(evidence.inferred_limits +
                                Constraint(format_string("kv_len>{}", kShortKeyLength)))) {
    reasons.push_back(format_string(
        "the kernel's limits exclude every case with over {} keys; if intended, state them in a "
        "contract with `attncheck init`",
        kShortKeyLength));
  }
  if (reasons.empty()) return {};
  if (evidence.stop_cause == StopCause::kTimeLimit) reasons.emplace_back("allow more --time");
  return {RunVerdict::kIncomplete, join_strings(reasons, "; ")};
}

const char* get_verdict_name(RunVerdict verdict) {
  constexpr const char* kNames[] = {"pass", "fail", "incomplete"};
  return kNames[static_cast<int>(verdict)];
}

}  // namespace attncheck
