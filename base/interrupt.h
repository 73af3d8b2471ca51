// Graceful shutdown on SIGINT, SIGTERM and SIGHUP, so that the report is still written.
#pragma once

#include <chrono>
#include <functional>
#include <vector>

namespace attncheck {

// Thrown after a signal by code that waits for a worker or searches for a case.
struct Interrupted {};

void install_signal_handlers();
// The number of the signal that was caught, or 0.
int get_interrupt_signal();
void throw_if_interrupted();

// Returns when one of `descriptors` is readable, or after `timeout`. Throws Interrupted.
void wait_until_readable(const std::vector<int>& descriptors, std::chrono::milliseconds timeout);

// Runs `search`, and cancels it in poll_cancellation() after `seconds`. Returns whether it
// finished. Throws Interrupted if a signal is caught.
bool run_with_time_limit(double seconds, const std::function<void()>& search);

}  // namespace attncheck
