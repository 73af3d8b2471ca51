// Reports for a terminal or a log: plain ASCII, with no colour.
#pragma once

#include <string>

#include "base/printable.h"
#include "engine/known/ledger.h"
#include "engine/results.h"

namespace attncheck {

// Formats the case, failure message, diagram, cause and replay command of `finding`.
std::string format_finding(const Finding& finding);
// Like format_finding(), with a heading that says whether it is a fault or a convention.
std::string format_finding_with_heading(const Finding& finding);
// With `omits_announced`, a finding that the reader has already seen gets only its heading.
std::string format_backend_result(const BackendResult& backend, const Report& report,
                                  bool omits_announced = false);
// Returns a line such as "PASS naive: 15074 cases passed in 2.1 s", then the scope or the reason.
std::string format_verdict(const BackendResult& backend);

// Formats the outcome of `replay`. `invocation` is the token's last invocation.
std::string format_replay(const BackendResult& backend, const TestInvocation& invocation);
// Formats the entries that --write-known added to the ledger at `path`.
std::string format_added_entries(const std::string& path, const std::vector<KnownFailure>& added);

// Text fragments shared with the other report formats.
std::string format_unconfirmed_note(const Finding& finding);
std::string format_run_settings(const Report& report);
std::string format_declarations(const BackendResult& backend);
std::string format_coverage(const Coverage& coverage);
std::string format_not_checked(const BackendResult& backend);
std::string format_fixed_entry(const FixedEntry& entry);
// Formats `counts` in descending order, such as "12 fused, 3 math".
std::string format_frequencies(const std::map<std::string, int64_t>& counts,
                               std::string_view separator);

// Formats `label` followed by `content`, wrapped to 100 columns.
std::string format_labelled(const std::string& label, const std::string& content);
}  // namespace attncheck
