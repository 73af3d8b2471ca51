// Variants of the tiled kernel for the tests of verdicts: they hang, reject calls, or change
// between runs. A marker directory in the working directory records that a one-time event has
// occurred.
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "attncheck/kernel.h"
#include "impl/variants/catalog.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "test";

bool is_first_occurrence() { return mkdir("happened", S_IRWXU) == 0; }

void spin_for_duration(std::chrono::milliseconds duration) {
  const auto end = std::chrono::steady_clock::now() + duration;
  while (std::chrono::steady_clock::now() < end) {
  }
}

// Calls `Prologue`, and then computes the correct output.
template <void (*Prologue)(const attncheck_call&)>
struct WithPrologue : Kernel {
  void attend_batch() override {
    Prologue(call);
    Kernel::attend_batch();
  }
};

// Outputs zeros if IsWrong(call) is true, and the correct result otherwise.
template <bool (*IsWrong)(const attncheck_call&)>
struct ZeroOutputIf : Kernel {
  Span get_visible_keys(int64_t i) override {
    return IsWrong(call) ? Span{} : Kernel::get_visible_keys(i);
  }
};

void block_first_call(const attncheck_call& /*call*/) {
  if (is_first_occurrence()) pause();
}
const RegisteredKernel<WithPrologue<block_first_call>> kBlocksOnce{kKind, "blocks-once", ""};

void spin_in_first_call(const attncheck_call& /*call*/) {
  if (is_first_occurrence()) spin_for_duration(std::chrono::hours(1));
}
const RegisteredKernel<WithPrologue<spin_in_first_call>> kSpinsOnce{kKind, "spins-once", ""};

// Simulates JIT compilation: uses the CPU in this process, and then in a child process for longer
// than the timeout for a blocked call.
void simulate_compilation_once(const attncheck_call& /*call*/) {
  if (!is_first_occurrence()) return;
  spin_for_duration(std::chrono::seconds(1));
  if (fork() == 0) {
    spin_for_duration(std::chrono::seconds(6));
    _exit(0);
  }
  wait(nullptr);
}
const RegisteredKernel<WithPrologue<simulate_compilation_once>> kCompilesOnce{kKind,
                                                                              "compiles-once", ""};

void raise_sigkill_once(const attncheck_call& /*call*/) {
  if (is_first_occurrence()) std::raise(SIGKILL);
}
const RegisteredKernel<WithPrologue<raise_sigkill_once>> kKilledOnce{kKind, "killed-once", ""};

void raise_sigkill(const attncheck_call& /*call*/) { std::raise(SIGKILL); }
const RegisteredKernel<WithPrologue<raise_sigkill>> kKilledAlways{kKind, "killed-always", ""};

void reject_most_calls(const attncheck_call& /*call*/) {
  static int call_count = 0;
  if (++call_count % 4 != 0) throw Unsupported("busy");
}
const RegisteredKernel<WithPrologue<reject_most_calls>> kRefusesMost{kKind, "refuses-most", ""};

void reject_long_rows(const attncheck_call& call) {
  if (Sequence(call, 0).kv_len > 100) throw Unsupported("too many keys");
}
const RegisteredKernel<WithPrologue<reject_long_rows>> kRefusesLongRows{kKind, "refuses-long-rows",
                                                                        ""};

void assert_limits(const attncheck_call& call) {
  if (call.q.dtype == ATTNCHECK_F32) throw std::runtime_error("expected a 16-bit type");
  if (call.q.shape[3] % 8 != 0) throw std::runtime_error("expected an aligned head size");
  if (call.softcap != 0) throw std::runtime_error("expected no softcap");
}
const RegisteredKernel<WithPrologue<assert_limits>> kAssertsLimits{kKind, "asserts-limits", ""};

void start_daemon(const attncheck_call& /*call*/) {
  if (!is_first_occurrence()) return;
  if (fork() == 0) {
    setsid();
    if (const pid_t daemon = fork(); daemon != 0) {
      std::ofstream("daemon.pid") << daemon;
      _exit(0);
    }
    sleep(60);
    _exit(0);
  }
  wait(nullptr);
}
const RegisteredKernel<WithPrologue<start_daemon>> kStartsDaemon{kKind, "starts-daemon", ""};

// Creates the registration file of the OpenMP runtime, which removes it only at a normal exit.
void register_openmp(const attncheck_call& /*call*/) {
  const std::string path =
      "/dev/shm/__KMP_REGISTERED_LIB_" + std::to_string(getpid()) + "_" + std::to_string(getuid());
  if (std::ofstream(path)) std::ofstream("registration") << path;
}
const RegisteredKernel<WithPrologue<register_openmp>> kRegistersOpenmp{kKind, "registers-openmp",
                                                                       ""};

void flood_stdout_and_abort(const attncheck_call& /*call*/) {
  const std::string line(1023, 'x');
  for (int i = 0; i < 300000; ++i) std::puts(line.c_str());
  std::puts("::error::injected\n  ::warning::injected\nlast ##[error]injected");
  std::fflush(stdout);
  std::abort();
}
const RegisteredKernel<WithPrologue<flood_stdout_and_abort>> kFloodsOutput{kKind, "floods-output",
                                                                           ""};

bool has_large_group(const attncheck_call& call) { return call.q.shape[1] > 40 * call.k.shape[1]; }
const RegisteredKernel<ZeroOutputIf<has_large_group>> kWrongInLargeGroups{
    kKind, "wrong-in-large-groups", ""};

bool has_large_pages(const attncheck_call& call) {
  return call.page_table && call.k.shape[2] > 256;
}
const RegisteredKernel<ZeroOutputIf<has_large_pages>> kWrongInLargePages{
    kKind, "wrong-in-large-pages", ""};

// The cost of every supported case exceeds the total budget for shrinking.
struct FailsImmediately : Kernel {
  void attend_batch() override { throw std::runtime_error("no kernel for this size"); }
};
const RegisteredKernel<FailsImmediately> kFailsWhenLarge{
    kKind, "fails-when-large", "", {.supports = "dtype=f32 q_len=65536 kv_len=65536 head_dim=1"}};

// In float16 with over 64 keys, drops the last partial tile. $REVISION adds a second fault.
struct DropsTail : Kernel {
  Span get_visible_keys(int64_t i) override {
    static const std::string revision = std::getenv("REVISION") ? std::getenv("REVISION") : "";
    const int64_t length = extent.keys.end;
    if (call.q.dtype != ATTNCHECK_F16 || length <= 64) return Kernel::get_visible_keys(i);
    if (revision == "crash") std::abort();
    if (revision == "zeros" || (revision == "zeros-when-long" && length > 300)) return {};
    const int64_t extra_dropped_count = revision == "whole-tiles" && length % 64 == 0 ? 32 : 0;
    return intersect_spans(Kernel::get_visible_keys(i),
                           {0, round_down(length, 64) - extra_dropped_count});
  }
};
const RegisteredKernel<DropsTail> kDropsTail{kKind, "drops-tail", ""};

}  // namespace
}  // namespace attncheck::catalog
