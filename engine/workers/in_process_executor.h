// Runs the backend in this process, for debugging. Crashes and hangs are not detected.
#pragma once

#include "attncheck/backend.h"
#include "engine/executor.h"

namespace attncheck {

class InProcessExecutor : public Executor {
 public:
  // `descriptor` must outlive the executor, and the executor its workers.
  explicit InProcessExecutor(const attncheck_backend& descriptor) : descriptor_(descriptor) {}

  std::unique_ptr<Worker> start_worker() override;

 private:
  const attncheck_backend& descriptor_;
  bool has_fatal_failure_ = false;  // after which no worker may call the backend
};

}  // namespace attncheck
