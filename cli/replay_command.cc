#include "base/interrupt.h"
#include "base/strings.h"
#include "cli/backend_run.h"
#include "cli/console.h"
#include "cli/outputs.h"
#include "cli/saved_replay_command.h"
#include "cli/targets.h"
#include "report/text_report.h"

namespace attncheck {

int run_replay(const Options& options) {
  if (is_saved_call_argument(options.token)) return run_saved_replay(options);
  if (!options.saved_call_overrides.empty() || !options.reproducer_prefix.empty())
    throw InputError("--set and --output are for the replay of a file, not of a token");
  const std::vector<TestInvocation> invocations = resolve_token(options.token);
  validate_output_paths(options);
  const BackendResult result = run_on_backend(options.backends[0], options, load_ledger(options),
                                              [&](const RunRequest& request, const Executor&) {
                                                return replay_invocations(request, invocations);
                                              });
  print_text(format_replay(result, invocations.back()));
  const Report report{.interrupted = result.stop_cause == StopCause::kSignal,
                      .backends = {result},
                      .replayed = true};
  print_errors(report);
  write_outputs(report, options);
  return report.interrupted ? 128 + get_interrupt_signal() : report.get_exit_status();
}

}  // namespace attncheck
