// The supervisor's handle to one libFuzzer process.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "base/clock.h"
#include "engine/workers/connection.h"
#include "fuzz/supervisor_protocol.h"

namespace attncheck {

struct EdgeCoverage {
  int64_t reached = 0;
  int64_t total = 0;  // 0 if the kernel is not instrumented
};

class FuzzerProcess {
 public:
  // The process records each case in a new file at `running_path` before it runs that case.
  FuzzerProcess(Command command, const SearchPlan& plan, std::filesystem::path running_path);
  FuzzerProcess(const FuzzerProcess&) = delete;
  FuzzerProcess& operator=(const FuzzerProcess&) = delete;
  ~FuzzerProcess();

  Process& get_process() const { return connection_->get_process(); }
  int get_descriptor() const { return connection_->get_descriptor(); }

  // Returns the invocations that the process has evaluated since the last call. Does not block.
  std::vector<std::pair<TestInvocation, Verdict>> read_results();
  // Whether the process waits for resume_process(), as of the last read_results().
  bool has_yielded() const { return has_yielded_; }
  // Returns the invocation that a process without a plugin has asked the supervisor to evaluate.
  TestInvocation get_requested_invocation() const {
    return connection_->get_channel().jobs[0].get_invocation();
  }
  void set_requested_verdict(const Verdict& verdict) {
    connection_->get_channel().outcomes[0].set_verdict(verdict);
  }
  void resume_process();

  // Returns the last invocation that the process started, if any.
  std::optional<TestInvocation> get_running_invocation() const;
  // Returns the seconds since the last result or resumption, or since the first invocation started.
  double get_idle_seconds();
  // Terminates the process if it is still running, and returns its edge coverage.
  EdgeCoverage stop_process();

 private:
  std::filesystem::path running_path_;
  std::unique_ptr<Connection> connection_;
  int32_t read_count_ = 0;  // number of outcomes read from the channel
  bool has_yielded_ = false;
  std::optional<Clock::time_point> last_activity_time_;
  EdgeCoverage edges_;
};

}  // namespace attncheck
