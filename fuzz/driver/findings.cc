#include "fuzz/driver/findings.h"

#include <algorithm>

#include "base/strings.h"
#include "engine/known/ledger_check.h"

namespace attncheck {
namespace {

// Returns the source location of frame #0 of the sanitizer report in `message`, or "" if absent.
std::string find_top_frame(const std::string& message) {
  for (const std::string& line : split_string(message, "\n")) {
    const std::vector<std::string> columns = split_string(line);
    if (columns.size() > 2 && columns[0] == "#0") return columns.back();
  }
  return "";
}

// Returns a constraint that excludes cases similar to `crash`, given a `duplicate` that also
// crashed. A trigger matches every size at or above the shrunk size, so a field that is equal in
// both cases is narrowed to that value.
Constraint make_crash_exclusion(const Finding& crash, const Case& duplicate) {
  if (!crash.confirmed || crash.invocations.size() > 1) return {};
  const Case& shrunk_case = crash.get_invocation().c;
  Constraint region = crash.trigger;
  for (const Field& f : get_fields()) {
    const bool is_relevant = f.role == Role::kSize
                                 ? !f.is_default(shrunk_case) || crash.trigger.get_clauses().empty()
                                 : f.role == Role::kOption && !f.is_default(shrunk_case);
    if (is_relevant && f.get_value(shrunk_case) == f.get_value(duplicate))
      region += Constraint(f.name + "=" + f.format_value(f.get_value(shrunk_case)));
  }
  return region.get_clauses().empty() ? Constraint("batch<1") : region.make_negation();
}

}  // namespace

FuzzFindings::FuzzFindings(TestTarget& fuzzed_target, TestTarget& uninstrumented_target,
                           const Corpus& corpus, BackendResult& result)
    : fuzzed_target_(fuzzed_target),
      uninstrumented_target_(uninstrumented_target),
      corpus_(corpus),
      result_(result),
      fuzzed_tracker_(fuzzed_target, result),
      uninstrumented_tracker_(uninstrumented_target, result) {}

void FuzzFindings::replay_stored_findings() {
  check_known_failures(fuzzed_target_, result_);
  for (const TokenFile& file : read_tokens(corpus_.get_findings_directory())) {
    if (fuzzed_target_.config.fail_fast && result_.has_new_failure()) return;
    replay_stored_findings(file);
  }
}

void FuzzFindings::replay_stored_findings(const TokenFile& file) {
  const bool was_running = Corpus::is_running_file(file.path);
  if (file.invocations.empty()) {
    if (!was_running)
      ++result_.not_judged["stored finding that is not a token: " + file.path.string()];
  } else {
    const TestInvocation& invocation = file.invocations.back();
    const bool is_selected =
        std::ranges::count(result_.properties, invocation.property, &PropertyResult::name) > 0;
    if (!is_selected ||
        !fuzzed_target_.get_search_space(invocation.property).is_satisfied_by(invocation.c))
      return;
    const Verdict verdict = fuzzed_target_.acquire_worker()->run_invocations(file.invocations);
    result_.record_verdict(invocation, verdict);
    if (verdict.is_failed())
      record_failure(
          {invocation, verdict, 0, {file.invocations.begin(), file.invocations.end() - 1}});
  }
  // A finding that now passes is retained as a regression test.
  if (was_running) std::filesystem::remove(file.path);
}

Finding* FuzzFindings::find_earlier_crash(const Failure& failure) {
  const auto found = std::ranges::find_if(result_.findings, [&](const Finding& finding) {
    return !finding.known && finding.kind == failure.verdict.kind &&
           finding.trigger.is_satisfied_by(failure.invocation.c) &&
           find_top_frame(finding.message) == find_top_frame(failure.verdict.message);
  });
  return found == result_.findings.end() ? nullptr : &*found;
}

void FuzzFindings::record_failure(const Failure& failure) {
  const Verdict& verdict = failure.verdict;
  if (!verdict.fatal && uninstrumented_tracker_.deduplicate_failure(failure.invocation, verdict))
    return;
  if (verdict.fatal) exclude_shape(failure.invocation.c);
  if (Finding* earlier = verdict.fatal ? find_earlier_crash(failure) : nullptr) {
    ++earlier->cases;
    safe_constraint_ += make_crash_exclusion(*earlier, failure.invocation.c);
    return;
  }
  const std::filesystem::path unshrunk_path = corpus_.store_finding({failure.invocation});
  // The uninstrumented build shrinks faster and replays anywhere, but gives no stack trace for a
  // crash.
  const bool uses_uninstrumented_target =
      &uninstrumented_target_ == &fuzzed_target_ || verdict.kind == FailureType::kHang ||
      (!verdict.fatal &&
       uninstrumented_target_.acquire_worker()->run_invocation(failure.invocation).kind ==
           verdict.kind);
  const size_t previous_finding_count = result_.findings.size();
  (uses_uninstrumented_target ? uninstrumented_tracker_ : fuzzed_tracker_)
      .minimize_failure(failure);
  // A duplicate failure adds no finding.
  if (result_.findings.size() == previous_finding_count) return;
  const Finding& finding = result_.findings.back();
  if (corpus_.store_finding(finding.invocations) != unshrunk_path)
    std::filesystem::remove(unshrunk_path);
  if (verdict.fatal) safe_constraint_ += make_crash_exclusion(finding, failure.invocation.c);
}

void FuzzFindings::exclude_shape(const Case& c) {
  Constraint exact_shape;
  for (const Field& f : get_fields()) {
    if (f.role == Role::kSize)
      exact_shape += Constraint(format_string("{}={}", f.name, f.get_value(c)));
  }
  safe_constraint_ += exact_shape.make_negation();
}

}  // namespace attncheck
