// The backend under test: its workers, capabilities and search spaces.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "engine/executor.h"
#include "engine/known/ledger.h"
#include "engine/results.h"
#include "engine/run_listener.h"

namespace attncheck {

class TestTarget {
 public:
  // Loads the backend. Throws InputError if that fails.
  TestTarget(std::string backend, const RunConfig& config, Executor& executor,
             RunListener& listener, std::vector<KnownFailure> known);
  TestTarget(const TestTarget&) = delete;
  TestTarget& operator=(const TestTarget&) = delete;

  const std::string name;
  const RunConfig& config;
  Executor& executor;
  RunListener& listener;
  const std::vector<KnownFailure> known;  // the ledger's entries for this backend

  const WorkerSettings& get_settings() const { return settings_; }
  const BackendCapabilities& get_capabilities() const { return *capabilities_; }
  TargetType get_type() const { return capabilities_->description.target_type; }
  // Throws InputError if the backend cannot run on this machine, or is only a catalog.
  void require_runnable() const;

  // The property's domain, restricted by `supports` and --where, excluding the ledger's entries.
  const Constraint& get_search_space(const std::string& property) const;

  // If set, minimization treats a failure for which this holds as a pass.
  std::function<bool(const TestInvocation&, const Verdict&)> is_known_failure;

  // Measurements, with which the run adapts to the backend.
  bool has_compiled = false;
  bool is_slow = false;  // it is slow, or compiles for many shapes
  double minimization_seconds = 0;

  // From --jobs, else the processor count, up to the backend's declared worker count.
  int get_worker_count() const;
  // Returns a worker that has run no case.
  std::unique_ptr<Worker> acquire_worker();
  // Stores `worker` for reuse, to avoid reloading a large model. Its earlier calls must not matter.
  void reuse_worker(std::unique_ptr<Worker> worker) { first_worker_ = std::move(worker); }
  // Like acquire_worker(), but --where and the ledger do not restrict its derived calls.
  std::unique_ptr<Worker> acquire_unconstrained_worker();
  // Like acquire_worker(), but without the backend's compiler. Returns null if that is impossible.
  std::unique_ptr<Worker> acquire_eager_worker();
  // These apply to workers that are configured from now on.
  void add_declaration(const std::string& declaration);
  void add_limit(const Constraint& limit);
  // Returns the command line that replays `invocations` under the added declarations.
  std::string format_replay_command(const std::vector<TestInvocation>& invocations) const;
  // Workers started from now on derive no calls inside `trigger`.
  void exclude_cases(const Constraint& trigger);

  // Returns a result with the fields that are known before any case runs.
  BackendResult make_initial_result() const;
  // Returns the cases that the run could generate for any property.
  Constraint get_possible_cases() const {
    return capabilities_->supported + capabilities_->distinct + config.where + added_limits_;
  }

 private:
  std::unique_ptr<Worker> acquire_configured_worker(const WorkerSettings& settings);

  WorkerSettings settings_;
  WorkerSettings unconstrained_settings_;
  std::map<std::string, Constraint> outside_ledger_;  // --where minus the entries, by property
  std::string replay_options_;
  Constraint added_limits_;
  std::unique_ptr<Worker> first_worker_;
  std::unique_ptr<BackendCapabilities> capabilities_;
  mutable std::map<std::string, Constraint> spaces_;  // filled on first use
};

}  // namespace attncheck
