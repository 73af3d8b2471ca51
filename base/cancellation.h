// Cancellation of a case search at a deadline or on a signal.
#pragma once

#include <functional>

namespace attncheck {

// Installs `callback` on this thread until the scope ends. It cancels the search by throwing.
class CancellationScope {
 public:
  explicit CancellationScope(std::function<void()> callback);
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;
  ~CancellationScope();

 private:
  friend void poll_cancellation();

  std::function<void()> callback_;
  const CancellationScope* outer_;
};

// Runs the callback of the innermost scope, if any. Called from loops of unbounded cost.
void poll_cancellation();

}  // namespace attncheck
