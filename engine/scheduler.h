// Distributes a plan's invocations among workers.
#pragma once

#include "engine/plan.h"
#include "engine/run_loop.h"

namespace attncheck {

// Failures become findings in `result`. All three arguments must outlive the scheduler.
std::unique_ptr<InvocationSource> make_scheduler(TestTarget& target, Plan& plan,
                                                 BackendResult& result);

}  // namespace attncheck
