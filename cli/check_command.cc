#include "base/files.h"
#include "base/interrupt.h"
#include "base/strings.h"
#include "cli/backend_run.h"
#include "cli/console.h"
#include "cli/next_step.h"
#include "cli/outputs.h"
#include "cli/targets.h"
#include "engine/known/ledger_writer.h"
#include "report/text_report.h"

namespace attncheck {
namespace {

// Returns the names of the bundled plugins, excluding catalogs of other backends.
std::vector<std::string> list_bundled_backends(const Options& options) {
  std::vector<std::string> names = list_bundled_plugins();
  std::erase_if(names, [&](const std::string& name) {
    try {
      return !load_description(name, options).catalog.empty();
    } catch (const InputError&) {
      return false;  // check_backend() reports the error.
    }
  });
  return names;
}

// --write-known keeps every entry of --known. A new file gets the bundled entries for `backends`.
std::vector<KnownFailure> select_initial_entries(const Options& options,
                                                 const std::vector<std::string>& backends,
                                                 std::vector<KnownFailure> ledger) {
  if (!options.known_path.empty()) return ledger;
  if (has_contents(options.write_known_path)) return {};
  const std::vector<std::string> bundled_names = list_bundled_plugins();
  std::erase_if(ledger, [&](const KnownFailure& entry) {
    return std::ranges::all_of(backends, [&](const std::string& name) {
      return select_backend_entries({entry}, name, bundled_names).empty();
    });
  });
  return ledger;
}

// Excluding a fault's cases changes which cases are generated, and those may fail too, so the check
// repeats until it adds no ledger entry.
BackendResult check_and_write_known(const std::string& name, const Options& options,
                                    KnownFailureWriter& ledger_writer) {
  for (int round = 1;; ++round) {
    BackendResult result = check_backend(name, options, ledger_writer.get_entries());
    if (get_interrupt_signal() != 0) return result;
    for (const std::vector<const Finding*>& group : result.group_findings()) {
      print_text(format_string("{}, round {}: recording a fault of {}\n{}\n", name, round,
                               group[0]->get_invocation().property, format_finding(*group[0])));
    }
    if (!ledger_writer.add_result(get_ledger_name(name, list_bundled_plugins()), result))
      return result;
  }
}

}  // namespace

int run_check(const Options& options) {
  validate_output_paths(options);
  const std::vector<KnownFailure> ledger = load_ledger(options);
  const std::vector<std::string> names =
      options.backends.empty() ? list_bundled_backends(options) : options.backends;
  std::optional<KnownFailureWriter> ledger_writer;
  if (!options.write_known_path.empty())
    ledger_writer.emplace(options.write_known_path, select_initial_entries(options, names, ledger));
  Report report{options.run.seed, options.run.cases, options.run.where.to_string(),
                options.run.shard};
  std::string stop_reason;
  for (const std::string& name : names) {
    if (!stop_reason.empty()) {
      report.backends.push_back({.name = name, .not_run = stop_reason});
      continue;
    }
    BackendResult result = ledger_writer ? check_and_write_known(name, options, *ledger_writer)
                                         : check_backend(name, options, ledger);
    print_backend_result(result, report, options);
    if (options.stops_at_failing_backend && result.has_new_failure())
      stop_reason = format_string("--fail-fast ended the run at {}", name);
    report.interrupted = get_interrupt_signal() != 0;
    if (report.interrupted) stop_reason = "the run was interrupted before it";
    report.backends.push_back(std::move(result));
  }
  report.shapes = options.run.shapes;
  report.expect = options.run.expect;
  report.ledger = compute_ledger_digest(ledger_writer ? ledger_writer->get_entries() : ledger);
  if (ledger_writer)
    print_text(format_added_entries(options.write_known_path, ledger_writer->get_added_entries()));
  const int status = finish_run(report, options);
  if (report.backends.size() == 1 && !report.interrupted && !options.print_test)
    print_text(format_next_step(report.backends[0], options));
  return status;
}

}  // namespace attncheck
