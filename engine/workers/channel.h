// The protocol between the supervisor and a worker or fuzzer process. They share a WorkerChannel in
// memory that survives a crash, so the supervisor can identify the running case. Each transfers
// control to the other by sending one byte over a socket.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "engine/executor.h"

namespace attncheck {

inline constexpr int kSocketFd = 3;
inline constexpr int kChannelFd = 4;
inline constexpr size_t kMaxPayloadBytes = size_t{64} << 20;

template <size_t Capacity>
class FixedString {
 public:
  void set_string(std::string_view value) {
    size_ = std::min(value.size(), Capacity);
    value.copy(data_, size_);
  }
  std::string get_string() const { return {data_, std::min(size_, Capacity)}; }

 private:
  size_t size_;
  char data_[Capacity];
};

struct WorkerChannel {
  enum class Request : uint8_t {
    kConfigure,  // payload: WorkerSettings
    kEvaluate,   // reads jobs, writes outcomes; stops after a fatal outcome
    kDiagnose,   // reads jobs[0], writes a Diagnosis to payload
  };
  struct Job {
    FixedString<48> property;
    Case c;

    void set_invocation(const TestInvocation& invocation);
    TestInvocation get_invocation() const { return {property.get_string(), c}; }
  };
  struct Outcome {
    Status status;
    bool fatal;
    double margin;
    Case last_call;
    bool is_zero_output;
    uint32_t stated_precision;
    double compile_seconds;
    double seconds;
    bool is_inapplicable;
    FailureType failure_type;
    FixedString<192> error_signature;
    FixedString<192> path;
    FixedString<4096> message;

    void set_verdict(const Verdict& verdict);
    Verdict get_verdict() const;
  };

  Request request;
  int32_t job_count;                    // in this batch
  std::atomic<int32_t> finished_count;  // jobs that have an outcome
  std::atomic<uint32_t> call_count;     // backend calls; constant during a hang
  bool has_load_error;                  // payload holds the error message
  Job jobs[kBatchSize];
  Outcome outcomes[kBatchSize];
  int32_t case_request_count;
  CaseRequest case_requests[kMaxCaseRequests];
  FixedString<kMaxPayloadBytes> payload;  // initially a Description or a fuzzer's SearchPlan
};

// The cases that a fuzzer may generate, and the calls that they may derive, by property.
struct SearchPlan {
  TargetType target_type = TargetType::kKernel;
  std::vector<std::pair<std::string, Constraint>> spaces;
  std::map<std::string, Constraint> allowed_calls;
};

// `Message` is BackendDescription, Diagnosis, WorkerSettings or SearchPlan. Throws InputError if
// the encoding exceeds kMaxPayloadBytes.
template <class Message>
void write_message(WorkerChannel& channel, const Message& message);
template <class Message>
Message read_message(const WorkerChannel& channel);

// For the child process. Returns null if no supervisor started it.
WorkerChannel* open_channel();
// For the child process. Transfers control to the supervisor, and blocks until it is resumed.
// Returns false if the supervisor has disconnected.
bool yield_to_supervisor();

}  // namespace attncheck
