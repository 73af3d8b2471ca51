// For tests: an executor whose verdicts come from a function, with no backend or process.
#pragma once

#include <functional>

#include "engine/synchronous_worker.h"
#include "engine/test_run.h"

namespace attncheck {

class ScriptedExecutor : public Executor {
 public:
  // `earlier` holds the invocations that the same worker has already run.
  using Script = std::function<Verdict(const TestInvocation& invocation,
                                       const std::vector<TestInvocation>& earlier)>;

  explicit ScriptedExecutor(Script script) : script_(std::move(script)) {}

  std::unique_ptr<Worker> start_worker() override {
    return std::make_unique<ScriptedWorker>(*this, false);
  }
  std::unique_ptr<Worker> start_eager_worker() override {
    return std::make_unique<ScriptedWorker>(*this, true);
  }

  BackendResult run_script(const RunConfig& config, std::vector<KnownFailure> known = {}) {
    RunListener listener;
    return run_tests({"scripted", config, *this, listener, std::move(known)});
  }

  BackendDescription description{.takes = "causal top_left groups", .runnable = true};
  std::vector<TestInvocation> evaluated_invocations;  // by all workers, in order
  std::function<Diagnosis(const TestInvocation&)> diagnose;
  // Of the worker that is running the script.
  std::string declarations;
  bool is_eager = false;

 private:
  class ScriptedWorker : public SynchronousWorker {
   public:
    ScriptedWorker(ScriptedExecutor& executor, bool is_eager)
        : executor_(executor), is_eager_(is_eager) {}

    const BackendDescription& wait_for_description() override { return executor_.description; }
    Diagnosis diagnose_invocation(const TestInvocation& invocation) override {
      return executor_.diagnose ? executor_.diagnose(invocation) : Diagnosis();
    }

   private:
    Verdict evaluate_invocation(const TestInvocation& invocation) override {
      executor_.declarations = get_settings().declarations;
      executor_.is_eager = is_eager_;
      Verdict verdict = executor_.script_(invocation, earlier_invocations_);
      verdict.last_call = invocation.c;
      earlier_invocations_.push_back(invocation);
      executor_.evaluated_invocations.push_back(invocation);
      return verdict;
    }

    ScriptedExecutor& executor_;
    bool is_eager_;
    std::vector<TestInvocation> earlier_invocations_;
  };

  Script script_;
};

// A failure of `type` if `fails` is true, and otherwise a pass.
inline Verdict make_verdict(bool fails, FailureType type = FailureType::kValue) {
  if (!fails) return {};
  return {.status = Status::kFailed, .kind = type, .fatal = type == FailureType::kCrash};
}

}  // namespace attncheck
