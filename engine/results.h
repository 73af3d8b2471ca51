// The results of a run. Every report format is generated from these types.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "engine/coverage.h"
#include "engine/run_config.h"
#include "engine/run_verdict.h"
#include "engine/scope.h"
#include "properties/diagnosis/diagnosis.h"
#include "spec/token.h"

namespace attncheck {

// A failure that duplicates a finding, and is therefore not shrunk.
struct DuplicateFailure {
  int64_t index = 0;  // in the run
  TestInvocation invocation;
  FailureKind kind;
};

// One shrunk failure.
struct Finding {
  std::vector<TestInvocation> invocations;  // the last one fails
  FailureKind kind;
  std::string message;
  std::string replay;  // the command line
  Diagnosis diagnosis;
  // The conditions that remain after shrinking. Later failures that satisfy them are duplicates.
  Constraint trigger;
  std::string avoid;        // a --where that avoids the failure, if one was found
  int64_t group = 0;        // equal for findings that appear to have the same cause
  int64_t cases = 1;        // the failure count, including duplicates
  int64_t first_trial = 0;  // its index in the run, independent of jobs and shards
  Case first_case;          // before shrinking
  bool confirmed = true;    // reproduced in a new process
  bool unfinished = false;  // the run ended before it was shrunk and confirmed
  bool known = false;
  std::string reason;  // from the ledger entry
  TargetType target_type = TargetType::kKernel;
  std::vector<DuplicateFailure> sightings;  // recorded by a shard, for deduplication in the merge
  bool is_zero_output = false;
  std::string onset;  // the threshold or the partial tile at which it starts, or ""
  // The run continued under `diagnosis.declaration`, or within `avoid` if that is empty.
  bool is_assumed = false;
  bool is_announced = false;  // RunListener::report_finding() has received it

  const TestInvocation& get_invocation() const { return invocations.back(); }
};

// A ledger entry whose token passes.
struct FixedEntry {
  std::string reason;
  std::string token;
};

// What a run assumed in order to continue past its findings.
struct Assumptions {
  std::vector<std::string> declarations;  // in order, since a later one may replace an earlier one
  std::string where;

  bool empty() const { return declarations.empty() && where.empty(); }
};

struct BackendResult {
  std::string name;
  std::string version;
  std::string error;    // why it could not be checked; status 2
  std::string not_run;  // why no case was run: it is unavailable, or the run had ended
  std::vector<std::string> declared;
  std::vector<std::string> not_taken;
  std::string supports;
  std::string fuzzed;                   // the fuzzing mode, or ""
  std::vector<std::string> on_request;  // opt-in properties that were not selected
  std::vector<PropertyResult> properties;
  std::vector<Finding> findings;
  std::vector<FixedEntry> fixed;
  std::map<std::string, int64_t> paths;       // cases for each code path
  std::map<std::string, int64_t> not_judged;  // cases for each reason, such as "unsupported: ..."
  Coverage coverage;
  Coverage shape_coverage;  // of the production shapes, over the levels of their design
  double seconds = 0;
  TargetType subject = TargetType::kKernel;
  std::string picture;  // of a mask builder or a model that passed
  std::vector<std::string> unpassed_parameters;
  bool copies_output = false;
  bool is_shard = false;
  Interface interface;
  bool has_contract = false;
  bool is_replay = false;
  StopCause stop_cause = StopCause::kNone;
  Scope scope;
  std::map<std::string, int64_t> stated_precision;  // passes for each undeclared class
  int64_t cases_inside_ledger = 0;
  double compile_seconds = 0;
  int64_t compiled_shapes = 0;  // the pooled shapes that a compiling backend ran
  int64_t compiling_cases = 0;  // the cases during which the backend compiled
  int64_t reduced_cases = 0;    // made smaller, because the backend is slow
  int64_t omitted_cases = 0;    // planned and not run, because the backend is slow or compiles
  Assumptions assumptions;
  RefusalSummary refusals;  // set by finish_counting()
  RefusalTracker refusal_tracker;

  PropertyResult& get_property_result(const std::string& property_name);
  // Counts `verdict` by property, code path and reason.
  void record_verdict(const TestInvocation& invocation, const Verdict& verdict);
  bool has_new_failure() const;
  // Whether a new finding remains under `assumptions`.
  bool has_unassumed_failure() const;
  // Returns the result as it is once the user has stated `assumptions`.
  BackendResult accept_assumptions() const;
  // Computes the results that depend on the final counts. `space` holds the run's possible cases.
  void finish_counting(const Constraint& space);
  VerdictDecision get_verdict() const;
  // Returns the error, "interrupted", the reason for an incomplete verdict, or "".
  std::string get_error_message() const;
  bool has_results() const;
  bool is_python() const;
  // The constraint that the adapter inferred from the kernel's assertions, or "".
  std::string get_inferred_limits() const;
  // Returns the groups of new findings, faults before conventions, each with its simplest first.
  std::vector<std::vector<const Finding*>> group_findings() const;
};

// Whether a declaration explains the representative finding of `group`.
inline bool is_convention(const std::vector<const Finding*>& group) {
  return !group[0]->diagnosis.declaration.empty();
}

// Whether `group` fails only in float64, and only because the kernel computes in float32.
bool is_dtype_limit(const std::vector<const Finding*>& group);

std::string get_release();

struct Report {
  uint64_t seed = 0;
  int64_t cases = 0;
  std::string where;
  Shard shard;
  bool interrupted = false;
  std::vector<BackendResult> backends;
  std::string ledger;  // a digest of its entries
  int64_t shapes = 0;
  std::string expect;
  bool replayed = false;                // a replay of one token, which has no seed
  std::string version = get_release();  // of attncheck

  // The maximum over the backends that ran: 0 for a pass, 1 for a failure, 2 if incomplete.
  int get_exit_status() const;
};

}  // namespace attncheck
