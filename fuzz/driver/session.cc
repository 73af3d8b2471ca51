#include "fuzz/driver/session.h"

#include <algorithm>
#include <set>

#include "base/strings.h"
#include "engine/plan.h"
#include "engine/test_run.h"
#include "fuzz/driver/core_cases.h"
#include "fuzz/driver/fuzzer_pool.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

constexpr double kDefaultSeconds = 60;

class FuzzSession {
 public:
  FuzzSession(const FuzzConfig& fuzz_config, TestTarget& fuzzed_target,
              TestTarget& uninstrumented_target, BackendResult& result)
      : fuzz_config_(fuzz_config),
        target_(fuzzed_target),
        config_(fuzzed_target.config),
        result_(result),
        corpus_(fuzz_config.corpus_directory, fuzzed_target.name),
        findings_(fuzzed_target, uninstrumented_target, corpus_, result),
        pool_(fuzz_config, fuzzed_target, uninstrumented_target, corpus_, findings_, result) {}

  void run_session() {
    if (!make_plan(target_, result_)) return;
    findings_.replay_stored_findings();
    check_core_properties(target_, findings_, result_);
    const bool is_limited = config_.time > 0 || config_.cases > 0;
    const std::string cases_directory = fs::absolute(corpus_.get_cases_directory());
    if (is_limited || !fuzz_config_.minimizes_corpus) {
      pool_.run_fuzzers({cases_directory}, target_.get_worker_count(),
                        {.seconds = is_limited ? config_.get_time_limit() : kDefaultSeconds,
                         .invocation_count = config_.cases > 0 ? config_.cases : INT64_MAX});
    } else {
      pool_.run_fuzzers({"-runs=0", cases_directory}, 1, {});
    }
    const bool has_failed_fast = config_.fail_fast && result_.has_new_failure();
    if (fuzz_config_.minimizes_corpus && !pool_.is_exhausted() && !has_failed_fast)
      minimize_corpus();
  }

  // Describes the feedback that guided the search, and the size and location of the corpus.
  std::string format_summary() {
    const EdgeCoverage edges = pool_.stop_fuzzers();
    std::string output =
        edges.total > 0
            ? format_string("under ASan and UBSan, reaching {} of the kernel's {} edges\n",
                            edges.reached, edges.total)
            : "with no kernel coverage, since the backend has no instrumented copy; spec features "
              "and error margins guided the search\n";
    if (!findings_.get_safe_constraint().get_clauses().empty())
      output += "excluded cases similar to those that crashed, hung or stalled\n";
    if (pool_.is_exhausted()) output += "stopped early, since that left no case to try\n";
    const auto stored_count =
        std::distance(fs::directory_iterator(corpus_.get_cases_directory()), {});
    return output + format_string("corpus of {} in {}{}", format_count(stored_count, "case"),
                                  corpus_.directory.string(),
                                  fuzz_config_.minimizes_corpus
                                      ? format_string(", after dropping {}", removed_count_)
                                      : "");
  }

 private:
  // libFuzzer selects a subset with the same features. Only files that it could run are removed.
  void minimize_corpus() {
    const fs::path merged_directory = fs::absolute(corpus_.directory / "minimizing");
    fs::remove_all(merged_directory);
    fs::create_directory(merged_directory);
    const std::vector<TokenFile> original_files = read_tokens(corpus_.get_cases_directory());
    pool_.run_fuzzers({"-merge=1", merged_directory, fs::absolute(corpus_.get_cases_directory())},
                      1, {});
    std::set<std::string> retained_tokens;
    for (const TokenFile& file : read_tokens(merged_directory))
      retained_tokens.insert(make_token(file.invocations));
    fs::remove_all(merged_directory);
    if (!pool_.have_all_exited() || retained_tokens.empty()) return;
    const std::vector<const Property*> selected = select_properties(config_, target_.get_type());
    for (const TokenFile& file : original_files) {
      if (file.invocations.size() != 1 || retained_tokens.contains(make_token(file.invocations)))
        continue;
      const auto& [name, c] = file.invocations[0];
      if (std::ranges::count(selected, &get_property(name, target_.get_type())) > 0 &&
          target_.get_search_space(name).is_satisfied_by(c) &&
          findings_.get_safe_constraint().is_satisfied_by(c))
        removed_count_ += fs::remove(file.path) ? 1 : 0;
    }
  }

  const FuzzConfig& fuzz_config_;
  TestTarget& target_;
  const RunConfig& config_;
  BackendResult& result_;
  Corpus corpus_;
  FuzzFindings findings_;
  FuzzerPool pool_;
  int64_t removed_count_ = 0;
};

}  // namespace

void fuzz_backend(const FuzzConfig& fuzz_config, TestTarget& fuzzed_target,
                  TestTarget& uninstrumented_target, BackendResult& result) {
  FuzzSession session(fuzz_config, fuzzed_target, uninstrumented_target, result);
  run_search(uninstrumented_target, result, [&] { session.run_session(); });
  result.fuzzed = session.format_summary();
}

}  // namespace attncheck
