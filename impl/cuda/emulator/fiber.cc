#include "fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <new>

#ifdef __x86_64__
// swapcontext() makes a system call, and a kernel switches once for each lane of each shuffle.
extern "C" void attncheck_switch_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl attncheck_switch_stacks
  .hidden attncheck_switch_stacks
  .type attncheck_switch_stacks, @function
attncheck_switch_stacks:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");
#endif

namespace emulator {
namespace {

constexpr size_t kStackBytes = size_t{128} * 1024;  // Large enough for a sanitizer's report.
constexpr size_t kGuardBytes = size_t{64} * 1024;

[[maybe_unused]] Fiber* previous_fiber = nullptr;
Fiber* running_fiber = nullptr;

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry) {
  mapping_ = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(mapping_, kGuardBytes, PROT_NONE);
  char* stack = static_cast<char*>(mapping_) + kGuardBytes;
  stack_ = stack;
  // Staggers the page offsets of the stacks, to avoid cache conflict misses.
  static size_t fiber_count = 0;
  stack_bytes_ = kStackBytes - fiber_count++ % 64 * 64;
#ifdef __x86_64__
  // Builds a suspended frame: 6 registers, the resume address, and a null return address that
  // terminates stack traces.
  void** frame = reinterpret_cast<void**>(stack + stack_bytes_) - 8;
  frame[6] = reinterpret_cast<void*>(run_entry);
  stack_pointer_ = static_cast<void*>(frame);
#else
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = stack, .ss_size = stack_bytes_};
  makecontext(&context_, run_entry, 0);
#endif
}

Fiber::~Fiber() {
  if (!mapping_) return;
  ASAN_UNPOISON_MEMORY_REGION(stack_, stack_bytes_);
  munmap(mapping_, kGuardBytes + kStackBytes);
}

void Fiber::switch_to(Fiber& next) {
  running_fiber = &next;
#ifdef __SANITIZE_ADDRESS__
  previous_fiber = this;
  __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
#endif
#ifdef __x86_64__
  attncheck_switch_stacks(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
  finish_switch();
}

void Fiber::run_entry() {
  running_fiber->finish_switch();
  running_fiber->entry_();
}

void Fiber::finish_switch() {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(fake_stack_, &previous_fiber->stack_,
                                  &previous_fiber->stack_bytes_);
#endif
}

}  // namespace emulator
