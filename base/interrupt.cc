#include "base/interrupt.h"

#include <poll.h>

#include <csignal>
#include <initializer_list>

#include "base/cancellation.h"
#include "base/clock.h"

namespace attncheck {
namespace {

volatile std::sig_atomic_t caught_signal = 0;

}  // namespace

void install_signal_handlers() {
  struct sigaction action = {};
  action.sa_handler = [](int signal_number) { caught_signal = signal_number; };
  action.sa_flags = SA_RESTART;
  for (const int signal_number : {SIGINT, SIGTERM, SIGHUP})
    sigaction(signal_number, &action, nullptr);
  // With output piped into `head`, the report files must still be written.
  std::signal(SIGPIPE, SIG_IGN);
}

int get_interrupt_signal() { return caught_signal; }

void throw_if_interrupted() {
  if (caught_signal != 0) throw Interrupted{};
}

void wait_until_readable(const std::vector<int>& descriptors, std::chrono::milliseconds timeout) {
  std::vector<pollfd> requests(descriptors.size());
  for (size_t i = 0; i < descriptors.size(); ++i) requests[i] = {descriptors[i], POLLIN, 0};
  if (!requests.empty()) poll(requests.data(), requests.size(), static_cast<int>(timeout.count()));
  throw_if_interrupted();
}

bool run_with_time_limit(double seconds, const std::function<void()>& search) {
  struct TimeLimitReached {};
  const CancellationScope scope([seconds, start = Clock::now(), poll_count = 0U]() mutable {
    throw_if_interrupted();
    // Reading the clock costs about as much as a short step of a search.
    if (++poll_count % 8 == 0 && get_seconds_since(start) >= seconds) throw TimeLimitReached{};
  });
  try {
    search();
    return true;
  } catch (const TimeLimitReached&) {
    return false;
  }
}

}  // namespace attncheck
