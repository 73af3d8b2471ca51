// Captures a child process's stdout and stderr in bounded memory.
#pragma once

#include <mutex>
#include <string>
#include <thread>

namespace attncheck {

class OutputCapture {
 public:
  static constexpr size_t kMaxBytes = 1 << 16;

  OutputCapture();
  OutputCapture(const OutputCapture&) = delete;
  OutputCapture& operator=(const OutputCapture&) = delete;
  ~OutputCapture();

  // The descriptor to which the child writes.
  int get_write_descriptor() const { return pipe_[1]; }

  // The first and the last kMaxBytes bytes since clear_output().
  std::string get_head();
  std::string get_tail();
  void clear_output();

 private:
  void read_until_stopped();
  // The caller holds mutex_.
  void read_available();

  int pipe_[2] = {-1, -1};
  int stop_event_ = -1;
  std::mutex mutex_;
  std::string head_;
  std::string tail_;
  // Drains the pipe, so that the child never blocks while the supervisor is busy.
  std::thread reader_;
};

}  // namespace attncheck
