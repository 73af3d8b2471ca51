#include "cli/next_step.h"

#include "base/files.h"
#include "base/strings.h"
#include "cli/targets.h"

namespace attncheck {
namespace {

// Returns the options that chose the cases of the run, since only those were verified.
std::vector<std::string> list_run_arguments(const Options& options, const Assumptions& added) {
  std::vector<std::string> arguments;
  const auto add_option = [&](const char* name, const std::string& value) {
    if (!value.empty()) arguments.insert(arguments.end(), {name, value});
  };
  const auto add_number = [&](const char* name, auto value, auto default_value) {
    if (value != default_value) add_option(name, format_string("{}", value));
  };
  const RunConfig& run = options.run;
  add_option("--contract", options.contract_path);
  add_option("--known", options.known_path);
  add_option("--expect", run.expect);
  add_option("--where", (run.where + Constraint(added.where)).to_string());
  for (const std::string& declaration : run.declare) add_option("--declare", declaration);
  for (const std::string& declaration :
       parse_declarations(join_strings(added.declarations, " ")).list_declarations())
    add_option("--declare", declaration);
  add_option("--property", join_strings(run.properties, ","));
  add_number("--seed", run.seed, RunConfig().seed);
  add_number("--cases", run.cases, 0);
  add_number("--time", run.time, 0);
  add_number("--shapes", run.shapes, 0);
  add_number("--timeout", options.timeout, 0);
  return arguments;
}

bool is_passing(const BackendResult& result) {
  return !result.is_shard && result.get_verdict().verdict == RunVerdict::kPass;
}

std::string format_step(const char* description, const char* command, const Assumptions& added,
                        const BackendResult& result, const Options& options) {
  std::vector<std::string> arguments = {command, result.name};
  std::ranges::copy(list_run_arguments(options, added), std::back_inserter(arguments));
  return format_string("Every case passes under the assumptions. If they are intended, {}:\n  {}\n",
                       description, format_command_line(arguments, result.name, options));
}

}  // namespace

std::string format_next_step(const BackendResult& result, const Options& options) {
  const std::vector<std::vector<const Finding*>> groups = result.group_findings();
  if (groups.empty()) return "";
  BackendResult accepted = result.accept_assumptions();
  const bool passes_as_declared = is_passing(accepted);
  // A contract states the limits that were inferred.
  accepted.interface.erase(kInferredLimitsKey);
  if (!result.interface.empty() && !result.has_contract && is_passing(accepted) &&
      !has_contents(options.init_output_path))
    return format_step("pin them in a contract", "init", {}, result, options);
  if (passes_as_declared)
    return format_step("state them", "check", result.assumptions, result, options);
  const auto fault = std::ranges::find_if(
      groups, [](const auto& group) { return !group[0]->is_assumed && group[0]->confirmed; });
  if (fault == groups.end()) return "";
  return format_string("Reproduce the first failure with:\n  {}\n", fault->front()->replay);
}

}  // namespace attncheck
