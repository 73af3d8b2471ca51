#include "base/fork_server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <system_error>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/strings.h"

namespace attncheck {
namespace {

constexpr double kReplyTimeoutSeconds = 300;

}  // namespace

ForkServer::~ForkServer() {
  server_.reset();
  if (socket_ >= 0) close(socket_);
}

pid_t ForkServer::fork_process(const Command& command, int output,
                               const std::vector<int>& descriptors) {
  if (socket_ < 0) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot set up a fork server");
    socket_ = sockets[0];
    server_ = std::make_unique<Process>(server_command_, std::vector{sockets[1]});
    close(sockets[1]);
  }
  std::vector<int> attached = {output};
  attached.insert(attached.end(), descriptors.begin(), descriptors.end());
  if (!server_ || !send_request(command, attached)) return 0;
  for (const Deadline deadline(kReplyTimeoutSeconds); !deadline.has_expired();) {
    pid_t pid = 0;
    const ssize_t received = recv(socket_, &pid, sizeof pid, MSG_DONTWAIT);
    if (received == sizeof pid) return pid;
    if (received >= 0 || (errno != EAGAIN && errno != EINTR)) break;
    wait_until_readable({socket_}, std::chrono::milliseconds(20));
  }
  // The same problem will recur in a directly started process, whose output is reported.
  server_.reset();
  return 0;
}

bool ForkServer::send_request(const Command& command, const std::vector<int>& descriptors) const {
  std::string arguments = join_strings(command.arguments, std::string_view("\0", 1));
  const size_t descriptor_bytes = descriptors.size() * sizeof(int);
  std::vector<char> control(CMSG_SPACE(descriptor_bytes));
  iovec data{arguments.data(), arguments.size()};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(descriptor_bytes);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), descriptors.data(), descriptor_bytes);
  return sendmsg(socket_, &message, MSG_NOSIGNAL) >= 0;
}

}  // namespace attncheck
