#include "engine/workers/process_executor.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "engine/workers/connection.h"
#include "engine/workers/crash_report.h"
#include "engine/workers/hang_detector.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// In seconds.
constexpr double kDefaultTimeout = 4;
constexpr double kLoadTimeout = 300;
constexpr double kDiagnosisTimeout = 30;

class ProcessWorker : public Worker {
 public:
  ProcessWorker(const Command& command, double timeout)
      : connection_(command), channel_(connection_.get_channel()), timeout_(timeout) {}
  ~ProcessWorker() override {
    if (!needs_restart_ && description_ && channel_.finished_count == channel_.job_count)
      connection_.request_exit();
  }

  const BackendDescription& wait_for_description() override {
    if (description_) return *description_;
    const State state = wait_for_yield(kLoadTimeout);
    if (state == State::kRunning)
      throw InputError(format_string("it did not load within {} s", kLoadTimeout));
    if (state == State::kDead)
      throw InputError("while it was loading, " + describe_crash().message);
    if (channel_.has_load_error) throw InputError(channel_.payload.get_string());
    return description_.emplace(read_message<BackendDescription>(channel_));
  }

  void submit_invocations(std::span<const TestInvocation> invocations, WaitPolicy policy) override {
    send_settings();
    batch_.assign(invocations.begin(), invocations.end());
    for (size_t i = 0; i < invocations.size(); ++i) channel_.jobs[i].set_invocation(invocations[i]);
    channel_.job_count = static_cast<int32_t>(invocations.size());
    channel_.finished_count = 0;
    wait_policy_ = policy;
    last_progress_ = UINT64_MAX;
    connection_.get_process().output.clear_output();
    send_request(WorkerChannel::Request::kEvaluate);
  }

  std::optional<std::vector<Verdict>> poll_verdicts() override {
    const State state = connection_.poll_state();
    std::optional<Verdict> fatal = state == State::kRunning ? detect_hang() : std::nullopt;
    if (state == State::kRunning && !fatal) return std::nullopt;
    if (state == State::kDead) fatal = describe_crash();
    std::vector<Verdict> verdicts = get_finished_verdicts();
    if (fatal) {
      // A crash after the last case, as from heap corruption, is attributed to that case.
      if (verdicts.size() == batch_.size()) verdicts.pop_back();
      verdicts.push_back(*fatal);
    }
    needs_restart_ = !verdicts.empty() && verdicts.back().fatal;
    return verdicts;
  }

  std::vector<Verdict> get_finished_verdicts() const override {
    std::vector<Verdict> verdicts(std::min<size_t>(channel_.finished_count, batch_.size()));
    for (size_t i = 0; i < verdicts.size(); ++i) verdicts[i] = channel_.outcomes[i].get_verdict();
    return verdicts;
  }

  void request_cases(std::span<const CaseRequest> requests) override {
    std::ranges::copy(requests, channel_.case_requests);
    channel_.case_request_count = static_cast<int32_t>(requests.size());
  }

  std::vector<CaseRequest> take_generated_cases() override {
    const int count =
        std::clamp(std::exchange(channel_.case_request_count, 0), 0, kMaxCaseRequests);
    return {channel_.case_requests, channel_.case_requests + count};
  }

  uint64_t get_progress() const override {
    return uint64_t{channel_.call_count} << 8 | static_cast<uint64_t>(channel_.finished_count);
  }

  int get_descriptor() const override { return connection_.get_descriptor(); }

  Diagnosis diagnose_invocation(const TestInvocation& invocation) override {
    send_settings();
    channel_.jobs[0].set_invocation(invocation);
    send_request(WorkerChannel::Request::kDiagnose);
    needs_restart_ = wait_for_yield(kDiagnosisTimeout) != State::kYielded;
    return needs_restart_ ? Diagnosis{} : read_message<Diagnosis>(channel_);
  }

 private:
  using State = Connection::State;

  void send_request(WorkerChannel::Request request) {
    channel_.request = request;
    connection_.resume_process();
  }

  void send_settings() {
    if (has_sent_settings_) return;
    has_sent_settings_ = true;
    wait_for_description();
    write_message(channel_, get_settings());
    send_request(WorkerChannel::Request::kConfigure);
    if (wait_for_yield(kLoadTimeout) != State::kYielded)
      throw InputError("before its first call, " + describe_crash().message);
  }

  State wait_for_yield(double seconds) {
    const Deadline deadline(seconds);
    State state = State::kRunning;
    while (state == State::kRunning && !deadline.has_expired()) {
      wait_for_workers({this});
      state = connection_.poll_state();
    }
    return state;
  }

  HangLimits get_hang_limits(const Case& c) const {
    const double backend_timeout = description_ ? description_->timeout : 0;
    const double timeout =
        timeout_ > 0 ? timeout_ : (backend_timeout > 0 ? backend_timeout : kDefaultTimeout);
    const double size_factor = 1 + estimate_cost_ns(c) / 2e7;
    // A backend that declares a timeout may compile in its first call.
    if (backend_timeout == 0 || channel_.call_count > 1)
      return compute_hang_limits(wait_policy_, timeout, size_factor);
    return wait_policy_ == WaitPolicy::kBrief
               ? compute_hang_limits(WaitPolicy::kNominal, timeout, size_factor)
               : compute_hang_limits(wait_policy_, timeout, 4 * size_factor);
  }

  std::optional<Verdict> detect_hang() {
    const Process& process = connection_.get_process();
    if (const uint64_t progress = get_progress(); progress != last_progress_) {
      last_progress_ = progress;
      hang_detector_.reset_timers(process);
      return std::nullopt;
    }
    const size_t running_index = std::min<size_t>(channel_.finished_count, batch_.size() - 1);
    return hang_detector_.poll_process(process, get_hang_limits(batch_[running_index].c));
  }

  Verdict describe_crash() const {
    Process& process = connection_.get_process();
    // The socket closes shortly before the process exits.
    const Deadline deadline(5);
    while (!process.get_exit_status() && !deadline.has_expired()) usleep(100);
    return make_crash_verdict(process.get_exit_status(), process.output.get_tail());
  }

  Connection connection_;
  WorkerChannel& channel_;
  double timeout_;
  std::optional<BackendDescription> description_;
  std::vector<TestInvocation> batch_;
  WaitPolicy wait_policy_ = WaitPolicy::kExtended;
  uint64_t last_progress_ = 0;
  HangDetector hang_detector_;
};

}  // namespace

std::unique_ptr<Worker> ProcessExecutor::start_worker() {
  return std::make_unique<ProcessWorker>(command_, timeout_);
}

std::unique_ptr<Worker> ProcessExecutor::start_eager_worker() {
  return eager_command_ ? std::make_unique<ProcessWorker>(*eager_command_, timeout_) : nullptr;
}

}  // namespace attncheck
