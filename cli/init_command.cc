#include "base/files.h"
#include "base/interrupt.h"
#include "base/strings.h"
#include "cli/backend_run.h"
#include "cli/console.h"
#include "cli/contract_file.h"
#include "cli/outputs.h"
#include "cli/targets.h"

namespace attncheck {
namespace {

std::string normalize_spaces(const std::string& words) {
  return join_strings(split_string(words), " ");
}

Contract infer_contract(const Options& options) {
  const BackendDescription description = load_description(options.backends[0], options);
  if (description.target_type != TargetType::kKernel)
    throw InputError("a contract is for a kernel, not for a mask builder or a model");
  // The constructor rejects an invalid description before any file is written.
  const BackendCapabilities validated(description, join_strings(options.run.declare, " "));
  Contract contract{
      normalize_spaces(description.takes),
      normalize_spaces(description.supports + " " + options.run.where.to_string()),
      normalize_spaces(description.declares + " " + join_strings(options.run.declare, " ")),
      description.interface};
  // `supports` already contains them.
  contract.interface.erase(kInferredLimitsKey);
  return contract;
}

void add_assumptions(const Assumptions& assumptions, Contract& contract) {
  // A later declaration replaces an earlier one with the same key.
  for (const std::string& declaration :
       parse_declarations(join_strings(assumptions.declarations, " ")).list_declarations()) {
    contract.declares = normalize_spaces(contract.declares + " " + declaration);
    print_text(format_string("Added {} to `declares`.\n", declaration));
  }
  if (assumptions.where.empty()) return;
  contract.supports = normalize_spaces(contract.supports + " " + assumptions.where);
  print_text(format_string("Added {} to `supports`.\n", assumptions.where));
}

}  // namespace

int run_init(const Options& options) {
  const std::string& path = options.init_output_path;
  const std::string& target = options.backends[0];
  if (has_contents(path))
    throw InputError(format_string("{} exists; remove it, or choose another file with -o", path));
  require_writable(path);
  const std::vector<KnownFailure> ledger = load_ledger(options);
  Contract contract = infer_contract(options);
  Options under_contract = options;
  under_contract.contract_path = path;
  under_contract.run.declare.clear();
  under_contract.run.where = {};
  Report report{.seed = options.run.seed, .cases = options.run.cases};
  // The run uses the saved file, so its verdict is that of `check --contract`.
  save_contract(path, {target, contract});
  under_contract.run.contract = load_contract(path).contract;
  const BackendResult result = check_backend(target, under_contract, ledger);
  report.interrupted = get_interrupt_signal() != 0;
  add_assumptions(result.assumptions, contract);
  save_contract(path, {target, contract});
  report.backends = {result.accept_assumptions()};
  print_backend_result(report.backends[0], report, options);
  const int status = finish_run(report, under_contract);
  print_text(format_string("Wrote {}. Review it, and check against it with:\n  {}\n", path,
                           format_command_line({"check", "--contract", path}, target, options)));
  return status;
}

}  // namespace attncheck
