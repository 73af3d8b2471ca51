// Runs one property, or one token, in the process of a GoogleTest program.
#include <cstdlib>
#include <random>

#include "attncheck/gtest_runner.h"
#include "base/strings.h"
#include "engine/test_run.h"
#include "engine/workers/in_process_executor.h"
#include "report/text_report.h"

namespace attncheck {
namespace {

constexpr int64_t kDefaultCaseCount = 100;

struct TestOutcome {
  bool failed = false;
  int64_t passed_cases = 0;
  std::string message;
};

// Returns the value of `key` in RC_PARAMS, RapidCheck's configuration environment variable.
std::optional<std::string> get_parameter(const std::string& key) {
  const char* parameters = std::getenv("RC_PARAMS");
  std::optional<std::string> value;
  for (const std::string& assignment : split_string(strip_quotes(parameters ? parameters : ""))) {
    if (assignment.starts_with(key + "=")) value = assignment.substr(key.size() + 1);
  }
  return value;
}

uint64_t get_integer_parameter(const std::string& key, uint64_t default_value) {
  const std::optional<std::string> value = get_parameter(key);
  if (!value) return default_value;
  if (const std::optional<uint64_t> number = parse_integer<uint64_t>(*value)) return *number;
  throw InputError(
      format_string("RC_PARAMS: expected a whole number for {}, not '{}'", key, *value));
}

std::string format_failure(Finding finding) {
  const std::string& name = finding.get_invocation().property;
  const std::string token = make_token(finding.invocations);
  finding.replay = format_string("RC_PARAMS=\"reproduce={}\"", token);
  return format_string("{}: {}\n{}token: {}\n", name, get_property(name).claim,
                       format_finding(finding), token);
}

TestOutcome run_token(const attncheck_backend& descriptor,
                      const std::vector<TestInvocation>& invocations,
                      const std::string& declarations) {
  const RunConfig config{.declare = {declarations}, .is_replay = true};
  InProcessExecutor executor(descriptor);
  RunListener listener;
  const BackendResult result = replay_invocations({"", config, executor, listener}, invocations);
  if (!result.findings.empty())
    return {.failed = true, .message = format_failure(result.findings[0])};
  if (!result.error.empty()) return {.failed = true, .message = result.error};
  return {.passed_cases = 1, .message = format_scope(result.scope, result.subject)};
}

TestOutcome run_property(const attncheck_backend& descriptor, const Property& tested_property,
                         const Constraint& where) {
  // Any other value of `reproduce` is for the program's own RapidCheck tests.
  if (const auto token = get_parameter("reproduce"); token && token->starts_with("ac1:")) {
    const std::vector<TestInvocation> invocations = resolve_token(*token);
    if (invocations.back().property == tested_property.name)
      return run_token(descriptor, invocations, "");
  }
  const RunConfig config{
      .seed = get_integer_parameter("seed", std::random_device()()),
      .cases = static_cast<int64_t>(get_integer_parameter("max_success", kDefaultCaseCount)),
      .properties = {tested_property.name},
      .where = where,
      .jobs = 1,
      .fail_fast = true,
      .skips_unavailable = true};
  InProcessExecutor executor(descriptor);
  RunListener listener;
  const BackendResult result = run_tests({"", config, executor, listener});
  const std::string seed = format_string("RC_PARAMS=\"seed={}\"", config.seed);
  if (!result.findings.empty())
    return {.failed = true, .message = format_failure(result.findings[0]) + "found with " + seed};
  if (!result.error.empty()) throw InputError(result.error);
  if (!result.not_run.empty()) return {.message = result.not_run};
  if (result.properties.empty()) return {.message = "the backend has no such property"};
  const PropertyResult& counts = result.properties[0];
  if (!counts.applies) return {.message = counts.not_checked};
  const VerdictDecision decision = result.get_verdict();
  if (decision.verdict == RunVerdict::kPass)
    return {.passed_cases = counts.passed, .message = format_scope(result.scope, result.subject)};
  // Each test runs one property, and only a core property can make a whole run incomplete.
  return {.failed = tested_property.tier == Tier::kCore,
          .message = format_string("incomplete with {}: {}\n{}", seed, decision.reason,
                                   format_frequencies(result.not_judged, "\n"))};
}

// No exception may cross the C interface.
attncheck_test_result export_outcome(const std::function<TestOutcome()>& run_test) {
  thread_local TestOutcome outcome;
  try {
    outcome = run_test();
  } catch (const std::exception& error) {
    outcome = {.failed = true, .message = std::string("attncheck: ") + error.what()};
  }
  outcome.message = escape_workflow_commands(outcome.message);
  return {outcome.failed ? 1 : 0, outcome.passed_cases, outcome.message.c_str()};
}

}  // namespace
}  // namespace attncheck

const char* attncheck_property_at(size_t index, int* on_request) {
  const std::vector<const attncheck::Property*>& all_properties = attncheck::get_properties();
  if (index >= all_properties.size()) return nullptr;
  *on_request = all_properties[index]->tier == attncheck::Tier::kOnRequest ? 1 : 0;
  return all_properties[index]->name;
}

attncheck_test_result attncheck_run_test(const attncheck_backend* backend, const char* property,
                                         const char* where) {
  return attncheck::export_outcome([&] {
    return attncheck::run_property(*backend, attncheck::get_property(property),
                                   attncheck::Constraint(where));
  });
}

attncheck_test_result attncheck_run_token(const attncheck_backend* backend, const char* token,
                                          const char* declarations) {
  return attncheck::export_outcome([&] {
    return attncheck::run_token(*backend, attncheck::resolve_token(token), declarations);
  });
}
