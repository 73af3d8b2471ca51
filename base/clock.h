// The clock for timeouts and budgets.
#pragma once

#include <chrono>
#include <cmath>

namespace attncheck {

using Clock = std::chrono::steady_clock;

inline double get_seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class Deadline {
 public:
  // Expires `seconds` from now, or never with the default.
  explicit Deadline(double seconds = HUGE_VAL) : seconds_(seconds) {}

  double get_remaining_seconds() const { return seconds_ - get_seconds_since(start_); }
  bool has_expired() const { return get_remaining_seconds() <= 0; }

 private:
  Clock::time_point start_ = Clock::now();
  double seconds_;
};

}  // namespace attncheck
