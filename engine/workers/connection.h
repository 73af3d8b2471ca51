// The supervisor side of the protocol in channel.h. Owns the child process.
#pragma once

#include <functional>
#include <memory>

#include "base/process.h"
#include "engine/workers/channel.h"

namespace attncheck {

class Connection {
 public:
  enum class State : uint8_t { kRunning, kYielded, kDead };

  // Calls `initialize`, if given, and then starts `command`. `extra_descriptors` follow kChannelFd.
  explicit Connection(const Command& command,
                      const std::function<void(WorkerChannel&)>& initialize = {},
                      const std::vector<int>& extra_descriptors = {});
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  // Kills the process.
  ~Connection();

  WorkerChannel& get_channel() const { return *channel_; }
  Process& get_process() const { return *process_; }
  int get_descriptor() const { return socket_; }

  // Transfers control to the child process.
  void resume_process() const;
  // Reports kYielded once for each time that the process yields.
  State poll_state() const;
  // Lets a process that has yielded exit normally, so that attached tools observe a clean exit.
  void request_exit() const;

 private:
  struct ChannelUnmapper {
    void operator()(WorkerChannel* channel) const;
  };

  std::unique_ptr<WorkerChannel, ChannelUnmapper> channel_;
  int socket_ = -1;
  std::unique_ptr<Process> process_;
};

}  // namespace attncheck
