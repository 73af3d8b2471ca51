// Distinguishes a call that will never return from one that is slow.
#pragma once

#include <cstdint>
#include <optional>

#include "base/clock.h"
#include "base/process.h"
#include "engine/executor.h"

namespace attncheck {

// In seconds since a call began. Reaching any of them is a hang.
struct HangLimits {
  double idle = 0;  // with every thread of the process tree blocked
  double cpu = 0;   // of the worker's own processor time
  double wall = 0;  // in any state, such as when a child process spins
  bool is_conclusive = false;
};

// `timeout` is that of a small call, and `size_factor` scales it for a larger one.
HangLimits compute_hang_limits(WaitPolicy policy, double timeout, double size_factor);

class HangDetector {
 public:
  // Starts timing a new call.
  void reset_timers(const Process& process);
  // Samples `process`. Returns the failure once the call has reached one of `limits`.
  std::optional<Verdict> poll_process(const Process& process, const HangLimits& limits);

 private:
  Clock::time_point last_sample_;
  double start_cpu_seconds_ = 0;
  double wall_seconds_ = 0;
  double idle_seconds_ = 0;
};

}  // namespace attncheck
