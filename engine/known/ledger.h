// The file format of the ledger of known failures.
#pragma once

#include <string>
#include <vector>

#include "engine/known/failure_class.h"
#include "harness/target_type.h"
#include "spec/token.h"

namespace attncheck {

inline constexpr size_t kMaxLedgerBytes = size_t{16} << 20;
inline constexpr size_t kMaxEntriesPerBackend = 2000;

struct KnownFailure {
  std::string backend;
  std::vector<std::string> properties;  // empty for all properties
  Constraint constraint;
  std::string reason;
  std::vector<TestInvocation> invocations;  // parsed from its token
  FailureClasses kinds;                     // empty if the entry does not state them

  bool applies_to_property(const std::string& property) const;
  bool covers_invocation(const TestInvocation& invocation) const {
    return applies_to_property(invocation.property) && constraint.is_satisfied_by(invocation.c);
  }
};

// Throws InputError.
std::vector<KnownFailure> load_ledger(const std::string& path);
// Returns the entries for `backend`. An entry with a plugin's file name applies in any directory,
// unless the name is in `bundled_names`. Throws InputError beyond kMaxEntriesPerBackend.
std::vector<KnownFailure> select_backend_entries(const std::vector<KnownFailure>& ledger,
                                                 const std::string& backend,
                                                 const std::vector<std::string>& bundled_names);
// Returns the `backend` value for a new entry.
std::string get_ledger_name(const std::string& backend,
                            const std::vector<std::string>& bundled_names);

// Parses the text of a ledger. Throws InputError.
std::vector<KnownFailure> parse_ledger(const std::string& contents);
// Returns `contents` with `entries` appended, preserving its comments and formatting.
std::string append_entries(const std::string& contents, const std::vector<KnownFailure>& entries);
std::string compute_ledger_digest(const std::vector<KnownFailure>& ledger);

// Parses `token`, and checks each invocation against its property's domain. Throws InputError.
std::vector<TestInvocation> resolve_token(const std::string& token);
// The stricter domain check, for use once `target_type` is known. Throws InputError.
void require_in_domain(const TestInvocation& invocation, TargetType target_type);

}  // namespace attncheck
