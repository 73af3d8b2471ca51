#include "base/cancellation.h"

#include <utility>

namespace attncheck {
namespace {

thread_local const CancellationScope* innermost_scope = nullptr;

}  // namespace

CancellationScope::CancellationScope(std::function<void()> callback)
    : callback_(std::move(callback)), outer_(std::exchange(innermost_scope, this)) {}

CancellationScope::~CancellationScope() { innermost_scope = outer_; }

void poll_cancellation() {
  if (innermost_scope) innermost_scope->callback_();
}

}  // namespace attncheck
