#include "engine/executor.h"

#include <algorithm>

#include "base/interrupt.h"

namespace attncheck {

const WorkerSettings& Worker::get_settings() const {
  static const WorkerSettings defaults;
  return settings_ ? *settings_ : defaults;
}

Verdict Worker::run_invocations(std::span<const TestInvocation> invocations, WaitPolicy policy) {
  Verdict last_verdict;
  while (!invocations.empty() && !needs_restart_) {
    const size_t count = std::min<size_t>(invocations.size(), kBatchSize);
    submit_invocations(invocations.first(count), policy);
    invocations = invocations.subspan(count);
    std::optional<std::vector<Verdict>> verdicts;
    while (!verdicts) {
      wait_for_workers({this});
      verdicts = poll_verdicts();
    }
    last_verdict = verdicts->back();
  }
  return last_verdict;
}

void wait_for_workers(const std::vector<Worker*>& workers) {
  std::vector<int> descriptors(workers.size());
  std::ranges::transform(workers, descriptors.begin(), &Worker::get_descriptor);
  if (std::ranges::count(descriptors, -1) > 0) descriptors.clear();
  wait_until_readable(descriptors, std::chrono::milliseconds(20));
}

}  // namespace attncheck
