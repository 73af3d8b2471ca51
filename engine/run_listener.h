// Receives a run's progress. The engine itself prints nothing.
#pragma once

#include "engine/results.h"

namespace attncheck {

class RunListener {
 public:
  virtual ~RunListener() = default;

  // `total_count` is 0 if it is not known.
  virtual void report_progress(int64_t /*finished_count*/, int64_t /*total_count*/,
                               const BackendResult& /*result*/) {}
  virtual void report_minimization(const TestInvocation& /*failed_invocation*/) {}
  // Called for a new group of findings, or a new assumption, as soon as it is confirmed.
  virtual void report_finding(const Finding& /*finding*/) {}
};

}  // namespace attncheck
