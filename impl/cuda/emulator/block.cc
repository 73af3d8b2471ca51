// Each thread is a fiber. One warp runs at a time, lane by lane, until it reaches a barrier. This
// maximizes the skew between warps, so most missing barriers produce wrong results.
#include "block.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <vector>

#include "cuda_runtime.h"
#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) float shared_memory[emulator::kMaxSharedBytes / sizeof(float)];

namespace emulator {
namespace {

enum class State { kReady, kAtExchange, kAtBarrier, kFinished };

[[noreturn]] void run_thread_loop();

struct Thread {
  Fiber fiber{run_thread_loop};
  State state = State::kFinished;
  uint32_t word = 0;  // The thread's operand for an exchange or a barrier.
};

// Fibers are reused across blocks, since creating one requires system calls.
std::vector<std::unique_ptr<Thread>> threads;
Fiber scheduler;
const std::function<void()>* kernel = nullptr;
const char* fault_message = nullptr;
std::array<uint32_t, kWarpSize + 1> exchanged_words;
bool barrier_vote = false;

// Switches to the first unfinished lane in [first, end), or to the scheduler if there is none.
void switch_to_next_lane(Fiber& from, unsigned first, unsigned end) {
  while (first < end && threads[first]->state == State::kFinished) ++first;
  if (first < end) {
    threadIdx.x = first;
    from.switch_to(threads[first]->fiber);
  } else if (&from != &scheduler) {
    from.switch_to(scheduler);
  }
}

void suspend_thread(State state, uint32_t word) {
  const unsigned t = threadIdx.x;
  Thread& thread = *threads[t];
  thread.state = state;
  thread.word = word;
  switch_to_next_lane(thread.fiber, t + 1, (t / kWarpSize + 1) * kWarpSize);
}

void run_thread_loop() {
  for (;;) {
    (*kernel)();
    suspend_thread(State::kFinished, 0);
  }
}

[[noreturn]] void abort_block(const char* reason) {
  fault_message = reason;
  threads[threadIdx.x]->fiber.switch_to(scheduler);
  std::abort();  // A stopped thread is never resumed.
}

// Returns once each lane has finished or is at a barrier.
void run_warp(unsigned first) {
  for (;;) {
    switch_to_next_lane(scheduler, first, first + kWarpSize);
    if (fault_message) return;
    unsigned exchanging_count = 0;
    uint32_t votes = 0;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      const Thread& thread = *threads[first + lane];
      exchanging_count += thread.state == State::kAtExchange;
      exchanged_words[lane] = thread.word;
      votes |= uint32_t{thread.word != 0} << lane;
    }
    exchanged_words[kWarpSize] = votes;
    if (exchanging_count == kWarpSize) continue;
    if (exchanging_count > 0)
      fault_message = "only some lanes of a warp reached a shuffle or a vote";
    return;
  }
}

// Returns whether any thread waits at the barrier.
bool run_to_barrier() {
  const unsigned warp_count = blockDim.x / kWarpSize;
  // Odd-numbered blocks run their warps in reverse order, to expose races in both directions.
  for (unsigned w = 0; w < warp_count && !fault_message; ++w) {
    run_warp((blockIdx.x % 2 ? warp_count - 1 - w : w) * kWarpSize);
  }
  bool is_any_waiting = false;
  barrier_vote = false;
  for (unsigned t = 0; t < blockDim.x; ++t) {
    is_any_waiting |= threads[t]->state == State::kAtBarrier;
    barrier_vote |= threads[t]->word != 0;
  }
  return is_any_waiting && !fault_message;
}

}  // namespace

const char* run_block(const std::function<void()>& thread, size_t shared_bytes) {
  while (threads.size() < blockDim.x) threads.push_back(std::make_unique<Thread>());
  for (unsigned t = 0; t < blockDim.x; ++t) threads[t]->state = State::kReady;
  // The first `shared_bytes` of shared memory are initialized to NaN, and the rest is poisoned.
  ASAN_POISON_MEMORY_REGION(shared_memory, sizeof shared_memory);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, shared_bytes);
  std::memset(shared_memory, 0xff, shared_bytes);
  kernel = &thread;
  fault_message = nullptr;
  while (run_to_barrier()) {
  }
  if (fault_message) threads.clear();
  return fault_message;
}

const uint32_t* exchange_words(unsigned lanes, uint32_t word) {
  if (lanes != 0xffffffff) abort_block("shuffles and votes among part of a warp are not emulated");
  suspend_thread(State::kAtExchange, word);
  return exchanged_words.data();
}

}  // namespace emulator

// NOLINTBEGIN(bugprone-reserved-identifier)
int __syncthreads_or(int predicate) {
  emulator::suspend_thread(emulator::State::kAtBarrier, predicate);
  return emulator::barrier_vote;
}

void __trap() { emulator::abort_block("a thread executed a trap"); }
// NOLINTEND(bugprone-reserved-identifier)
