// Workers run speculatively, but verdicts are consumed strictly in plan order, so the results do
// not depend on the worker count.
#include "engine/scheduler.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <ranges>
#include <utility>

#include "base/interrupt.h"
#include "engine/failure_tracker.h"
#include "engine/specialization_policy.h"
#include "engine/speed_policy.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr size_t kMaxQueueSize = 8192;    // invocations generated and not yet consumed
constexpr size_t kMaxHistorySize = 2048;  // earlier invocations kept to reproduce a failure
// Batches grow while they take less than this, so a slow backend's verdicts arrive singly.
constexpr double kBatchSeconds = 0.5;
// With fewer workers, the supervisor generates cases faster than they are evaluated.
constexpr size_t kMinGeneratingWorkers = 3;
// At most this many invocations are rerun under a new assumption.
constexpr size_t kMaxRecheckCount = 20000;

// The invocations submitted to a worker, newest batch first.
struct BatchHistory {
  std::vector<TestInvocation> batch;
  std::shared_ptr<BatchHistory> previous;
};

struct PendingInvocation {
  PlannedInvocation planned;
  // Set if it has been counted, and now runs again under a new assumption.
  std::optional<Status> counted_status;
  bool is_running = false;
  bool is_excluded = false;  // an assumed limit leaves its property no case
  bool is_dropped = false;   // it has a placeholder verdict, which is not counted
  std::optional<Verdict> verdict;
  std::shared_ptr<BatchHistory> history;
  size_t batch_index = 0;  // in history->batch
};

// Returns the invocations that the worker ran before `history.batch[batch_index]`.
std::vector<TestInvocation> collect_earlier_invocations(const BatchHistory& history,
                                                        size_t batch_index) {
  std::vector<TestInvocation> earlier;
  for (const BatchHistory* h = &history; h; h = h->previous.get()) {
    const auto end =
        h == &history ? h->batch.begin() + static_cast<ptrdiff_t>(batch_index) : h->batch.end();
    earlier.insert(earlier.begin(), h->batch.begin(), end);
  }
  return earlier;
}

struct WorkerSlot {
  std::unique_ptr<Worker> worker;
  std::vector<PendingInvocation*> batch;
  std::shared_ptr<BatchHistory> history;
  Clock::time_point start_time;
  size_t batch_limit = 1;
  bool is_batch_stale = false;  // it was submitted before the last assumption
};

class TestScheduler : public InvocationSource {
 public:
  // Returns once the workers have loaded the backend.
  TestScheduler(TestTarget& target, Plan& plan, BackendResult& result)
      : target_(target),
        result_(result),
        plan_(plan),
        failure_tracker_(target, result),
        specialization_policy_(target, plan, result),
        speed_policy_(target, plan.get_total_count()),
        slots_(target.get_worker_count()) {
    restart_workers();
    for (WorkerSlot& slot : slots_) slot.worker->wait_for_description();
  }

  bool advance_invocations(const Deadline& deadline) override {
    deadline_ = deadline;
    submit_to_idle_workers();
    if (queue_.empty() && !enqueue_next_invocation()) return false;
    // The next batches are generated while the workers run.
    while (waiting_count_ < slots_.size() * kBatchSize && enqueue_next_invocation()) {
    }
    std::vector<Worker*> busy_workers;
    for (const WorkerSlot& slot : slots_) {
      if (!slot.batch.empty()) busy_workers.push_back(slot.worker.get());
    }
    if (!busy_workers.empty()) wait_for_workers(busy_workers);
    bool has_lost_worker = false;
    for (WorkerSlot& slot : slots_) {
      if (!slot.batch.empty()) has_lost_worker |= collect_batch(slot);
    }
    // A new fatal failure discards later results, so its handling must not wait for a worker load.
    if (!has_lost_worker) submit_to_idle_workers();
    return true;
  }

  std::optional<EvaluatedInvocation> take_result() override {
    while (!queue_.empty() && can_discard(queue_.front())) pop_invocation();
    if (queue_.empty() || !queue_.front().verdict) return std::nullopt;
    PendingInvocation pending = pop_invocation();
    if (pending.counted_status == Status::kPassed)
      --result_.get_property_result(pending.planned.invocation.property).passed;
    Verdict verdict = std::move(pending.verdict).value_or(Verdict());
    if (verdict.was_killed) {
      // The other workers may hold the memory that this case needs.
      discard_speculative_results();
      verdict = failure_tracker_.rerun_killed_invocation(pending.planned.invocation);
    }
    if (verdict.is_inconclusive_timeout)
      verdict = {.status = Status::kSkipped, .message = "a call timed out after another had hung"};
    if (target_.config.assumes_conventions && counted_.size() < kMaxRecheckCount)
      counted_[pending.planned.index] = {pending.planned, verdict.status};
    EvaluatedInvocation evaluated{std::move(pending.planned.invocation), std::move(verdict),
                                  pending.planned.index};
    if (evaluated.verdict.is_failed()) {
      evaluated.list_earlier_invocations = [history = pending.history,
                                            index = pending.batch_index] {
        return collect_earlier_invocations(*history, index);
      };
    }
    return evaluated;
  }

  void finish_running_calls() override {
    is_finishing_ = true;
    for (WorkerSlot& slot : slots_) {
      if (!slot.batch.empty()) store_verdicts(slot, finish_current_call(*slot.worker));
      slot = {};
    }
  }

  void record_failure(const EvaluatedInvocation& failed) override {
    if (failure_tracker_.deduplicate_failure(failed.invocation, failed.verdict, failed.index))
      return;
    // Later invocations were submitted before this failure could exclude them, so they are rerun.
    if (failed.verdict.fatal || target_.config.fail_fast) discard_speculative_results();
    const std::string earlier_limit = result_.assumptions.where;
    if (is_finishing_) {
      failure_tracker_.minimize_failure(make_failure(failed));
    } else if (failure_tracker_.minimize_and_assume(make_failure(failed))) {
      continue_under_assumption(result_.assumptions.where != earlier_limit);
    }
  }

 private:
  PendingInvocation pop_invocation() {
    PendingInvocation pending = std::move(queue_.front());
    queue_.pop_front();
    first_waiting_index_ -= first_waiting_index_ > 0 ? 1 : 0;
    return pending;
  }

  bool can_discard(const PendingInvocation& pending) const {
    if (!pending.verdict) return is_finishing_;
    return pending.is_dropped || (pending.counted_status && !pending.verdict->is_failed());
  }

  // The workers are kept, since they may have compiled much.
  void continue_under_assumption(bool is_new_limit) {
    for (WorkerSlot& slot : slots_) {
      slot.is_batch_stale = !slot.batch.empty();
      if (slot.worker) slot.worker->set_settings(target_.get_settings());
    }
    const int64_t first_queued_index = queue_.empty() ? INT64_MAX : queue_.front().planned.index;
    // A convention can also turn a pass into a failure. With no fault, the report recommends
    // stating the assumptions, so every case must have run under them.
    if (!result_.has_unassumed_failure()) {
      for (const auto& [index, counted] : std::views::reverse(counted_)) {
        if (index < first_queued_index) queue_.push_front(counted);
      }
    }
    if (is_new_limit) {
      plan_.remove_excluded_shapes();
      specialization_policy_.remove_excluded_shapes();
    }
    const Constraint limit(result_.assumptions.where);
    waiting_count_ = first_waiting_index_ = 0;
    for (PendingInvocation& pending : queue_) {
      if (pending.is_dropped) continue;
      pending.verdict.reset();
      waiting_count_ += pending.is_running ? 0 : 1;
      PlannedInvocation& planned = pending.planned;
      if (is_new_limit && !limit.is_satisfied_by(planned.invocation.c))
        pending.is_excluded = !plan_.regenerate_case(planned, planned.cost_limit);
    }
  }

  Dispatch prepare_invocation(PendingInvocation& pending, size_t worker_index) {
    PlannedInvocation& planned = pending.planned;
    if (pending.is_excluded || (!pending.counted_status && speed_policy_.should_drop(planned)))
      return Dispatch::kDrop;
    const Dispatch dispatch = specialization_policy_.assign_case(planned, worker_index);
    if (dispatch != Dispatch::kRun || planned.shape_index || pending.counted_status ||
        target_.config.shapes > 0 || !speed_policy_.is_slow())
      return dispatch;
    target_.is_slow = true;
    const double cost_limit = speed_policy_.compute_cost_limit(planned);
    if (planned.cost_limit > cost_limit && estimate_cost_ns(planned.invocation.c) > cost_limit) {
      plan_.regenerate_case(planned, cost_limit);
      ++result_.reduced_cases;
    }
    return dispatch;
  }

  // Gives `pending` a verdict if it is not to run. Returns whether it did.
  bool resolve_without_running(PendingInvocation& pending, Dispatch dispatch) {
    if (dispatch == Dispatch::kDrop) {
      pending.is_dropped = true;
      pending.verdict.emplace();
      result_.omitted_cases += pending.counted_status ? 0 : 1;
    } else if (dispatch == Dispatch::kSkip) {
      pending.verdict = {.status = Status::kSkipped, .message = "no compiled shape suits it"};
    } else if (failure_tracker_.is_likely_fatal(pending.planned.invocation.c)) {
      pending.verdict = {.status = Status::kSkipped,
                         .message = "like a case that has already crashed or hung"};
    }
    return pending.verdict.has_value();
  }

  bool enqueue_next_invocation() {
    if (queue_.size() >= kMaxQueueSize || deadline_.has_expired()) return false;
    std::optional<PlannedInvocation> planned;
    run_with_time_limit(deadline_.get_remaining_seconds(), [&] {
      planned = plan_.generate_next_invocation(speed_policy_.compute_timed_cost_limit());
    });
    if (!planned) return false;
    queue_.push_back({std::move(*planned)});
    ++waiting_count_;
    return true;
  }

  void submit_to_idle_workers() {
    restart_workers();
    for (WorkerSlot& slot : slots_) {
      if (slot.batch.empty()) submit_batch(slot);
    }
  }

  void submit_batch(WorkerSlot& slot) {
    auto history = std::make_shared<BatchHistory>(BatchHistory{.previous = slot.history});
    double batch_cost_ns = 0;
    bool has_deferred = false;
    // An expensive case ends its batch, which balances the load among the workers.
    for (size_t queue_index = first_waiting_index_;
         slot.batch.size() < slot.batch_limit && batch_cost_ns < 3e7 &&
         (queue_index < queue_.size() || enqueue_next_invocation());
         ++queue_index) {
      PendingInvocation& pending = queue_[queue_index];
      const bool is_waiting = !pending.is_running && !pending.verdict;
      const Dispatch dispatch =
          is_waiting ? prepare_invocation(pending, &slot - slots_.data()) : Dispatch::kRun;
      has_deferred |= dispatch == Dispatch::kDefer;
      if (!has_deferred) first_waiting_index_ = queue_index + 1;
      if (!is_waiting || dispatch == Dispatch::kDefer) continue;
      --waiting_count_;
      if (resolve_without_running(pending, dispatch)) continue;
      pending.is_running = true;
      pending.history = history;
      pending.batch_index = history->batch.size();
      history->batch.push_back(pending.planned.invocation);
      slot.batch.push_back(&pending);
      batch_cost_ns += estimate_cost_ns(pending.planned.invocation.c);
      if (dispatch == Dispatch::kRunAndEndBatch) break;
    }
    if (slot.batch.empty()) return;
    BatchHistory* oldest = history.get();
    for (size_t retained_count = 0; oldest->previous && retained_count < kMaxHistorySize;
         retained_count += oldest->batch.size())
      oldest = oldest->previous.get();
    oldest->previous.reset();
    slot.history = history;
    // After a failure, a new worker's constraints may differ from the plan's.
    if (slots_.size() >= kMinGeneratingWorkers && !result_.has_new_failure())
      slot.worker->request_cases(plan_.make_case_requests());
    slot.worker->submit_invocations(history->batch, failure_tracker_.get_wait_policy());
    slot.start_time = Clock::now();
  }

  // Returns whether the worker of `slot` had to be replaced.
  bool collect_batch(WorkerSlot& slot) {
    const std::optional<std::vector<Verdict>> verdicts = slot.worker->poll_verdicts();
    if (!verdicts) return false;
    const double batch_seconds = get_seconds_since(slot.start_time);
    slot.batch_limit = std::clamp<size_t>(
        batch_seconds < kBatchSeconds ? 2 * slot.batch_limit : slot.batch_limit / 2, 1, kBatchSize);
    store_verdicts(slot, *verdicts);
    plan_.store_generated_cases(slot.worker->take_generated_cases());
    if (!slot.worker->needs_restart()) return false;
    slot = {target_.acquire_worker()};
    return true;
  }

  void store_verdicts(WorkerSlot& slot, const std::vector<Verdict>& verdicts) {
    for (size_t i = 0; i < slot.batch.size(); ++i) {
      PendingInvocation& pending = *slot.batch[i];
      pending.is_running = false;
      if (i < verdicts.size()) {
        specialization_policy_.record_verdict(pending.planned, &slot - slots_.data(), verdicts[i]);
        speed_policy_.record_verdict(pending.planned.invocation.c, verdicts[i],
                                     i == 0 && !slot.history->previous);
      }
      if (i < verdicts.size() && !slot.is_batch_stale) {
        pending.verdict = verdicts[i];
      } else {
        ++waiting_count_;
        first_waiting_index_ = 0;
      }
    }
    slot.batch.clear();
    slot.is_batch_stale = false;
  }

  void discard_speculative_results() {
    if (is_finishing_) return;
    for (WorkerSlot& slot : slots_) slot = {};
    waiting_count_ = 0;
    for (PendingInvocation& pending : queue_) {
      if (pending.is_dropped) continue;
      pending.is_running = false;
      pending.verdict.reset();
      ++waiting_count_;
    }
    first_waiting_index_ = 0;
  }

  void restart_workers() {
    for (WorkerSlot& slot : slots_) {
      if (!slot.worker) slot.worker = target_.acquire_worker();
    }
  }

  // Waits for the call that is running at the deadline, so that a hang is detected.
  static std::vector<Verdict> finish_current_call(Worker& worker) {
    const uint64_t progress = worker.get_progress();
    while (worker.get_progress() == progress) {
      if (std::optional<std::vector<Verdict>> verdicts = worker.poll_verdicts()) return *verdicts;
      wait_for_workers({&worker});
    }
    return worker.get_finished_verdicts();
  }

  TestTarget& target_;
  BackendResult& result_;
  Plan& plan_;
  FailureTracker failure_tracker_;
  SpecializationPolicy specialization_policy_;
  SpeedPolicy speed_policy_;
  std::deque<PendingInvocation> queue_;
  std::map<int64_t, PendingInvocation> counted_;  // by index in the run
  size_t waiting_count_ = 0;                      // queued, and neither running nor finished
  size_t first_waiting_index_ = 0;                // no earlier element is waiting
  std::vector<WorkerSlot> slots_;
  Deadline deadline_;
  bool is_finishing_ = false;
};

}  // namespace

std::unique_ptr<InvocationSource> make_scheduler(TestTarget& target, Plan& plan,
                                                 BackendResult& result) {
  return std::make_unique<TestScheduler>(target, plan, result);
}

}  // namespace attncheck
