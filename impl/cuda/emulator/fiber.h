// Cooperatively scheduled execution contexts on one thread.
#pragma once

#include <cstddef>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

class Fiber {
 public:
  // Represents the calling thread's own stack.
  Fiber() = default;
  // Starts in `entry` when first switched to. That function must never return.
  explicit Fiber(void (*entry)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Call on the running fiber. Returns when another one switches back to it.
  void switch_to(Fiber& next);

 private:
  static void run_entry();
  void finish_switch();

  void (*entry_)() = nullptr;
  void* mapping_ = nullptr;
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
  // For AddressSanitizer.
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  [[maybe_unused]] void* fake_stack_ = nullptr;
};

}  // namespace emulator
