#include "engine/known/ledger_writer.h"

#include <algorithm>

#include "base/files.h"
#include "base/printable.h"
#include "base/strings.h"

namespace attncheck {
namespace {

constexpr const char* kEmptyLedger = "{\n  \"format\": 1,\n  \"known\": []\n}\n";

// Entries widen if a fault recurs: size clauses are dropped first, and then all clauses.
constexpr int kRoundsWithSizes = 4;
constexpr int kRoundsWithOptions = 10;
constexpr int kMaxRounds = 40;

Constraint make_entry_constraint(const Finding& finding, int round) {
  Constraint constraint;
  for (const Clause& clause : finding.trigger.get_clauses()) {
    const bool is_size = clause.atoms[0].field->role == Role::kSize;
    if (round <= (is_size ? kRoundsWithSizes : kRoundsWithOptions) &&
        clause.is_satisfied_by(finding.get_invocation().c))
      constraint += Constraint(clause.to_string());
  }
  return constraint;
}

std::string make_entry_reason(const Finding& finding) {
  return make_printable(finding.diagnosis.cause.empty() ? get_first_line(finding.message)
                                                        : finding.diagnosis.cause);
}

}  // namespace

KnownFailureWriter::KnownFailureWriter(std::string path,
                                       const std::vector<KnownFailure>& initial_entries)
    : path_(std::move(path)), initial_contents_(kEmptyLedger) {
  const bool exists = has_contents(path_);
  std::vector<KnownFailure> existing_entries;
  if (exists) {
    existing_entries = load_ledger(path_);
    initial_contents_ = read_file(path_, kMaxLedgerBytes);
  }
  std::vector<KnownFailure> missing_entries;
  for (const KnownFailure& entry : initial_entries) {
    const bool is_present = std::ranges::any_of(existing_entries, [&](const KnownFailure& other) {
      return compute_ledger_digest({other}) == compute_ledger_digest({entry});
    });
    if (!is_present) missing_entries.push_back(entry);
  }
  initial_contents_ = append_entries(initial_contents_, missing_entries);
  if (!exists || !missing_entries.empty()) write_file(path_, initial_contents_);
}

bool KnownFailureWriter::add_result(const std::string& backend, const BackendResult& result) {
  const int round = ++round_counts_[result.name];
  round_start_index_ = added_entries_.size();
  for (const std::vector<const Finding*>& group : result.group_findings()) {
    const size_t group_start_index = added_entries_.size();
    for (const Finding* finding : group)
      add_finding_entry(backend, *finding, make_entry_constraint(*finding, round),
                        group_start_index);
  }
  if (!result.has_new_failure()) return false;
  write_file(path_, format_ledger());
  return round < kMaxRounds;
}

void KnownFailureWriter::add_finding_entry(const std::string& backend, const Finding& finding,
                                           const Constraint& constraint, size_t group_start_index) {
  const std::string& name = finding.get_invocation().property;
  const FailureClass failure_class =
      classify_failure(finding.kind, finding.is_zero_output, finding.get_invocation().c);
  const bool is_error = failure_class == FailureClass::kError;
  for (size_t i = 0; i < added_entries_.size(); ++i) {
    KnownFailure& entry = added_entries_[i];
    // Each error message needs its own token.
    if (entry.backend != backend || (is_error && token_kinds_[i] != finding.kind)) continue;
    if (entry.covers_invocation(finding.get_invocation())) {
      // An entry from an earlier round was already applied, and did not explain this failure.
      if (entry.kinds.insert(failure_class).second || i >= round_start_index_) return;
      continue;
    }
    // Another fault's entry, or an unconstrained one, may be much wider than this finding needs.
    const bool can_extend = i >= group_start_index && !entry.constraint.get_clauses().empty() &&
                            !constraint.get_clauses().empty() &&
                            entry.constraint.is_satisfied_by(finding.get_invocation().c);
    const bool is_same = entry.constraint.to_string() == constraint.to_string() &&
                         (i >= group_start_index || entry.reason == make_entry_reason(finding));
    if (!can_extend && !is_same) continue;
    entry.properties.push_back(name);
    entry.kinds.insert(failure_class);
    return;
  }
  added_entries_.push_back({backend,
                            {name},
                            constraint,
                            make_entry_reason(finding),
                            finding.invocations,
                            {failure_class}});
  token_kinds_.push_back(finding.kind);
}

}  // namespace attncheck
