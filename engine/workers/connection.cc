#include "engine/workers/connection.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>

namespace attncheck {

Connection::Connection(const Command& command,
                       const std::function<void(WorkerChannel&)>& initialize,
                       const std::vector<int>& extra_descriptors) {
  int sockets[2];
  const int memory_descriptor = memfd_create("attncheck-channel", MFD_CLOEXEC);
  void* shared = MAP_FAILED;
  if (memory_descriptor >= 0 && ftruncate(memory_descriptor, sizeof(WorkerChannel)) == 0) {
    shared = mmap(nullptr, sizeof(WorkerChannel), PROT_READ | PROT_WRITE, MAP_SHARED,
                  memory_descriptor, 0);
  }
  if (shared == MAP_FAILED || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot set up a worker");
  }
  channel_.reset(static_cast<WorkerChannel*>(shared));
  socket_ = sockets[0];
  if (initialize) initialize(*channel_);
  static_assert(kSocketFd == 3 && kChannelFd == 4);
  std::vector<int> descriptors = {sockets[1], memory_descriptor};
  descriptors.insert(descriptors.end(), extra_descriptors.begin(), extra_descriptors.end());
  process_ = std::make_unique<Process>(command, descriptors);
  close(sockets[1]);
  close(memory_descriptor);
}

Connection::~Connection() {
  process_.reset();
  close(socket_);
}

void Connection::ChannelUnmapper::operator()(WorkerChannel* channel) const {
  munmap(channel, sizeof(WorkerChannel));
}

void Connection::resume_process() const {
  const char byte = 0;
  send(socket_, &byte, 1, MSG_NOSIGNAL);  // poll_state() reports a dead process.
}

Connection::State Connection::poll_state() const {
  char byte = 0;
  const ssize_t received = recv(socket_, &byte, 1, MSG_DONTWAIT);
  if (received == 1) return State::kYielded;
  const bool is_closed = received == 0 || (errno != EAGAIN && errno != EINTR);
  return is_closed || process_->get_exit_status() ? State::kDead : State::kRunning;
}

void Connection::request_exit() const {
  shutdown(socket_, SHUT_RDWR);
  for (int attempt = 0; attempt < 100 && !process_->get_exit_status(); ++attempt) usleep(200);
}

}  // namespace attncheck
