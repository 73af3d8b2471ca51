#include "engine/test_target.h"

#include <algorithm>

#include "base/process.h"
#include "base/strings.h"
#include "generator/generate.h"
#include "properties/mask_builder/expectation.h"

namespace attncheck {
namespace {

// Skipped with several backends, because an option may apply to another one.
void require_applicable_options(const RunConfig& config, TargetType target_type) {
  for (const std::string& name : config.properties) {
    const TargetType property_target_type = get_property(name, target_type).target_type;
    if (property_target_type == target_type) continue;
    throw InputError(format_string("--property {} is for a {}, and this is a {}", name,
                                   get_target_type_name(property_target_type),
                                   get_target_type_name(target_type)));
  }
  const Conventions declared = parse_declarations(join_strings(config.declare, " "));
  if ((declared.polarity != Polarity::kAny || declared.broadcasts_3d) &&
      target_type != TargetType::kMaskBuilder) {
    throw InputError(
        format_string("--declare polarity and mask_3d are for a mask builder, and this is a {}",
                      get_target_type_name(target_type)));
  }
}

BackendDescription load_description(Worker& worker, const RunConfig& config) {
  const BackendDescription& description = worker.wait_for_description();
  return config.contract ? config.contract->override_description(description) : description;
}

}  // namespace

TestTarget::TestTarget(std::string backend, const RunConfig& config, Executor& executor,
                       RunListener& listener, std::vector<KnownFailure> known)
    : name(std::move(backend)),
      config(config),
      executor(executor),
      listener(listener),
      known(std::move(known)),
      settings_{.declarations = join_strings(config.declare, " "), .contract = config.contract},
      unconstrained_settings_(settings_),
      first_worker_(executor.start_worker()),
      capabilities_(std::make_unique<BackendCapabilities>(load_description(*first_worker_, config),
                                                          settings_.declarations)) {
  // A replayed token specifies its own case, so --expect does not apply.
  if (!config.is_replay)
    capabilities_->distinct += make_expected_constraint(config.expect, capabilities_->description);
  for (const Property* p : get_properties(get_type())) {
    Constraint& allowed = settings_.allowed_calls[p->name] = config.where;
    for (const KnownFailure& entry : this->known) {
      if (!entry.applies_to_property(p->name)) continue;
      // An unconstrained entry excludes every case. "batch<1" is a serializable form of false.
      allowed += entry.constraint.get_clauses().empty() ? Constraint("batch<1")
                                                        : entry.constraint.make_negation();
    }
  }
  outside_ledger_ = settings_.allowed_calls;
  if (config.rejects_unused_options) require_applicable_options(config, get_type());
}

const Constraint& TestTarget::get_search_space(const std::string& property_name) const {
  auto found = spaces_.find(property_name);
  if (found == spaces_.end()) {
    Constraint space = make_search_space(get_property(property_name, get_type()), *capabilities_,
                                         outside_ledger_.at(property_name));
    found = spaces_.emplace(property_name, std::move(space)).first;
  }
  return found->second;
}

void TestTarget::require_runnable() const {
  const BackendDescription& description = capabilities_->description;
  if (!description.unavailable.empty())
    throw InputError("it cannot run here: " + description.unavailable);
  if (description.runnable) return;
  if (description.catalog.empty()) throw InputError("its descriptor has no run function");
  throw InputError(format_string("name one of its kernels, such as {}:{}", name,
                                 split_string(description.catalog, "\t\n")[0]));
}

int TestTarget::get_worker_count() const {
  if (config.jobs > 0) return config.jobs;
  const int declared_count = get_capabilities().conventions.workers;
  return std::min(get_processor_count(), declared_count > 0 ? declared_count : 16);
}

std::unique_ptr<Worker> TestTarget::acquire_configured_worker(const WorkerSettings& settings) {
  std::unique_ptr<Worker> worker =
      first_worker_ ? std::move(first_worker_) : executor.start_worker();
  worker->set_settings(settings);
  return worker;
}

std::unique_ptr<Worker> TestTarget::acquire_worker() {
  return acquire_configured_worker(settings_);
}

std::unique_ptr<Worker> TestTarget::acquire_unconstrained_worker() {
  return acquire_configured_worker(unconstrained_settings_);
}

std::unique_ptr<Worker> TestTarget::acquire_eager_worker() {
  std::unique_ptr<Worker> worker = executor.start_eager_worker();
  if (worker) worker->set_settings(settings_);
  return worker;
}

void TestTarget::add_declaration(const std::string& declaration) {
  settings_.declarations += " " + declaration;
  unconstrained_settings_.declarations = settings_.declarations;
  replay_options_ += " --declare " + declaration;
}

void TestTarget::add_limit(const Constraint& limit) {
  added_limits_ += limit;
  for (auto& [property, allowed] : settings_.allowed_calls) allowed += limit;
  for (auto& [property, allowed] : outside_ledger_) allowed += limit;
  spaces_.clear();
}

std::string TestTarget::format_replay_command(
    const std::vector<TestInvocation>& invocations) const {
  return executor.format_replay_command(make_token(invocations)) + replay_options_;
}

void TestTarget::exclude_cases(const Constraint& trigger) {
  if (trigger.get_clauses().empty()) return;
  for (auto& [property, allowed] : settings_.allowed_calls) allowed += trigger.make_negation();
}

BackendResult TestTarget::make_initial_result() const {
  return {.name = name,
          .version = capabilities_->description.version,
          .declared = capabilities_->conventions.list_declarations(),
          .not_taken = capabilities_->unsupported_arguments,
          .supports = join_strings(split_string(capabilities_->description.supports), " "),
          .subject = get_type(),
          .unpassed_parameters = split_string(capabilities_->description.unpassed_parameters),
          .copies_output = (capabilities_->description.copies & ATTNCHECK_COPIES_OUTPUT) != 0,
          .is_shard = config.shard.count > 1,
          .interface = capabilities_->description.interface,
          .has_contract = config.contract.has_value()};
}

}  // namespace attncheck
