#include "engine/run_loop.h"

namespace attncheck {

bool run_loop(InvocationSource& source, const RunLimits& limits, TestTarget& target,
              BackendResult& result) {
  const auto should_fail_fast = [&] { return target.config.fail_fast && result.has_new_failure(); };
  if (should_fail_fast()) return false;
  const Deadline deadline(limits.seconds);
  int64_t invocation_count = 0;
  bool is_finishing = false;
  bool is_out_of_time = false;
  while (true) {
    if (const std::optional<EvaluatedInvocation> evaluated = source.take_result()) {
      result.record_verdict(evaluated->invocation, evaluated->verdict);
      target.listener.report_progress(++invocation_count, limits.expected_count, result);
      if (evaluated->verdict.is_failed()) {
        source.record_failure(*evaluated);
        if (should_fail_fast()) break;
      }
    } else if (is_finishing || (!source.advance_invocations(deadline) && !deadline.has_expired())) {
      break;
    }
    if (!is_finishing && (deadline.has_expired() || invocation_count >= limits.invocation_count)) {
      is_finishing = true;
      is_out_of_time = deadline.has_expired();
      source.finish_running_calls();
    }
  }
  return is_out_of_time;
}

}  // namespace attncheck
