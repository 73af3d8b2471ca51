#include "fuzz/driver/fuzzer_pool.h"

#include <algorithm>

#include "base/interrupt.h"
#include "base/strings.h"
#include "engine/plan.h"
#include "engine/workers/crash_report.h"
#include "generator/case_generator.h"

namespace attncheck {
namespace {

// In seconds. After this timeout, a worker runs the fuzzer's current case to check for a hang.
constexpr double kMinIdleTimeout = 10;
constexpr size_t kMaxEarlierInvocations = 512;  // that a failure may be attributed to

}  // namespace

void FuzzerPool::run_fuzzers(const std::vector<std::string>& arguments, int process_count,
                             const RunLimits& limits) {
  arguments_ = arguments;
  slots_ = std::vector<Slot>(process_count);
  if (run_loop(*this, limits, target_, result_)) result_.stop_cause = StopCause::kTimeLimit;
  stop_fuzzers();
  corpus_.remove_empty_cases();
}

EdgeCoverage FuzzerPool::stop_fuzzers() {
  for (Slot& slot : slots_) stop_fuzzer(slot);
  return edges_;
}

bool FuzzerPool::have_all_exited() const { return std::ranges::all_of(slots_, &Slot::has_exited); }

bool FuzzerPool::advance_invocations(const Deadline& /*deadline*/) {
  if (is_exhausted_ || have_all_exited()) return false;
  // Every earlier result has been recorded, so a new process avoids the cases that were fatal.
  for (Slot& slot : slots_) {
    if (!slot.fuzzer && !slot.has_exited) start_fuzzer(slot);
    if (slot.fuzzer && slot.fuzzer->has_yielded() && !slot.worker_invocation)
      slot.fuzzer->resume_process();
  }
  wait_for_slots();
  for (Slot& slot : slots_) poll_slot(slot);
  return true;
}

std::optional<EvaluatedInvocation> FuzzerPool::take_result() {
  if (results_.empty()) return std::nullopt;
  EvaluatedInvocation next = std::move(results_.front());
  results_.pop_front();
  return next;
}

void FuzzerPool::finish_running_calls() {
  for (Slot& slot : slots_) {
    const auto is_in_call = [&] {
      if (!slot.fuzzer || !is_in_process()) return slot.worker_invocation.has_value();
      return !slot.fuzzer->has_yielded() && slot.fuzzer->get_idle_seconds() > 0;
    };
    for (const int64_t initial_count = invocation_count_;
         invocation_count_ == initial_count && is_in_call();) {
      wait_until_readable(
          {slot.worker_invocation ? slot.worker->get_descriptor() : slot.fuzzer->get_descriptor()},
          std::chrono::milliseconds(20));
      poll_slot(slot);
    }
    stop_fuzzer(slot);
  }
}

void FuzzerPool::record_failure(const EvaluatedInvocation& failed) {
  findings_.record_failure(make_failure(failed));
}

double FuzzerPool::get_idle_timeout() const {
  return std::max(kMinIdleTimeout, fuzz_config_.timeout);
}

SearchPlan FuzzerPool::make_search_plan() const {
  SearchPlan plan{.target_type = target_.get_type(),
                  .allowed_calls = target_.get_settings().allowed_calls};
  for (const Property* p : select_properties(target_.config, target_.get_type())) {
    const Constraint space = target_.get_search_space(p->name) + findings_.get_safe_constraint();
    if (result_.get_property_result(p->name).not_checked.empty() && find_case(space))
      plan.spaces.emplace_back(p->name, space);
  }
  return plan;
}

void FuzzerPool::start_fuzzer(Slot& slot) {
  const SearchPlan plan = make_search_plan();
  is_exhausted_ = plan.spaces.empty();
  if (is_exhausted_) return;
  // libFuzzer takes a seed of 0 to mean a random one.
  const uint64_t seed = compute_hash(target_.config.seed, start_count_++) % 0x7fffffff + 1;
  Command command{
      {fuzz_config_.fuzzer_program, format_string("-seed={}", seed), "-timeout=0",
       "-rss_limit_mb=8192", "-detect_leaks=0", "-print_funcs=0", "-close_fd_mask=1",
       "-entropic_scale_per_exec_time=1", "-exact_artifact_path=/dev/null"},
      {"ATTNCHECK_PLUGIN=" + fuzz_config_.plugin, "ATTNCHECK_KERNEL=" + fuzz_config_.kernel_name,
       "ATTNCHECK_DECLARE=" + target_.get_settings().declarations}};
  command.arguments.insert(command.arguments.end(), arguments_.begin(), arguments_.end());
  slot.fuzzer = std::make_unique<FuzzerProcess>(command, plan, corpus_.make_running_file_path());
}

void FuzzerPool::stop_fuzzer(Slot& slot) {
  if (slot.fuzzer) {
    const EdgeCoverage edges = slot.fuzzer->stop_process();
    edges_ = {std::max(edges_.reached, edges.reached), std::max(edges_.total, edges.total)};
  }
  slot = {.has_exited = slot.has_exited};
}

void FuzzerPool::wait_for_slots() {
  std::vector<int> descriptors;
  for (const Slot& slot : slots_) {
    if (!slot.fuzzer) continue;
    descriptors.push_back(slot.worker_invocation ? slot.worker->get_descriptor()
                                                 : slot.fuzzer->get_descriptor());
  }
  wait_until_readable(descriptors, std::chrono::milliseconds(20));
}

void FuzzerPool::poll_slot(Slot& slot) {
  if (!slot.fuzzer) return;
  if (slot.worker_invocation) return poll_worker(slot);
  // Read before the results, so that none is lost if the process exits in between.
  const std::optional<ExitStatus> status = slot.fuzzer->get_process().get_exit_status();
  if (read_fuzzer_results(slot) ||
      (!status && slot.fuzzer->get_idle_seconds() < get_idle_timeout()))
    return;
  if (!status && is_in_process()) return check_unresponsive_fuzzer(slot);
  handle_stopped_fuzzer(slot, status);
}

// Returns whether the fuzzer reported anything.
bool FuzzerPool::read_fuzzer_results(Slot& slot) {
  const std::vector<std::pair<TestInvocation, Verdict>> results = slot.fuzzer->read_results();
  if (results.empty() && !slot.fuzzer->has_yielded()) return false;
  slot.hang_detector.reset();
  for (const auto& [invocation, verdict] : results) queue_result(slot, invocation, verdict);
  if (is_in_process()) return true;
  const TestInvocation invocation = slot.fuzzer->get_requested_invocation();
  if (!slot.worker) slot.worker = target_.acquire_worker();
  slot.worker->submit_invocations({&invocation, 1}, WaitPolicy::kExtended);
  slot.worker_invocation = invocation;
  return true;
}

void FuzzerPool::poll_worker(Slot& slot) {
  const std::optional<std::vector<Verdict>> verdicts = slot.worker->poll_verdicts();
  if (!verdicts || !slot.worker_invocation) return;
  const TestInvocation invocation = *slot.worker_invocation;
  slot.worker_invocation.reset();
  if (slot.worker->needs_restart()) slot.worker.reset();
  const Verdict verdict = findings_.resolve_verdict(invocation, verdicts->back());
  slot.fuzzer->set_requested_verdict(verdict);
  queue_result(slot, invocation, verdict);
}

void FuzzerPool::check_unresponsive_fuzzer(Slot& slot) {
  const std::optional<TestInvocation> invocation = slot.fuzzer->get_running_invocation();
  if (!invocation) return handle_stopped_fuzzer(slot, std::nullopt);
  const Process& process = slot.fuzzer->get_process();
  std::optional<Verdict> hang;
  if (slot.hang_detector) {
    hang = slot.hang_detector->poll_process(
        process, compute_hang_limits(WaitPolicy::kExtended, get_idle_timeout(), 1));
  } else {
    // Instrumentation is slow, so the uninstrumented build confirms a reproducible hang sooner.
    const Verdict verdict = uninstrumented_target_.acquire_worker()->run_invocation(*invocation);
    if (verdict.kind == FailureType::kHang) hang = verdict;
    slot.hang_detector.emplace().reset_timers(process);
    findings_.exclude_shape(invocation->c);
  }
  if (hang) queue_result(slot, *invocation, *hang);
}

// Handles a fuzzer that has exited, or has stalled outside a call of the backend.
void FuzzerPool::handle_stopped_fuzzer(Slot& slot, const std::optional<ExitStatus>& status) {
  const std::string log = slot.fuzzer->get_process().output.get_tail();
  const std::optional<TestInvocation> invocation = slot.fuzzer->get_running_invocation();
  // A kernel may call exit(0) too.
  slot.has_exited =
      status && status->is_success() && log.find("fuzz target exited") == std::string::npos;
  if (slot.has_exited) return stop_fuzzer(slot);
  if (!invocation || !is_in_process()) {
    throw InputError(format_string("the fuzzer stopped with {}{}",
                                   status ? status->to_string() : "no response",
                                   extract_crash_output(log)));
  }
  slot.fuzzer->stop_process();
  Verdict verdict =
      findings_.resolve_verdict(*invocation, target_.acquire_worker()->run_invocation(*invocation));
  const Verdict crash = make_crash_verdict(status, log);
  if (!verdict.is_failed() && !crash.was_killed) verdict = crash;
  if (!verdict.fatal) findings_.exclude_shape(invocation->c);
  queue_result(slot, *invocation, verdict);
  stop_fuzzer(slot);
}

void FuzzerPool::queue_result(Slot& slot, const TestInvocation& invocation,
                              const Verdict& verdict) {
  EvaluatedInvocation& evaluated =
      results_.emplace_back(EvaluatedInvocation{invocation, verdict, ++invocation_count_});
  if (verdict.is_failed()) {
    evaluated.list_earlier_invocations = [earlier = slot.earlier_invocations] {
      return std::vector(earlier.begin(), earlier.end());
    };
  }
  if (verdict.fatal) return stop_fuzzer(slot);
  slot.earlier_invocations.push_back(invocation);
  if (slot.earlier_invocations.size() > kMaxEarlierInvocations)
    slot.earlier_invocations.pop_front();
}

}  // namespace attncheck
