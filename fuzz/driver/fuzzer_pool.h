// Runs a pool of libFuzzer processes and collects the invocations that they generate.
#pragma once

#include <deque>

#include "engine/workers/hang_detector.h"
#include "fuzz/driver/findings.h"
#include "fuzz/driver/fuzzer.h"
#include "fuzz/driver/session.h"

namespace attncheck {

class FuzzerPool : public InvocationSource {
 public:
  FuzzerPool(const FuzzConfig& fuzz_config, TestTarget& fuzzed_target,
             TestTarget& uninstrumented_target, Corpus& corpus, FuzzFindings& findings,
             BackendResult& result)
      : fuzz_config_(fuzz_config),
        target_(fuzzed_target),
        uninstrumented_target_(uninstrumented_target),
        corpus_(corpus),
        findings_(findings),
        result_(result) {}

  // Runs `process_count` fuzzers with libFuzzer's `arguments`, until they exit or reach `limits`.
  void run_fuzzers(const std::vector<std::string>& arguments, int process_count,
                   const RunLimits& limits);
  // Terminates every process, and returns the maximum edge coverage of any of them.
  EdgeCoverage stop_fuzzers();

  bool have_all_exited() const;
  // Returns whether the exclusions for crashes and hangs leave no case to generate.
  bool is_exhausted() const { return is_exhausted_; }

 private:
  struct Slot {
    std::unique_ptr<FuzzerProcess> fuzzer;
    // For a backend that runs outside the fuzzer's process.
    std::unique_ptr<Worker> worker;
    std::optional<TestInvocation> worker_invocation;
    std::deque<TestInvocation> earlier_invocations;  // that the backend's process has run
    bool has_exited = false;
    // Monitors an unresponsive fuzzer whose case completed in a worker, so any hang is
    // intermittent.
    std::optional<HangDetector> hang_detector;
  };

  bool advance_invocations(const Deadline& deadline) override;
  std::optional<EvaluatedInvocation> take_result() override;
  void finish_running_calls() override;
  void record_failure(const EvaluatedInvocation& failed) override;

  bool is_in_process() const { return !fuzz_config_.plugin.empty(); }
  double get_idle_timeout() const;
  SearchPlan make_search_plan() const;
  void start_fuzzer(Slot& slot);
  void stop_fuzzer(Slot& slot);
  void wait_for_slots();
  void poll_slot(Slot& slot);
  bool read_fuzzer_results(Slot& slot);
  void poll_worker(Slot& slot);
  void check_unresponsive_fuzzer(Slot& slot);
  void handle_stopped_fuzzer(Slot& slot, const std::optional<ExitStatus>& status);
  void queue_result(Slot& slot, const TestInvocation& invocation, const Verdict& verdict);

  const FuzzConfig& fuzz_config_;
  TestTarget& target_;
  TestTarget& uninstrumented_target_;
  Corpus& corpus_;
  FuzzFindings& findings_;
  BackendResult& result_;
  std::vector<std::string> arguments_;
  std::vector<Slot> slots_;
  std::deque<EvaluatedInvocation> results_;
  EdgeCoverage edges_;
  int64_t invocation_count_ = 0;
  int64_t start_count_ = 0;
  bool is_exhausted_ = false;
};

}  // namespace attncheck
