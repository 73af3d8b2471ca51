// The interface for running invocations: in worker processes, in this process, or from a script.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>

#include "harness/capabilities.h"
#include "properties/diagnosis/diagnosis.h"
#include "spec/token.h"

namespace attncheck {

inline constexpr int kBatchSize = 32;

enum class WaitPolicy : uint8_t {
  kExtended,  // long enough to confirm a hang
  kNominal,   // the unextended timeout, for use after a hang has been confirmed
  kBrief      // a fraction of the timeout, for shrinking; the result is confirmed afterwards
};

struct WorkerSettings {
  std::string declarations;
  std::map<std::string, Constraint> allowed_calls;  // the calls that each property may derive
  std::string record_directory;                     // where each call is saved, or ""
  std::optional<Contract> contract;
  std::string saved_call_path;  // see Backend::saved_call_path
};

// Asks a worker for generate_runnable_case() of one invocation of the plan.
struct CaseRequest {
  int property_index = 0;  // in get_properties()
  uint64_t seed = 0;
  int64_t ordinal = 0;
  int64_t index = 0;  // in the run
  std::optional<Case> generated;
};
inline constexpr int kMaxCaseRequests = 2 * kBatchSize;

// One instance of the backend. A crash or a hang is reported as a verdict.
class Worker {
 public:
  virtual ~Worker() = default;

  // Throws InputError if the backend does not load.
  virtual const BackendDescription& wait_for_description() = 0;

  // Starts at most kBatchSize invocations.
  virtual void submit_invocations(std::span<const TestInvocation> invocations,
                                  WaitPolicy policy) = 0;
  // Returns the verdicts once the batch has finished. Invocations after a fatal verdict have none.
  virtual std::optional<std::vector<Verdict>> poll_verdicts() = 0;
  virtual std::vector<Verdict> get_finished_verdicts() const = 0;
  // Has at most kMaxCaseRequests cases generated after the next batch. A worker may ignore this.
  virtual void request_cases(std::span<const CaseRequest> /*requests*/) {}
  // Returns the requests of the batch that has just finished.
  virtual std::vector<CaseRequest> take_generated_cases() { return {}; }
  // Returns a counter that changes whenever a call begins or an invocation ends.
  virtual uint64_t get_progress() const = 0;
  // Readable when the batch has finished, or -1 if submit_invocations() is synchronous.
  virtual int get_descriptor() const { return -1; }

  // Returns an empty diagnosis if the backend crashes or times out.
  virtual Diagnosis diagnose_invocation(const TestInvocation& invocation) = 0;

  // Runs `invocations` in order, and returns the last verdict or the first fatal one.
  Verdict run_invocations(std::span<const TestInvocation> invocations,
                          WaitPolicy policy = WaitPolicy::kExtended);
  Verdict run_invocation(const TestInvocation& invocation,
                         WaitPolicy policy = WaitPolicy::kExtended) {
    return run_invocations({&invocation, 1}, policy);
  }

  bool needs_restart() const { return needs_restart_; }
  // `settings` is read at the next invocation, and must remain valid until then.
  void set_settings(const WorkerSettings& settings) {
    settings_ = &settings;
    has_sent_settings_ = false;
  }

 protected:
  const WorkerSettings& get_settings() const;

  bool needs_restart_ = false;  // after a fatal verdict
  bool has_sent_settings_ = false;

 private:
  const WorkerSettings* settings_ = nullptr;
};

// Returns when one of `workers` may have finished, or after a short timeout. Throws Interrupted.
void wait_for_workers(const std::vector<Worker*>& workers);

class Executor {
 public:
  virtual ~Executor() = default;

  // Returns a worker that has run no invocation. It may still be loading the backend.
  virtual std::unique_ptr<Worker> start_worker() = 0;
  // Like start_worker(), but asks the backend to run without its compiler. May return null.
  virtual std::unique_ptr<Worker> start_eager_worker() { return nullptr; }
  // Returns the command line that replays `token` on this backend.
  virtual std::string format_replay_command(const std::string& token) const { return token; }
};

}  // namespace attncheck
