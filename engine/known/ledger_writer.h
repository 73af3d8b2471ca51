// Implements --write-known: appends ledger entries after each round of testing.
#pragma once

#include <map>

#include "engine/known/ledger.h"
#include "engine/results.h"

namespace attncheck {

class KnownFailureWriter {
 public:
  // Preserves the contents of `path`, and appends the `initial_entries` that it lacks. Throws
  // InputError.
  KnownFailureWriter(std::string path, const std::vector<KnownFailure>& initial_entries);

  // Adds entries named `backend` for the findings of `result`, and saves the file. Returns whether
  // another round is needed.
  bool add_result(const std::string& backend, const BackendResult& result);

  std::vector<KnownFailure> get_entries() const { return parse_ledger(format_ledger()); }
  const std::vector<KnownFailure>& get_added_entries() const { return added_entries_; }

 private:
  // The added entries from `group_start_index` onward belong to the group of `finding`.
  void add_finding_entry(const std::string& backend, const Finding& finding,
                         const Constraint& constraint, size_t group_start_index);
  std::string format_ledger() const { return append_entries(initial_contents_, added_entries_); }

  std::string path_;
  std::string initial_contents_;
  std::vector<KnownFailure> added_entries_;
  std::map<std::string, int> round_counts_;  // by backend
  std::vector<FailureKind> token_kinds_;     // the failure kind of each added entry's token
  size_t round_start_index_ = 0;             // in added_entries_
};

}  // namespace attncheck
