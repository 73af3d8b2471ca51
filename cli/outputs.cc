#include "cli/outputs.h"

#include <algorithm>
#include <cstdlib>

#include "base/files.h"
#include "base/interrupt.h"
#include "base/strings.h"
#include "cli/console.h"
#include "cli/targets.h"
#include "report/github_report.h"
#include "report/html_report.h"
#include "report/json_report.h"
#include "report/junit_report.h"
#include "report/regression.h"
#include "report/text_report.h"

namespace attncheck {
namespace {

struct FileFormat {
  std::string Options::* path;
  std::string (*format_report)(const Report&);
};

constexpr FileFormat kFormats[] = {
    {&Options::json_path, format_json_report},
    {&Options::junit_path, format_junit_report},
    {&Options::html_path, format_html_report},
};

// Returns the first finding of each group. For `replay`, returns the token's finding even if it is
// a known failure.
std::vector<const Finding*> list_representative_findings(const BackendResult& backend,
                                                         const Options& options) {
  if (!options.token.empty() && !backend.findings.empty()) return {backend.findings.data()};
  std::vector<const Finding*> faults;
  for (const std::vector<const Finding*>& group : backend.group_findings())
    faults.push_back(group[0]);
  return faults;
}

// Replays `finding` in a worker that saves the tensors of each call.
void save_tensors(const BackendResult& backend, const Finding& finding, const Options& options) {
  if (backend.subject != TargetType::kKernel)
    return print_text(
        format_string("No tensors are saved for {}, which is not a kernel\n", backend.name));
  std::string label = std::filesystem::path(backend.name).filename();
  std::ranges::replace_if(
      label,
      [](unsigned char character) { return std::isalnum(character) == 0 && character != '-'; },
      '_');
  const std::string directory = std::filesystem::path(options.tensor_directory) /
                                (label + "." + make_finding_identifier(finding));
  make_directory(directory);
  const WorkerSettings settings{.declarations = join_strings(options.run.declare, " "),
                                .record_directory = directory,
                                .contract = options.run.contract};
  const std::unique_ptr<Worker> worker = make_executor(backend.name, options).start_worker();
  worker->set_settings(settings);
  worker->run_invocations(finding.invocations);
  if (std::filesystem::is_empty(directory))
    throw InputError(format_string("no call could be saved in {}", directory));
  print_text(
      format_string("Saved the calls of {} in {}\n", make_token(finding.invocations), directory));
}

void write_github_outputs(const Report& report) {
  const char* actions = std::getenv("GITHUB_ACTIONS");
  if (actions && std::string_view(actions) == "true")
    print_unescaped(format_github_annotations(report));
  const char* summary = std::getenv("GITHUB_STEP_SUMMARY");
  if (summary && *summary != '\0') append_file(summary, format_github_summary(report));
}

}  // namespace

void validate_output_paths(const Options& options) {
  std::vector<std::string> output_paths = {options.write_known_path};
  for (const FileFormat& format : kFormats) output_paths.push_back(options.*format.path);
  std::erase(output_paths, "");
  std::vector<std::string> used_paths = options.report_paths;
  used_paths.push_back(options.contract_path);
  if (options.write_known_path.empty() ||
      !is_same_file(options.known_path, options.write_known_path))
    used_paths.push_back(options.known_path);
  for (const std::string& path : output_paths) {
    require_writable(path);
    if (std::ranges::any_of(used_paths, [&](const std::string& used_path) {
          return is_same_file(path, used_path);
        }))
      throw InputError(format_string("{} is named twice, and would be overwritten", path));
    used_paths.push_back(path);
  }
  if (!options.tensor_directory.empty()) make_directory(options.tensor_directory);
}

void write_outputs(const Report& report, const Options& options) {
  // A failed write, such as on a full disk, must not prevent writing the other reports.
  std::vector<std::string> errors;
  const auto try_write = [&](const auto& write_output) {
    try {
      write_output();
    } catch (const InputError& error) {
      errors.emplace_back(error.what());
    }
  };
  for (const FileFormat& format : kFormats) {
    if (!(options.*format.path).empty())
      try_write([&] { write_file(options.*format.path, format.format_report(report)); });
  }
  try_write([&] { write_github_outputs(report); });
  for (const BackendResult& backend : report.backends) {
    for (const Finding* finding : list_representative_findings(backend, options)) {
      if (options.print_test) print_text("\n" + format_regression_test(backend, *finding));
      if (!options.tensor_directory.empty() && !report.interrupted)
        try_write([&] { save_tensors(backend, *finding, options); });
    }
  }
  if (!errors.empty()) throw InputError(join_strings(errors, "; "));
}

void print_errors(const Report& report) {
  for (const BackendResult& backend : report.backends) {
    if (const std::string problem = backend.get_error_message(); !problem.empty())
      print_error(format_string("{}: {}", backend.name, problem));
  }
}

int finish_run(const Report& report, const Options& options) {
  for (const BackendResult& backend : report.backends) {
    if (backend.error.empty() || backend.has_results()) print_text(format_verdict(backend));
  }
  print_errors(report);
  write_outputs(report, options);
  return report.interrupted ? 128 + get_interrupt_signal() : report.get_exit_status();
}

}  // namespace attncheck
