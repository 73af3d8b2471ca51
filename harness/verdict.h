// The result of evaluating a property on one case.
#pragma once

#include <cstdint>
#include <string>

#include "harness/failure_kind.h"
#include "spec/case.h"

namespace attncheck {

// Only kPassed counts as a pass.
enum class Status : uint8_t {
  kPassed,
  kFailed,
  kUnsupported,  // the backend declined a call
  kVacuous,      // nothing was compared, or the bound exceeded the values
  kSkipped       // the property requires calls that violate the constraints
};

struct Verdict {
  Status status = Status::kPassed;
  FailureKind kind;
  std::string message;  // the failure, or the reason that the case was not evaluated
  double margin = 0;    // the maximum ratio of error to bound
  std::string path;     // the code path that the backend reported
  bool fatal = false;   // the process must not run another case

  Case last_call;  // of a failure: a property may derive calls that differ from its case

  bool is_zero_output = false;    // the failure is an output of zeros only, on ordinary values
  uint32_t stated_precision = 0;  // undeclared precision classes in the backend's replies
  double compile_seconds = 0;     // that the backend reported for these calls
  bool is_inapplicable = false;   // skipped because the backend supports no case of the property
  double seconds = 0;             // the wall time of the evaluation; the worker sets it
  // The supervisor sets these.
  bool is_inconclusive_timeout = false;  // the timeout was too short to confirm a hang
  bool was_killed = false;               // by SIGKILL, as when the system is out of memory

  bool is_failed() const { return status == Status::kFailed; }
};

// Thrown to end a property early. evaluate_property() catches it.
struct PropertyAbort {
  Verdict verdict;
};

[[noreturn]] inline void fail_property(FailureKind kind, std::string message) {
  throw PropertyAbort{{Status::kFailed, std::move(kind), std::move(message)}};
}

[[noreturn]] inline void abort_property(Status status, std::string reason) {
  throw PropertyAbort{{.status = status, .message = std::move(reason)}};
}

}  // namespace attncheck
