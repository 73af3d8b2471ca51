// The worker's main loop: evaluates the supervisor's cases until the supervisor disconnects.
#pragma once

#include "attncheck/backend.h"
#include "engine/workers/evaluator.h"

namespace attncheck {

using CaseGenerator = std::optional<Case> (*)(const CaseRequest&, InvocationEvaluator&);

// Like attncheck_worker_serve(), but also generates cases. The library that Python loads does not,
// because the generator needs RapidCheck's shared library, and Python kernels are slower than it.
int serve_backend(const attncheck_backend* backend, CaseGenerator generate_case);

}  // namespace attncheck

// Both return the process's exit status.
extern "C" {
__attribute__((visibility("default"))) int attncheck_worker_serve(const attncheck_backend* backend);
// Reports to the supervisor that the backend failed to load, with `reason`.
__attribute__((visibility("default"))) int attncheck_worker_refuse(const char* reason);
}
