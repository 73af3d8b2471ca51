#include "engine/saved_replay.h"

#include <algorithm>

#include "base/clock.h"
#include "base/files.h"
#include "base/printable.h"
#include "base/strings.h"
#include "engine/test_target.h"
#include "harness/call_form.h"
#include "oracles/user_tensors.h"
#include "properties/user_calls/output_check.h"
#include "properties/user_calls/output_diagnosis.h"
#include "properties/user_calls/problem_shrinker.h"
#include "properties/user_calls/saved_properties.h"
#include "spec/fields.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// In seconds. A worker's own timeout grows with the case's cost much faster, to an hour for a call
// of production size. A call that exceeds these counts as hung only if a small one does too.
constexpr double kMinCallSeconds = 30;
constexpr double kCallSecondsPerCostSecond = 10;
constexpr double kShrinkSeconds = 120;

// Evaluates problems in a worker, and replaces the worker after a crash or a hang.
class ProblemRunner {
 public:
  ProblemRunner(TestTarget& target, const SavedReplayRequest& request)
      : target_(target),
        settings_{.declarations = target.get_settings().declarations,
                  .contract = target.config.contract,
                  .saved_call_path = request.candidate_path},
        base_timeout_(
            std::max(kMinCallSeconds,
                     4 * (request.timeout > 0 ? request.timeout
                                              : target.get_capabilities().description.timeout))) {}

  Verdict evaluate_problem(const Problem& problem, WaitPolicy policy = WaitPolicy::kExtended) {
    const TestInvocation invocation = store_problem(problem, kSavedOutputProperty);
    Worker& worker = get_worker();
    worker.submit_invocations({&invocation, 1}, policy);
    const double cost_seconds = kCallSecondsPerCostSecond * estimate_cost_ns(problem.c) * 1e-9;
    // For a small case, the worker's own timeout expires first, and is conclusive.
    const double timeout = cost_seconds < 1 ? HUGE_VAL : base_timeout_ + cost_seconds;
    for (const Clock::time_point start = Clock::now(); get_seconds_since(start) < timeout;) {
      wait_for_workers({&worker});
      if (const std::optional<std::vector<Verdict>> verdicts = worker.poll_verdicts())
        return verdicts->back();
    }
    worker_.reset();
    return {.status = Status::kFailed,
            .kind = FailureType::kHang,
            .message = format_string(
                "the call did not return within {:.0f} s; --timeout allows more", timeout),
            .fatal = true,
            .is_inconclusive_timeout = true};
  }

  Diagnosis diagnose_problem(const Problem& problem, const char* property) {
    return get_worker().diagnose_invocation(store_problem(problem, property));
  }

  // Later calls run in a new worker, which saves them in `directory`.
  void start_recording(const std::string& directory) {
    worker_.reset();
    make_directory(directory);
    settings_.record_directory = directory;
  }

  Worker& get_worker() {
    if (!worker_ || worker_->needs_restart()) {
      worker_ = target_.acquire_unconstrained_worker();
      worker_->set_settings(settings_);
    }
    return *worker_;
  }

 private:
  TestInvocation store_problem(const Problem& problem, const char* property) const {
    write_file(settings_.saved_call_path, make_saved_call(problem).serialize_file());
    return {property, problem.c};
  }

  TestTarget& target_;
  WorkerSettings settings_;
  double base_timeout_;
  std::unique_ptr<Worker> worker_;
};

std::string get_preferred_layout(const TestTarget& target) {
  const Interface& interface = target.get_capabilities().description.interface;
  if (interface.contains("layout")) return interface.at("layout");
  const bool is_flash = target.name.starts_with("flash:") ||
                        (interface.contains("kind") && interface.at("kind") == "flash");
  return is_flash ? "blhd" : "bhld";
}

// Finds a form of the call that the backend supports. What the file leaves open follows the
// backend.
bool adapt_to_backend(SavedCall& saved, const Constraint& supported) {
  Problem& problem = saved.problem;
  // Rules are materialized in a mask tensor only if no alignment lets them be passed as flags.
  const Constraint same_encoding =
      supported + Constraint(has_mask_tensor(problem.c) ? "" : "spelling=flags");
  for (const bool adds_causal : {false, true}) {
    for (const Constraint* space : {&same_encoding, &supported}) {
      for (const bool flips_alignment : {false, true}) {
        Problem candidate{
            .c = problem.c,
            .mask = {.sequences = problem.mask.sequences, .rules = problem.mask.rules}};
        PositionRules& rules = candidate.mask.rules;
        if (adds_causal) candidate.c.causal = rules.causal = true;
        const bool keeps_positions =
            set_alignment(candidate, rules.bottom_right != flips_alignment);
        if ((adds_causal && saved.states_causal) || (saved.states_alignment && !keeps_positions) ||
            !adapt_form(candidate.c, *space))
          continue;
        problem.c = candidate.c;
        problem.mask.rules = rules;
        return true;
      }
    }
  }
  return false;
}

// Returns why the backend cannot run the call, or "".
std::string prepare_call(SavedCall& saved, const Constraint& supported,
                         std::vector<std::string>& notes) {
  Problem& problem = saved.problem;
  if (adapt_to_backend(saved, supported)) return "";
  if (problem.c.backward) {
    problem.c = remove_backward_pass(problem.c);
    problem.dout = problem.dlse = {};
    notes.emplace_back(
        "the file has the output's gradient, but the backend takes no such backward pass");
    if (adapt_to_backend(saved, supported)) return "";
  }
  // Names a clause that no change of the form can satisfy, if there is one.
  const Clause* violated = supported.find_violated_clause(problem.c);
  for (const Clause& clause : supported.get_clauses()) {
    if (Case c = problem.c; adapt_form(c, Constraint(clause))) continue;
    violated = &clause;
    break;
  }
  return "the backend cannot take this call: it needs " + violated->to_string();
}

void add_file_notes(const SavedCall& saved, std::vector<std::string>& notes) {
  if (!saved.ignored_names.empty())
    notes.push_back("not used: " + join_strings(saved.ignored_names, ", "));
  if (saved.had_dropout) notes.emplace_back("the call had dropout, and is replayed without it");
  if (!saved.states_causal && !has_mask_tensor(saved.problem.c) && !saved.problem.c.causal)
    notes.emplace_back(
        "the file does not say whether the call was causal; --set causal=1 makes it so");
  if (std::string note = describe_empty_rows(saved.problem); !note.empty())
    notes.push_back(std::move(note));
}

const char* get_oracle_property(const Case& c) {
  return c.backward ? "gradients-match" : "matches-oracle";
}

// Returns cases for generated values, of which the first is about twice the shrunk size. At that
// size itself, many values pass or give only a small error.
std::vector<Case> list_generated_cases(const Case& evidence, const Case& shrunk,
                                       const Constraint& supported) {
  Case c = shrunk;
  c.head_dim = evidence.head_dim;
  c.v_dim = evidence.v_dim;
  c.scale = evidence.scale;
  Case longer = c;
  longer.q_len = std::min(evidence.q_len, 2 * c.q_len + 2);
  longer.kv_len = std::min(evidence.kv_len, 2 * c.kv_len + 2);
  std::vector<Case> cases;
  for (Case candidate : {longer, c, evidence}) {
    if (candidate.backward == shrunk.backward && adapt_form(candidate, supported))
      cases.push_back(candidate);
  }
  return cases;
}

// Combines what the output of `evidence` shows, the measured weights of `shrunk`, and the diagnosis
// of generated values that fail in the same way.
Diagnosis diagnose_problems(ProblemRunner& runner, const Problem& evidence, const Problem& shrunk,
                            const FailureKind& kind, const Constraint& supported,
                            std::vector<std::string>& notes) {
  Diagnosis diagnosis = runner.diagnose_problem(evidence, kSavedOutputProperty);
  diagnosis.picture.clear();
  Diagnosis measured = runner.diagnose_problem(shrunk, kSavedWeightsProperty);
  diagnosis.weights = std::move(measured.weights);
  if (diagnosis.cause.empty()) diagnosis.cause = std::move(measured.cause);
  bool has_only_passes = true;
  for (const Case& c : list_generated_cases(evidence.c, shrunk.c, supported)) {
    const TestInvocation generated{get_oracle_property(c), c};
    const Verdict verdict = runner.get_worker().run_invocation(generated, WaitPolicy::kNominal);
    has_only_passes = has_only_passes && verdict.status == Status::kPassed;
    if (verdict.kind != kind) continue;
    if (!diagnosis.cause.empty()) break;
    // A small error passes under a wider bound. Only the saved values may suggest a declaration.
    const Diagnosis general = runner.get_worker().diagnose_invocation(generated);
    if (general.declaration.empty()) diagnosis.cause = general.cause;
    if (!diagnosis.cause.empty()) break;
  }
  if (has_only_passes)
    notes.emplace_back("the failure depends on the values: random ones of the same shape pass");
  return diagnosis;
}

// Returns nullopt if only a timeout suggests a failure.
std::optional<Finding> minimize_failure(ProblemRunner& runner, Problem original,
                                        const Verdict& original_verdict,
                                        const Constraint& supported,
                                        const SavedReplayRequest& request,
                                        std::vector<std::string>& notes) {
  Finding finding{
      .kind = original_verdict.kind, .message = original_verdict.message, .first_case = original.c};
  const bool is_hang = finding.kind == FailureType::kHang;
  const Deadline deadline(kShrinkSeconds);
  ProblemShrinker shrinker(std::move(original), supported, [&](const Problem& candidate) {
    if (deadline.has_expired()) return false;
    const Verdict verdict =
        runner.evaluate_problem(candidate, is_hang ? WaitPolicy::kBrief : WaitPolicy::kNominal);
    if (verdict.kind == finding.kind) finding.message = verdict.message;
    return verdict.kind == finding.kind;
  });
  if (original_verdict.fatal) shrinker.try_short_prefixes();
  shrinker.shrink_batch();
  const Problem evidence = shrinker.get_problem();
  shrinker.shrink_fully();
  if (deadline.has_expired())
    notes.push_back(format_string(
        "shrinking stopped after {} s; replay the shrunk file to continue", kShrinkSeconds));
  const Problem& shrunk = shrinker.get_problem();
  if (!original_verdict.fatal)
    finding.diagnosis = diagnose_problems(runner, evidence, shrunk, finding.kind, supported, notes);

  runner.start_recording(request.record_directory);
  const Verdict confirmation = runner.evaluate_problem(shrunk);
  finding.confirmed = confirmation.is_failed();
  if (is_hang && (confirmation.is_inconclusive_timeout ||
                  (!finding.confirmed && original_verdict.is_inconclusive_timeout)))
    return std::nullopt;
  if (finding.confirmed) finding.message = confirmation.message;
  finding.invocations = {{get_oracle_property(shrunk.c), shrunk.c}};
  return finding;
}

}  // namespace

SavedReplay replay_saved_call(const RunRequest& run, SavedReplayRequest request) {
  const Clock::time_point start = Clock::now();
  TestTarget target(run.backend, run.config, run.executor, run.listener, {});
  target.require_runnable();
  if (target.get_type() != TargetType::kKernel)
    throw InputError(format_string("saved tensors are for a kernel, and this is a {}",
                                   get_target_type_name(target.get_type())));
  const BackendCapabilities& capabilities = target.get_capabilities();
  request.options.preferred_layout = get_preferred_layout(target);
  SavedCall saved;
  try {
    saved =
        interpret_saved_call(std::move(request.file), request.options, capabilities.conventions);
  } catch (const InputError& error) {
    throw InputError(format_string("{}: {}", request.name, error.what()));
  }

  SavedReplay replay{.result = target.make_initial_result()};
  BackendResult& result = replay.result;
  result.is_replay = true;
  result.error = prepare_call(saved, capabilities.supported, replay.notes);
  replay.call =
      format_string("{}; q has the axes {}", describe_case(saved.problem.c), saved.layout);
  add_file_notes(saved, replay.notes);
  if (const std::string input = find_non_finite_input(saved.problem); !input.empty())
    result.error =
        format_string("the input {}, so the fault lies before the attention call", input);
  if (!result.error.empty()) return replay;

  ProblemRunner runner(target, request);
  const Verdict verdict = runner.evaluate_problem(saved.problem);
  result.record_verdict({get_oracle_property(saved.problem.c), saved.problem.c}, verdict);
  result.coverage = {};
  if (verdict.is_failed()) {
    replay.notes.push_back("before shrinking, " + get_first_line(verdict.message));
    std::optional<Finding> finding = minimize_failure(
        runner, std::move(saved.problem), verdict, capabilities.supported, request, replay.notes);
    if (finding) result.findings.push_back(std::move(*finding));
    if (!finding) result.error = "no small call confirms a hang: " + verdict.message;
  } else if (verdict.status != Status::kPassed) {
    result.error = "the call was not judged: " + verdict.message;
  } else if (!saved.output.out.empty()) {
    const Verdict saved_verdict =
        judge_output(saved.problem, saved.output, capabilities.conventions);
    if (saved_verdict.is_failed())
      replay.notes.push_back(
          format_string("the file's own result is wrong, so it comes from another kernel or other "
                        "arguments, or from a failure that does not repeat: {}",
                        saved_verdict.message));
  }
  result.seconds = get_seconds_since(start);
  return replay;
}

}  // namespace attncheck
