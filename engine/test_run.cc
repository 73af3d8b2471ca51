#include "engine/test_run.h"

#include "base/interrupt.h"
#include "base/strings.h"
#include "engine/example_diagram.h"
#include "engine/known/ledger_check.h"
#include "engine/minimizer.h"
#include "engine/scheduler.h"

namespace attncheck {
namespace {

void record_errors(BackendResult& result, const std::function<void()>& step) {
  try {
    step();
  } catch (const InputError& error) {
    result.error = error.what();
  } catch (const Interrupted&) {
    result.stop_cause = StopCause::kSignal;
  }
}

void run_plan(TestTarget& target, BackendResult& result) {
  const RunConfig& config = target.config;
  const Clock::time_point start = Clock::now();
  std::optional<Plan> plan = make_plan(target, result);
  if (!plan) return;
  const double planning_seconds = get_seconds_since(start);
  const double ledger_seconds = check_known_failures(target, result);
  if (config.fail_fast && result.has_new_failure()) return;
  const RunLimits limits{
      .seconds = config.get_time_limit() - planning_seconds - ledger_seconds,
      .expected_count = config.time > 0 ? 0 : plan->get_total_count() / config.shard.count};
  if (run_loop(*make_scheduler(target, *plan, result), limits, target, result))
    result.stop_cause = StopCause::kTimeLimit;
}

}  // namespace

BackendResult run_with_target(const RunRequest& request,
                              const std::function<void(TestTarget&, BackendResult&)>& check) {
  BackendResult result{.name = request.backend};
  record_errors(result, [&] {
    TestTarget target(request.backend, request.config, request.executor, request.listener,
                      request.known);
    result = target.make_initial_result();
    if (request.config.skips_unavailable)
      result.not_run = target.get_capabilities().description.unavailable;
    if (!result.not_run.empty()) return;
    target.require_runnable();
    check(target, result);
  });
  return result;
}

void run_search(TestTarget& target, BackendResult& result, const std::function<void()>& search) {
  const Clock::time_point start = Clock::now();
  record_errors(result, search);
  result.finish_counting(target.get_possible_cases());
  result.seconds = get_seconds_since(start);
}

BackendResult run_tests(const RunRequest& request) {
  return run_with_target(request, [](TestTarget& target, BackendResult& result) {
    std::string diagram;
    run_search(target, result, [&] {
      diagram = render_example_diagram(target);
      run_plan(target, result);
    });
    for (const Property* p : get_properties(result.subject)) {
      if (p->tier == Tier::kOnRequest && target.config.properties.empty())
        result.on_request.emplace_back(p->name);
    }
    if (result.findings.empty() && result.get_verdict().verdict == RunVerdict::kPass)
      result.picture = diagram;
  });
}

BackendResult replay_invocations(const RunRequest& request,
                                 const std::vector<TestInvocation>& invocations) {
  return run_with_target(request, [&](TestTarget& target, BackendResult& result) {
    const Clock::time_point start = Clock::now();
    result.is_replay = true;
    const TestInvocation& invocation = invocations.back();
    const std::unique_ptr<Worker> worker = target.acquire_unconstrained_worker();
    Verdict verdict;
    std::optional<Finding> finding =
        FailureMinimizer(target).replay_invocations(invocations, *worker, verdict);
    result.record_verdict(invocation, verdict);
    result.coverage = {};
    if (finding) {
      if (!worker->needs_restart() && invocations.size() == 1)
        finding->diagnosis = worker->diagnose_invocation(invocation);
      for (const KnownFailure& entry : target.known) {
        if (!entry.covers_invocation(invocation)) continue;
        finding->known = true;
        finding->reason = entry.reason;
      }
      result.findings.push_back(std::move(*finding));
    } else if (verdict.status != Status::kPassed) {
      result.error = "the case was not judged: " + verdict.message;
    }
    result.seconds = get_seconds_since(start);
  });
}

}  // namespace attncheck
