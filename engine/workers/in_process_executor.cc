#include "engine/workers/in_process_executor.h"

#include <utility>

#include "engine/synchronous_worker.h"
#include "engine/workers/evaluator.h"

namespace attncheck {
namespace {

class InProcessWorker : public SynchronousWorker {
 public:
  InProcessWorker(const attncheck_backend& descriptor, bool& has_fatal_failure)
      : evaluator_(descriptor), has_fatal_failure_(has_fatal_failure) {}

  const BackendDescription& wait_for_description() override {
    return evaluator_.backend.capabilities.description;
  }

  Diagnosis diagnose_invocation(const TestInvocation& invocation) override {
    return has_fatal_failure_ ? Diagnosis{} : get_evaluator().diagnose_invocation(invocation);
  }

 private:
  Verdict evaluate_invocation(const TestInvocation& invocation) override {
    if (has_fatal_failure_)
      return {.status = Status::kSkipped, .message = "an earlier call reported a fatal error"};
    Verdict verdict = get_evaluator().evaluate_invocation(invocation);
    has_fatal_failure_ = verdict.fatal;
    return verdict;
  }

  InvocationEvaluator& get_evaluator() {
    if (!std::exchange(is_configured_, true)) evaluator_.apply_settings(get_settings());
    return evaluator_;
  }

  InvocationEvaluator evaluator_;
  bool& has_fatal_failure_;
  bool is_configured_ = false;
};

}  // namespace

std::unique_ptr<Worker> InProcessExecutor::start_worker() {
  return std::make_unique<InProcessWorker>(descriptor_, has_fatal_failure_);
}

}  // namespace attncheck
