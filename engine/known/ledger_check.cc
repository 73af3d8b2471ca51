#include "engine/known/ledger_check.h"

#include <algorithm>
#include <utility>

#include "base/interrupt.h"
#include "base/strings.h"
#include "engine/failure_tracker.h"
#include "engine/known/entry_trigger.h"
#include "engine/plan.h"
#include "generator/case_generator.h"
#include "generator/generate.h"

namespace attncheck {
namespace {

// Fractions of a property's case count, for one entry and for all entries together.
constexpr double kCaseFractionPerEntry = 0.08;
constexpr double kTotalCaseFraction = 0.2;
constexpr int64_t kMinCasesPerEntry = 30;
constexpr double kMaxCaseCostNs = 2e7;
constexpr double kTimeFraction = 0.2;
// Each fatal failure requires a worker restart.
constexpr int kMaxFatalFailuresPerEntry = 3;

struct EntryState {
  const KnownFailure* entry;
  Verdict token_verdict;
  std::optional<Finding> token_failure;
  FailureClasses kinds;  // that the entry explains; empty if its token passes
  std::optional<Constraint> trigger;
  int fatal_failure_count = 0;
};

// The cases of one property inside one entry.
struct CaseStream {
  EntryState* state;
  const Property* property;
  int64_t case_count;
  std::optional<Constraint> space;
};

class LedgerChecker : public InvocationSource {
 public:
  LedgerChecker(TestTarget& target, BackendResult& result)
      : target_(target), config_(target.config), result_(result) {}

  void replay_tokens() {
    for (const KnownFailure& entry : target_.known) {
      const auto is_covered = [&](const std::string& name) {
        return entry.applies_to_property(name);
      };
      if (config_.properties.empty() || std::ranges::any_of(config_.properties, is_covered))
        states_.push_back(replay_token(entry));
    }
    for (EntryState& state : states_) record_token(state);
  }

  // Returns the seconds of --time that the search used.
  double search_inside_entries() {
    if (states_.empty() || (config_.fail_fast && result_.has_new_failure())) return 0;
    // These workers are separate from the main run's, whose state a known fault could corrupt.
    unrestricted_target_ = std::make_unique<TestTarget>(
        target_.name, config_, target_.executor, target_.listener, std::vector<KnownFailure>());
    unrestricted_target_->is_known_failure = [this](const TestInvocation& invocation,
                                                    const Verdict& verdict) {
      return find_explaining_entry(invocation, verdict) != nullptr;
    };
    failure_tracker_ = std::make_unique<FailureTracker>(*unrestricted_target_, result_);
    streams_ = list_streams();
    const double time_limit = kTimeFraction * config_.get_time_limit();
    const Clock::time_point start = Clock::now();
    run_loop(*this, {.seconds = time_limit}, *unrestricted_target_, result_);
    return std::min(time_limit, get_seconds_since(start));
  }

 private:
  // Takes one case from each stream, round-robin.
  bool advance_invocations(const Deadline& deadline) override {
    if (stream_index_ == streams_.size()) {
      stream_index_ = 0;
      ++ordinal_;
      std::erase_if(streams_, [&](const CaseStream& stream) {
        return ordinal_ >= stream.case_count ||
               stream.state->fatal_failure_count >= kMaxFatalFailuresPerEntry;
      });
    }
    if (streams_.empty()) return false;
    CaseStream& stream = streams_[stream_index_++];
    if (!config_.shard.contains_index(invocation_index_++)) return true;
    std::optional<Case> c;
    run_with_time_limit(deadline.get_remaining_seconds(), [&] { c = generate_case(stream); });
    if (c) new_failure_ = find_new_failure({stream.property->name, *c}, *stream.state);
    return true;
  }

  // A pass or a known failure inside an entry is not counted.
  std::optional<EvaluatedInvocation> take_result() override {
    return std::exchange(new_failure_, {});
  }

  void record_failure(const EvaluatedInvocation& failed) override {
    if (!failure_tracker_->deduplicate_failure(failed.invocation, failed.verdict))
      failure_tracker_->minimize_failure(make_failure(failed));
  }

  Worker& get_token_worker() {
    if (!token_worker_ || token_worker_->needs_restart())
      token_worker_ = target_.acquire_unconstrained_worker();
    return *token_worker_;
  }

  EntryState replay_token(const KnownFailure& entry) {
    EntryState state{&entry};
    const auto get_kinds = [&](FailureClass token_class) {
      return entry.kinds.empty()
                 ? infer_failure_classes(entry.reason, entry.invocations.back().c, token_class)
                 : entry.kinds;
    };
    const WaitPolicy policy = get_kinds(FailureClass::kHang).contains(FailureClass::kHang)
                                  ? WaitPolicy::kNominal
                                  : WaitPolicy::kExtended;
    // Reusing one process is faster, but only a new process can confirm that a token now passes.
    for (bool is_fresh = !token_worker_ || token_worker_->needs_restart();; is_fresh = true) {
      state.token_failure = FailureMinimizer(target_).replay_invocations(
          entry.invocations, get_token_worker(), state.token_verdict, policy);
      if (state.token_failure || is_fresh) break;
      token_worker_.reset();
    }
    const Verdict& verdict = state.token_verdict;
    if (verdict.status == Status::kPassed) return state;
    state.kinds = get_kinds(classify_failure(verdict));
    if (entry.kinds.empty() && state.kinds.contains(FailureClass::kValue) && has_zero_output(entry))
      state.kinds.merge(get_kinds(FailureClass::kZeros));
    return state;
  }

  // Only the comparison with the oracle detects an all-zero output.
  bool has_zero_output(const KnownFailure& entry) {
    const TestInvocation invocation{get_base_property(target_.get_type()).name,
                                    entry.invocations.back().c};
    return target_.get_type() == TargetType::kKernel &&
           get_token_worker().run_invocation(invocation).is_zero_output;
  }

  void record_token(EntryState& state) {
    const KnownFailure& entry = *state.entry;
    const Verdict& verdict = state.token_verdict;
    if (verdict.status == Status::kPassed) {
      result_.fixed.push_back({entry.reason, make_token(entry.invocations)});
    } else if (!state.token_failure) {
      // Every shard runs the token, and merging adds their counts.
      if (config_.shard.index == 1)
        ++result_.not_judged["ledger token not judged: " + verdict.message];
    } else {
      Finding finding = *state.token_failure;
      finding.trigger = entry.constraint;
      finding.group = std::ssize(result_.findings);
      finding.known = accepts_kind(state, verdict) ||
                      find_explaining_entry(finding.get_invocation(), verdict) != nullptr;
      if (finding.known) {
        finding.reason = entry.reason;
        record_known_failure(entry, finding.get_invocation().property);
      } else {
        finding.message += describe_changed_kind(entry, verdict);
        if (config_.shard.index == 1) result_.record_verdict(finding.get_invocation(), verdict);
      }
      result_.findings.push_back(std::move(finding));
    }
  }

  static std::string describe_changed_kind(const KnownFailure& entry, const Verdict& verdict) {
    const std::string kind = format_failure_classes({classify_failure(verdict)});
    return format_string(
        "\nThis is the token of a ledger entry for another kind of failure: {}\n"
        "If this kind is known too, add \"{}\" to the entry's \"kind\".",
        entry.reason, kind);
  }

  void record_known_failure(const KnownFailure& entry, const std::string& property_name) {
    const auto counts = std::ranges::find(result_.properties, property_name, &PropertyResult::name);
    if (counts != result_.properties.end() && !entry.constraint.get_clauses().empty())
      counts->has_known_failure = true;
  }

  static bool accepts_kind(const EntryState& state, const Verdict& verdict) {
    const FailureClass failure_class = classify_failure(verdict);
    const bool is_other_error = failure_class == FailureClass::kError &&
                                classify_failure(state.token_verdict) == FailureClass::kError &&
                                state.token_verdict.kind != verdict.kind;
    return state.kinds.contains(failure_class) && !is_other_error;
  }

  EntryState* find_explaining_entry(const TestInvocation& invocation, const Verdict& verdict) {
    const auto found = std::ranges::find_if(states_, [&](EntryState& state) {
      const auto is_triggered_by = [&](const Case& c) {
        return state.entry->constraint.is_satisfied_by(c) && get_trigger(state).is_satisfied_by(c);
      };
      // A property may derive calls from its case, and any property detects an incorrect output.
      return accepts_kind(state, verdict) &&
             (state.entry->applies_to_property(invocation.property) ||
              state.entry->applies_to_property(get_base_property(target_.get_type()).name)) &&
             (is_triggered_by(invocation.c) ||
              (!verdict.fatal && is_triggered_by(verdict.last_call)));
    });
    return found == states_.end() ? nullptr : &*found;
  }

  const Constraint& get_trigger(EntryState& state) {
    if (state.trigger) return *state.trigger;
    // Probing a fatal failure would cost a process for each probe.
    if (!state.token_failure || state.token_verdict.fatal || state.entry->invocations.size() > 1)
      return state.trigger.emplace();
    const InvocationRunner run_invocation = [&](const TestInvocation& invocation) {
      return std::optional(get_token_worker().run_invocation(invocation));
    };
    return state.trigger.emplace(
        find_entry_trigger(*state.entry, target_.get_capabilities(), run_invocation));
  }

  std::vector<CaseStream> list_streams() {
    const double case_fraction =
        std::min(kCaseFractionPerEntry, kTotalCaseFraction / std::ssize(states_));
    // With many entries, the full minimum would cost more than the main run.
    const int64_t min_count = std::max<int64_t>(1, kMinCasesPerEntry / (1 + states_.size() / 16));
    std::vector<CaseStream> streams;
    for (EntryState& state : states_) {
      // Every case that the entry explains would run until the timeout.
      if (state.kinds.contains(FailureClass::kHang)) continue;
      for (const Property* p : select_properties(config_, target_.get_type())) {
        const bool is_token_property = state.entry->invocations.back().property == p->name;
        if (!state.entry->applies_to_property(p->name) ||
            !result_.get_property_result(p->name).applies ||
            (p->tier != Tier::kCore && !is_token_property))
          continue;
        const double planned_count =
            config_.cases > 0 ? static_cast<double>(config_.cases)
                              : p->case_count * target_.get_capabilities().description.effort;
        const int64_t min_case_count =
            p == &get_base_property(target_.get_type()) ? min_count : min_count / 6;
        const int64_t count =
            std::max(min_case_count, static_cast<int64_t>(case_fraction * planned_count));
        if (count > 0) streams.push_back({&state, p, count});
      }
    }
    return streams;
  }

  std::optional<Case> generate_case(CaseStream& stream) const {
    if (!stream.space) {
      Constraint space = unrestricted_target_->get_search_space(stream.property->name) +
                         stream.state->entry->constraint;
      for (const EntryState& other : states_) {
        if (other.kinds.contains(FailureClass::kHang))
          space += other.entry->constraint.make_negation();
      }
      if (!find_case(space, 100)) stream.case_count = 0;
      stream.space = std::move(space);
    }
    // With --shapes each new shape needs a compilation, so the case count is limited.
    const int64_t shape_limit = config_.shapes > 0 ? 2 : INT64_MAX;
    if (ordinal_ >= std::min(stream.case_count, shape_limit)) return std::nullopt;
    return generate_nth_case(*stream.property, *stream.space,
                             compute_hash(config_.seed, stream.state - states_.data()), ordinal_,
                             kMaxCaseCostNs);
  }

  std::optional<EvaluatedInvocation> find_new_failure(const TestInvocation& invocation,
                                                      EntryState& state) {
    if (!case_worker_ || case_worker_->needs_restart())
      case_worker_ = unrestricted_target_->acquire_worker();
    if (failure_tracker_->is_likely_fatal(invocation.c)) return std::nullopt;
    Verdict verdict = case_worker_->run_invocation(invocation, failure_tracker_->get_wait_policy());
    ++result_.cases_inside_ledger;
    if (!verdict.is_failed()) return std::nullopt;
    state.fatal_failure_count += verdict.fatal ? 1 : 0;
    if (const EntryState* known = find_explaining_entry(invocation, verdict)) {
      record_known_failure(*known->entry, invocation.property);
      return std::nullopt;
    }
    if (verdict.is_inconclusive_timeout) return std::nullopt;
    // A known fault in an earlier case may have corrupted the worker.
    if (!find_matching_finding(result_.findings, invocation, verdict.kind) &&
        verdict.kind != FailureType::kHang) {
      verdict = unrestricted_target_->acquire_worker()->run_invocation(invocation);
      if (!verdict.is_failed() || find_explaining_entry(invocation, verdict)) return std::nullopt;
    }
    return EvaluatedInvocation{invocation, verdict};
  }

  TestTarget& target_;
  const RunConfig& config_;
  BackendResult& result_;
  std::vector<EntryState> states_;
  std::unique_ptr<Worker> token_worker_;

  // For the search inside the entries.
  std::unique_ptr<TestTarget> unrestricted_target_;
  std::unique_ptr<FailureTracker> failure_tracker_;
  std::unique_ptr<Worker> case_worker_;
  std::vector<CaseStream> streams_;
  size_t stream_index_ = 0;
  int64_t ordinal_ = 0;
  int64_t invocation_index_ = 0;
  std::optional<EvaluatedInvocation> new_failure_;
};

}  // namespace

double check_known_failures(TestTarget& target, BackendResult& result) {
  LedgerChecker checker(target, result);
  checker.replay_tokens();
  return checker.search_inside_entries();
}

}  // namespace attncheck
