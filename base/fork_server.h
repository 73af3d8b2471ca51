// A process that loads a slow library once, and forks a child for each request.
#pragma once

#include <memory>

#include "base/process.h"

namespace attncheck {

// The server reads requests from the SOCK_SEQPACKET socket at descriptor 3. A request is a
// command's arguments, separated by NUL, with the child's output and then its descriptors attached.
// The reply is the PID of a process that has been reparented to the caller, or 0 if the server
// declines.
class ForkServer {
 public:
  // `server_command` starts at the first request.
  explicit ForkServer(Command server_command) : server_command_(std::move(server_command)) {}
  ForkServer(const ForkServer&) = delete;
  ForkServer& operator=(const ForkServer&) = delete;
  ~ForkServer();

  // Returns 0 if the server declines or has exited. Throws Interrupted.
  pid_t fork_process(const Command& command, int output, const std::vector<int>& descriptors);

 private:
  bool send_request(const Command& command, const std::vector<int>& descriptors) const;

  Command server_command_;
  int socket_ = -1;
  std::unique_ptr<Process> server_;
};

}  // namespace attncheck
