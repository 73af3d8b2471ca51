// A child process that terminates with its parent, and whose output is captured.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/output_capture.h"

namespace attncheck {

class ForkServer;

struct Command {
  std::vector<std::string> arguments;    // argv, starting with the program
  std::vector<std::string> environment;  // NAME=VALUE, added to the parent's environment
  // If set, it is asked to start the process first, which saves the program's start-up time.
  std::shared_ptr<ForkServer> fork_server;
};

struct ExitStatus {
  int code = 0;
  int signal = 0;  // the terminating signal, or 0

  bool is_success() const { return code == 0 && signal == 0; }
  // Such as "signal 11 (Segmentation fault)".
  std::string to_string() const;
};

class Process {
 public:
  // `descriptors` become the child's file descriptors 3, 4 and so on.
  explicit Process(const Command& command, const std::vector<int>& descriptors = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  // Kills the child and its descendants.
  ~Process();

  // Returns nullopt while the process is running.
  std::optional<ExitStatus> get_exit_status() const;
  double get_cpu_seconds() const;
  pid_t get_pid() const { return pid_; }

  OutputCapture output;

 private:
  pid_t pid_ = 0;
};

int get_processor_count();

}  // namespace attncheck
