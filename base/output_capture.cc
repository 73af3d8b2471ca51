#include "base/output_capture.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace attncheck {

OutputCapture::OutputCapture() : stop_event_(eventfd(0, EFD_CLOEXEC)) {
  if (stop_event_ < 0 || pipe2(pipe_, O_CLOEXEC) != 0 || fcntl(pipe_[0], F_SETFL, O_NONBLOCK) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot capture a process's output");
  reader_ = std::thread(&OutputCapture::read_until_stopped, this);
}

OutputCapture::~OutputCapture() {
  eventfd_write(stop_event_, 1);
  reader_.join();
  for (const int descriptor : {pipe_[0], pipe_[1], stop_event_}) close(descriptor);
}

std::string OutputCapture::get_head() {
  const std::scoped_lock lock(mutex_);
  read_available();
  return head_;
}

std::string OutputCapture::get_tail() {
  const std::scoped_lock lock(mutex_);
  read_available();
  return tail_;
}

void OutputCapture::clear_output() {
  const std::scoped_lock lock(mutex_);
  read_available();
  head_.clear();
  tail_.clear();
}

void OutputCapture::read_until_stopped() {
  pollfd descriptors[] = {{pipe_[0], POLLIN, 0}, {stop_event_, POLLIN, 0}};
  while (descriptors[1].revents == 0) {
    poll(descriptors, std::size(descriptors), -1);
    const std::scoped_lock lock(mutex_);
    read_available();
  }
}

// One read() drains a pipe of the default capacity.
void OutputCapture::read_available() {
  char buffer[kMaxBytes];
  const ssize_t byte_count = read(pipe_[0], buffer, sizeof buffer);
  if (byte_count <= 0) return;
  head_.append(buffer, std::min<size_t>(byte_count, kMaxBytes - head_.size()));
  tail_.append(buffer, byte_count);
  tail_.erase(0, tail_.size() - std::min(tail_.size(), kMaxBytes));
}

}  // namespace attncheck
