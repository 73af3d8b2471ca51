// A worker that evaluates each batch before submit_invocations() returns.
#pragma once

#include "engine/executor.h"

namespace attncheck {

class SynchronousWorker : public Worker {
 public:
  void submit_invocations(std::span<const TestInvocation> invocations,
                          WaitPolicy /*policy*/) final {
    verdicts_.clear();
    for (size_t i = 0; i < invocations.size() && !needs_restart_; ++i)
      needs_restart_ = verdicts_.emplace_back(evaluate_invocation(invocations[i])).fatal;
  }
  std::optional<std::vector<Verdict>> poll_verdicts() final { return verdicts_; }
  std::vector<Verdict> get_finished_verdicts() const final { return verdicts_; }
  uint64_t get_progress() const final { return 0; }

 protected:
  virtual Verdict evaluate_invocation(const TestInvocation& invocation) = 0;

 private:
  std::vector<Verdict> verdicts_;
};

}  // namespace attncheck
