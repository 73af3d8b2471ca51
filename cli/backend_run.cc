#include "cli/backend_run.h"

#include "base/strings.h"
#include "cli/console.h"
#include "cli/progress.h"
#include "cli/targets.h"
#include "report/text_report.h"

namespace attncheck {

BackendResult run_on_backend(const std::string& backend, const Options& options,
                             const std::vector<KnownFailure>& ledger,
                             const BackendCommand& command) {
  try {
    ProcessExecutor executor = make_executor(backend, options);
    ProgressDisplay progress(backend, !options.run.fail_fast);
    return command({backend, options.run, executor, progress,
                    select_backend_entries(ledger, backend, list_bundled_plugins())},
                   executor);
  } catch (const InputError& error) {
    return {.name = backend, .error = error.what()};
  }
}

BackendResult check_backend(const std::string& name, const Options& options,
                            const std::vector<KnownFailure>& ledger) {
  return run_on_backend(name, options, ledger, [](const RunRequest& request, const Executor&) {
    return run_tests(request);
  });
}

void print_backend_result(const BackendResult& result, const Report& report,
                          const Options& options) {
  print_text(format_backend_result(result, report, !options.run.fail_fast && has_merged_streams()));
}

}  // namespace attncheck
