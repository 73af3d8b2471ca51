#include "base/interrupt.h"
#include "base/strings.h"
#include "cli/backend_run.h"
#include "cli/outputs.h"
#include "cli/sanitized_worker.h"
#include "cli/targets.h"
#include "fuzz/driver/session.h"

namespace attncheck {
namespace {

BackendResult run_fuzzing(const Options& options, const RunRequest& request,
                          const ProcessExecutor& executor) {
  FuzzConfig fuzz_config{.fuzzer_program = find_clang_only_program("attncheck-fuzzer"),
                         .corpus_directory = options.corpus_directory,
                         .minimizes_corpus = options.minimize,
                         .timeout = options.timeout};
  return run_with_target(request, [&](TestTarget& uninstrumented_target, BackendResult& result) {
    if (!options.sanitize && !find_instrumented_plugin(executor.get_command()))
      return fuzz_backend(fuzz_config, uninstrumented_target, uninstrumented_target, result);
    // Under the sanitizers, the fuzzer loads the plugin into its own process.
    Options sanitized_options = options;
    sanitized_options.sanitize = true;
    ProcessExecutor sanitized_executor = make_executor(request.backend, sanitized_options);
    fuzz_config.plugin = sanitized_executor.get_command().arguments[1];
    fuzz_config.kernel_name = sanitized_executor.get_command().arguments[2];
    if (options.sanitize)
      return fuzz_backend(fuzz_config, uninstrumented_target, uninstrumented_target, result);
    TestTarget instrumented_target(request.backend, request.config, sanitized_executor,
                                   request.listener, request.known);
    fuzz_backend(fuzz_config, instrumented_target, uninstrumented_target, result);
  });
}

}  // namespace

int run_fuzz(const Options& options) {
  if (options.run.shapes > 0)
    throw InputError("fuzz does not support --shapes; fix sizes with --where");
  validate_output_paths(options);
  const std::vector<KnownFailure> ledger = load_ledger(options);
  Report report{.seed = options.run.seed,
                .where = options.run.where.to_string(),
                .ledger = compute_ledger_digest(ledger)};
  report.backends.push_back(run_on_backend(options.backends[0], options, ledger,
                                           std::bind_front(run_fuzzing, std::cref(options))));
  report.interrupted = get_interrupt_signal() != 0;
  print_backend_result(report.backends[0], report, options);
  return finish_run(report, options);
}

}  // namespace attncheck
