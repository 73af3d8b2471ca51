// Runs each worker as a child process, so that a crash or a hang ends only that worker.
#pragma once

#include <functional>

#include "base/process.h"
#include "engine/executor.h"

namespace attncheck {

class ProcessExecutor : public Executor {
 public:
  using ReplayFormatter = std::function<std::string(const std::string& token)>;

  // `timeout` is in seconds, for a small call. With 0, the backend's own value applies.
  ProcessExecutor(Command command, double timeout, ReplayFormatter replay_formatter,
                  std::optional<Command> eager_command)
      : command_(std::move(command)),
        eager_command_(std::move(eager_command)),
        timeout_(timeout),
        replay_formatter_(std::move(replay_formatter)) {}

  std::unique_ptr<Worker> start_worker() override;
  std::unique_ptr<Worker> start_eager_worker() override;
  std::string format_replay_command(const std::string& token) const override {
    return replay_formatter_(token);
  }
  const Command& get_command() const { return command_; }

 private:
  Command command_;
  std::optional<Command> eager_command_;
  double timeout_;
  ReplayFormatter replay_formatter_;
};

}  // namespace attncheck
