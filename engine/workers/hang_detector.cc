#include "engine/workers/hang_detector.h"

#include <algorithm>

#include "base/process_tree.h"
#include "base/strings.h"

namespace attncheck {
namespace {

constexpr double kBriefFraction = 1.0 / 40;
// Lower bounds, so that a small --timeout does not report a pause or a compilation as a hang.
constexpr double kMinIdleSeconds = 5;
constexpr double kMinCpuSeconds = 20;
constexpr double kMinSampleSeconds = 0.015;
// A longer interval means that the supervisor was busy or suspended, and took no samples.
constexpr double kMaxSampleSeconds = 0.5;

}  // namespace

HangLimits compute_hang_limits(WaitPolicy policy, double timeout, double size_factor) {
  const double nominal =
      timeout * size_factor * (policy == WaitPolicy::kBrief ? kBriefFraction : 1);
  if (policy != WaitPolicy::kExtended) return {nominal, nominal, 4 * nominal};
  const double cpu = std::max(kMinCpuSeconds, 4 * nominal + 6 * timeout);
  return {std::max(kMinIdleSeconds, 2 * nominal + 4 * timeout), cpu, 6 * cpu, true};
}

void HangDetector::reset_timers(const Process& process) {
  *this = {};
  last_sample_ = Clock::now();
  start_cpu_seconds_ = process.get_cpu_seconds();
}

std::optional<Verdict> HangDetector::poll_process(const Process& process,
                                                  const HangLimits& limits) {
  const double elapsed = std::min(get_seconds_since(last_sample_), kMaxSampleSeconds);
  if (elapsed < kMinSampleSeconds) return std::nullopt;
  last_sample_ = Clock::now();
  wall_seconds_ += elapsed;
  if (!has_active_thread(process.get_pid())) idle_seconds_ += elapsed;
  // With several threads, CPU time can exceed wall time.
  const double cpu_seconds =
      std::min(process.get_cpu_seconds() - start_cpu_seconds_, wall_seconds_);
  const bool is_blocked = idle_seconds_ >= limits.idle;
  if (!is_blocked && cpu_seconds < limits.cpu && wall_seconds_ < limits.wall) return std::nullopt;
  const bool is_spinning = cpu_seconds >= limits.cpu;
  return Verdict{
      .status = Status::kFailed,
      .kind = FailureType::kHang,
      .message = format_string(
          "a call did not return within {:.3g} s{}; --timeout allows more",
          is_blocked ? limits.idle : (is_spinning ? limits.cpu : limits.wall),
          is_blocked ? " with every thread blocked" : (is_spinning ? " of processor time" : "")),
      .fatal = true,
      .is_inconclusive_timeout = !limits.is_conclusive};
}

}  // namespace attncheck
