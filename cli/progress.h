// Progress on standard error: a status line on a terminal, and otherwise a line at intervals.
#pragma once

#include <chrono>
#include <string>

#include "engine/run_listener.h"

namespace attncheck {

class ProgressDisplay : public RunListener {
 public:
  // Without `shows_findings`, they are left to the report, which follows at once.
  ProgressDisplay(std::string backend, bool shows_findings);
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay() override;

  void report_progress(int64_t finished_count, int64_t total_count,
                       const BackendResult& result) override;
  void report_minimization(const TestInvocation& failed_invocation) override {
    show_status("shrinking a failure of " + failed_invocation.property);
  }
  void report_finding(const Finding& finding) override;

 private:
  void show_status(const std::string& status) const;

  std::string backend_;
  bool shows_findings_;
  bool is_terminal_;
  std::chrono::steady_clock::time_point last_update_time_ = std::chrono::steady_clock::now();
};

}  // namespace attncheck
