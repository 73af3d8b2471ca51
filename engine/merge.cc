#include "engine/merge.h"

#include <algorithm>

#include "base/strings.h"
#include "engine/failure_tracker.h"

namespace attncheck {
namespace {

using Settings = std::map<std::string, std::string>;

// Returns the settings that must match across shards. A backend that failed to load has none.
Settings get_run_settings(const Report& report) {
  Settings settings = {{"release", report.version},
                       {"--seed", std::to_string(report.seed)},
                       {"--cases", report.cases > 0 ? std::to_string(report.cases) : "default"},
                       {"--where", report.where},
                       {"--shapes", std::to_string(report.shapes)},
                       {"--expect", report.expect},
                       {"number of shards", std::to_string(report.shard.count)},
                       {"ledger", report.ledger}};
  std::vector<std::string> names;
  for (const BackendResult& backend : report.backends) {
    names.push_back(backend.name);
    if (backend.properties.empty()) continue;
    std::vector<std::string> properties(backend.properties.size());
    std::ranges::transform(backend.properties, properties.begin(), &PropertyResult::name);
    settings["properties of " + backend.name] = join_strings(properties, " ");
    settings["version of " + backend.name] = backend.version;
    settings["declarations of " + backend.name] = join_strings(backend.declared, " ");
    settings["constraint of " + backend.name] = backend.supports;
    settings["untaken arguments of " + backend.name] = join_strings(backend.not_taken, " ");
  }
  settings["backends"] = join_strings(names, " ");
  return settings;
}

void require_same_run(const std::vector<ShardReport>& shards) {
  std::map<std::string, std::pair<std::string, std::string>> first_seen;  // a value and its file
  for (const ShardReport& shard : shards) {
    if (shard.report.interrupted)
      throw InputError(
          format_string("{} is from an interrupted run; run that shard again", shard.path));
    for (const auto& [setting_name, value] : get_run_settings(shard.report)) {
      const auto& [expected, path] =
          first_seen.try_emplace(setting_name, value, shard.path).first->second;
      if (value == expected) continue;
      throw InputError(format_string(
          "{} and {} are not shards of one run: they differ in {} ('{}' and '{}')", path,
          shard.path, setting_name.starts_with("--") ? setting_name : "the " + setting_name,
          expected, value));
    }
  }
}

// `shards` must be sorted by index.
void require_each_shard_once(const std::vector<ShardReport>& shards) {
  constexpr size_t kMaxListedShards = 20;
  const int64_t count = shards[0].report.shard.count;
  for (size_t i = 1; i < shards.size(); ++i) {
    if (shards[i].report.shard.index != shards[i - 1].report.shard.index) continue;
    throw InputError(format_string("shard {}/{} is repeated: {} and {}",
                                   shards[i].report.shard.index, count, shards[i - 1].path,
                                   shards[i].path));
  }
  std::vector<std::string> missing;
  auto next = shards.begin();
  for (int64_t index = 1; index <= count && missing.size() < kMaxListedShards; ++index) {
    if (next != shards.end() && next->report.shard.index == index) {
      ++next;
    } else {
      missing.push_back(format_string("{}/{}", index, count));
    }
  }
  if (missing.empty()) return;
  const int64_t missing_count = count - std::ssize(shards);
  throw InputError(format_string(
      "{} missing: {}{}", format_count(missing_count, "shard is", "shards are"),
      join_strings(missing, ", "), missing_count > std::ssize(missing) ? ", ..." : ""));
}

void add_counts(PropertyResult& sum, const PropertyResult& other) {
  sum.passed += other.passed;
  sum.failed += other.failed;
  sum.unsupported += other.unsupported;
  sum.vacuous += other.vacuous;
  sum.skipped += other.skipped;
  sum.margin = std::max(sum.margin, other.margin);
  sum.applies = sum.applies && other.applies;
  sum.has_known_failure = sum.has_known_failure || other.has_known_failure;
  if (other.get_attempted_count() == 0 && sum.not_checked.empty())
    sum.not_checked = other.not_checked;
}

void add_counts(BackendResult& sum, const BackendResult& other) {
  for (const PropertyResult& p : other.properties) add_counts(sum.get_property_result(p.name), p);
  for (const auto& [path, count] : other.paths) sum.paths[path] += count;
  for (const auto& [reason, count] : other.not_judged) sum.not_judged[reason] += count;
  sum.coverage.add_coverage(other.coverage);
  sum.shape_coverage.add_coverage(other.shape_coverage);
  sum.seconds += other.seconds;
  for (const auto& [classes, count] : other.stated_precision)
    sum.stated_precision[classes] += count;
  sum.scope.merge_scope(other.scope);
  sum.refusals.merge_summary(other.refusals);
  sum.cases_inside_ledger += other.cases_inside_ledger;
  sum.compile_seconds += other.compile_seconds;
  sum.compiled_shapes = std::max(sum.compiled_shapes, other.compiled_shapes);
  sum.compiling_cases += other.compiling_cases;
  sum.reduced_cases += other.reduced_cases;
  sum.omitted_cases += other.omitted_cases;
  for (const std::string& declaration : other.assumptions.declarations) {
    if (std::ranges::count(sum.assumptions.declarations, declaration) == 0)
      sum.assumptions.declarations.push_back(declaration);
  }
  if (sum.assumptions.where.empty()) sum.assumptions.where = other.assumptions.where;
  sum.stop_cause = std::max(sum.stop_cause, other.stop_cause);
  if (sum.error.empty()) sum.error = other.error;
  if (sum.error.empty() && sum.not_run.empty() && !other.not_run.empty())
    sum.error = "a shard did not run it: " + other.not_run;
}

// Every shard runs the ledger's tokens. An entry is fixed only if it failed in none.
void merge_ledger_results(BackendResult& merged,
                          const std::vector<const BackendResult*>& shard_results) {
  std::vector<std::string> seen_keys;
  const auto is_new = [&](const std::string& entry) {
    const bool seen = std::ranges::count(seen_keys, entry) > 0;
    seen_keys.push_back(entry);
    return !seen;
  };
  for (const BackendResult* shard_result : shard_results) {
    for (const Finding& f : shard_result->findings) {
      if (!f.known || !is_new(make_token(f.invocations) + f.reason + f.trigger.to_string()))
        continue;
      seen_keys.push_back(make_token(f.invocations) + f.reason);
      merged.findings.push_back(f);
      merged.findings.back().group = std::ssize(merged.findings) - 1;
    }
  }
  for (const BackendResult* shard_result : shard_results) {
    for (const FixedEntry& entry : shard_result->fixed) {
      if (is_new(entry.token + entry.reason)) merged.fixed.push_back(entry);
    }
  }
}

// Whether `f` reproduces the next finding under a base property, and is not a planned case.
bool is_base_reproduction(const Finding& f) {
  return !f.known && f.cases == std::ssize(f.sightings);
}

// Processes the shards' failures in the order of an unsharded run. A failure that such a run would
// minimize is represented by the finding under which its shard counted it.
void merge_findings(BackendResult& merged, const std::vector<const BackendResult*>& shard_results) {
  struct Event {
    DuplicateFailure failure;
    const Finding* finding;
    int64_t case_count;
    const Finding* base_reproduction = nullptr;
  };
  std::vector<Event> events;
  for (const BackendResult* shard_result : shard_results) {
    const Finding* base_reproduction = nullptr;
    for (const Finding& f : shard_result->findings) {
      if (f.known) continue;
      const DuplicateFailure first{
          f.first_trial, {f.get_invocation().property, f.first_case}, f.kind};
      if (!is_base_reproduction(f))
        events.push_back({first, &f, f.cases - std::ssize(f.sightings), base_reproduction});
      base_reproduction = is_base_reproduction(f) ? &f : nullptr;
      for (const DuplicateFailure& duplicate : f.sightings) events.push_back({duplicate, &f, 1});
    }
  }
  std::ranges::stable_sort(events, {}, [](const Event& event) { return event.failure.index; });
  std::map<const Finding*, size_t> merged_indices;
  const auto get_merged_finding = [&](const Finding* finding) -> Finding& {
    const auto [copy, is_new] = merged_indices.try_emplace(finding, merged.findings.size());
    if (is_new) {
      add_finding(merged.findings, *finding);
      merged.findings.back().cases = 0;
      merged.findings.back().sightings.clear();
    }
    return merged.findings[copy->second];
  };
  for (const auto& [failure, finding, case_count, base_reproduction] : events) {
    Finding* earlier = find_matching_finding(merged.findings, failure.invocation, failure.kind);
    if (!earlier && base_reproduction && needs_base_reproduction(merged.findings, *finding))
      get_merged_finding(base_reproduction);
    (earlier ? *earlier : get_merged_finding(finding)).cases += case_count;
  }
}

BackendResult merge_backend(const std::vector<const BackendResult*>& shard_results) {
  const BackendResult& representative = *std::ranges::max(
      shard_results, {}, [](const BackendResult* b) { return b->properties.size(); });
  BackendResult merged{.name = representative.name,
                       .version = representative.version,
                       .not_run = representative.not_run,
                       .declared = representative.declared,
                       .not_taken = representative.not_taken,
                       .supports = representative.supports,
                       .on_request = representative.on_request,
                       .subject = representative.subject,
                       .unpassed_parameters = representative.unpassed_parameters,
                       .copies_output = representative.copies_output,
                       .interface = representative.interface,
                       .has_contract = representative.has_contract};
  for (const BackendResult* shard_result : shard_results) add_counts(merged, *shard_result);
  merge_ledger_results(merged, shard_results);
  merge_findings(merged, shard_results);
  if (merged.findings.empty()) merged.picture = representative.picture;
  return merged;
}

}  // namespace

Report merge_shards(std::vector<ShardReport> shards) {
  std::ranges::stable_sort(shards, {}, [](const ShardReport& s) { return s.report.shard.index; });
  require_same_run(shards);
  require_each_shard_once(shards);
  Report merged = shards[0].report;
  // A single report needs only format conversion.
  if (shards.size() == 1) return merged;
  merged.shard = {};
  for (size_t b = 0; b < merged.backends.size(); ++b) {
    std::vector<const BackendResult*> shard_results;
    shard_results.reserve(shards.size());
    for (const ShardReport& shard : shards) shard_results.push_back(&shard.report.backends.at(b));
    merged.backends[b] = merge_backend(shard_results);
  }
  return merged;
}

}  // namespace attncheck
