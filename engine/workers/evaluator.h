// Evaluates invocations on a backend that is loaded in this process.
#pragma once

#include "base/clock.h"
#include "engine/executor.h"
#include "harness/backend.h"
#include "harness/call_recorder.h"
#include "properties/user_calls/saved_properties.h"

namespace attncheck {

class InvocationEvaluator {
 public:
  // Throws InputError.
  explicit InvocationEvaluator(const attncheck_backend& descriptor) : backend(descriptor) {}

  void apply_settings(const WorkerSettings& settings) {
    if (settings.contract) {
      backend.capabilities = BackendCapabilities(
          settings.contract->override_description(backend.capabilities.description));
      backend.has_contract = true;
    }
    backend.capabilities.conventions.apply_declarations(settings.declarations);
    if (!settings.record_directory.empty()) record_calls(backend, settings.record_directory);
    backend.saved_call_path = settings.saved_call_path;
    allowed_calls_ = settings.allowed_calls;
  }
  Verdict evaluate_invocation(const TestInvocation& invocation) {
    const Clock::time_point start = Clock::now();
    Verdict verdict = evaluate_property(select_property(invocation), invocation.c, backend);
    verdict.seconds = get_seconds_since(start);
    return verdict;
  }
  Diagnosis diagnose_invocation(const TestInvocation& invocation) {
    return diagnose_failure(select_property(invocation), invocation.c, backend);
  }

  const Constraint& get_allowed_calls(const Property& property) {
    return allowed_calls_[property.name];
  }

  Backend backend;

 private:
  const Property& select_property(const TestInvocation& invocation) {
    backend.allowed = allowed_calls_[invocation.property];
    if (const Property* p = find_saved_call_property(invocation.property)) return *p;
    return get_property(invocation.property, backend.capabilities.description.target_type);
  }

  std::map<std::string, Constraint> allowed_calls_;
};

}  // namespace attncheck
