// The classes of failure that a ledger entry can match.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "harness/verdict.h"

namespace attncheck {

enum class FailureClass : uint8_t { kValue, kNotFinite, kZeros, kError, kCrash, kHang };
using FailureClasses = std::set<FailureClass>;

// `kind` and `is_zero_output` are those of a failure on `c`.
FailureClass classify_failure(const FailureKind& kind, bool is_zero_output, const Case& c);
inline FailureClass classify_failure(const Verdict& verdict) {
  return classify_failure(verdict.kind, verdict.is_zero_output, verdict.last_call);
}

// Such as "value, crash".
std::string format_failure_classes(const FailureClasses& classes);
// Throws InputError.
FailureClasses parse_failure_classes(const std::string& list);

// Infers the classes of an entry without "kind" (release 0.1) from `token_class`, the current
// failure class of its token. Returns none if `reason` describes a different class.
FailureClasses infer_failure_classes(const std::string& reason, const Case& token_case,
                                     FailureClass token_class);

}  // namespace attncheck
