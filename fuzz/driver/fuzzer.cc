#include "fuzz/driver/fuzzer.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <system_error>

#include "base/files.h"
#include "base/interrupt.h"
#include "base/strings.h"

namespace attncheck {

FuzzerProcess::FuzzerProcess(Command command, const SearchPlan& plan,
                             std::filesystem::path running_path)
    : running_path_(std::move(running_path)) {
  const int running_fd = open(running_path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (running_fd < 0)
    throw std::system_error(errno, std::generic_category(), "cannot set up a fuzzer");
  command.environment.push_back(format_string("{}=1", fuzz::kSupervisedVariable));
  connection_ = std::make_unique<Connection>(
      command, [&](WorkerChannel& channel) { write_message(channel, plan); },
      std::vector{running_fd});
  close(running_fd);
}

FuzzerProcess::~FuzzerProcess() {
  connection_.reset();
  std::error_code ignored;
  // After an interrupt, the file is retained so that the next run replays the unfinished case.
  if (get_interrupt_signal() == 0) std::filesystem::remove(running_path_, ignored);
}

std::vector<std::pair<TestInvocation, Verdict>> FuzzerProcess::read_results() {
  has_yielded_ = has_yielded_ || connection_->poll_state() == Connection::State::kYielded;
  const WorkerChannel& channel = connection_->get_channel();
  std::vector<std::pair<TestInvocation, Verdict>> results;
  for (const int32_t end = std::min<int32_t>(channel.finished_count, kBatchSize); read_count_ < end;
       ++read_count_)
    results.emplace_back(channel.jobs[read_count_].get_invocation(),
                         channel.outcomes[read_count_].get_verdict());
  if (!results.empty()) last_activity_time_ = Clock::now();
  return results;
}

void FuzzerProcess::resume_process() {
  WorkerChannel& channel = connection_->get_channel();
  channel.finished_count = channel.job_count = read_count_ = 0;
  has_yielded_ = false;
  last_activity_time_ = Clock::now();
  connection_->resume_process();
}

std::optional<TestInvocation> FuzzerProcess::get_running_invocation() const {
  try {
    return parse_token(read_file(running_path_, 1 << 20)).back();
  } catch (const InputError&) {
    return std::nullopt;
  }
}

double FuzzerProcess::get_idle_seconds() {
  if (!last_activity_time_ && get_running_invocation()) last_activity_time_ = Clock::now();
  return last_activity_time_ ? get_seconds_since(*last_activity_time_) : 0;
}

// libFuzzer prints "Loaded 1 modules   (57 inline 8-bit counters)" first, then "cov: 31" updates.
EdgeCoverage FuzzerProcess::stop_process() {
  if (!connection_) return edges_;
  const std::string head = get_process().output.get_head();
  const std::string tail = get_process().output.get_tail();
  connection_.reset();
  const auto parse_last_count = [](const std::string& log, std::string_view label) -> int64_t {
    const size_t offset = log.rfind(label);
    if (offset == std::string::npos) return 0;
    return std::strtoll(log.c_str() + offset + label.size(), nullptr, 10);
  };
  edges_ = {parse_last_count(tail, " cov: "), parse_last_count(head, " modules   (")};
  return edges_;
}

}  // namespace attncheck
