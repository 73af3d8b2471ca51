// attncheck-worker PLUGIN NAME: the worker process for a plugin.
#include "base/strings.h"
#include "engine/workers/serve.h"
#include "generator/generate.h"
#include "harness/backend.h"

namespace attncheck {
namespace {

std::optional<Case> generate_requested_case(const CaseRequest& request,
                                            InvocationEvaluator& evaluator) {
  // The settings change only after a failure, when no more cases are requested.
  static std::map<const Property*, Constraint> spaces;
  const Property& property = *get_properties().at(request.property_index);
  const BackendCapabilities& capabilities = evaluator.backend.capabilities;
  const Constraint& allowed = evaluator.get_allowed_calls(property);
  const auto [space, is_new] = spaces.try_emplace(&property);
  if (is_new) space->second = make_search_space(property, capabilities, allowed);
  return generate_runnable_case(property, space->second, {capabilities.supported, allowed},
                                request.seed, request.ordinal);
}

}  // namespace
}  // namespace attncheck

int main(int argc, char** argv) {
  if (argc != 3) return attncheck_worker_refuse("usage: attncheck-worker PLUGIN NAME");
  const attncheck_backend* backend = nullptr;
  try {
    backend = &attncheck::load_plugin(argv[1], argv[2]);
  } catch (const std::exception& error) {
    return attncheck_worker_refuse(error.what());
  }
  return attncheck::serve_backend(backend, attncheck::generate_requested_case);
}
