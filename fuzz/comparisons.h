// Traces the integer comparisons of an instrumented kernel. The mutator uses the operands to find a
// length or head size that reaches an uncovered branch.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "spec/fields.h"
#include "spec/token.h"

namespace attncheck::fuzz {

// Returns the fields that are lengths, sizes or counts, excluding flags and enums.
const std::vector<const Field*>& get_count_fields();

// Estimates which count field determines the difference between two operands, by correlating their
// changes between consecutive cases.
class InfluenceEstimator {
 public:
  struct FieldInfluence {
    const Field* field = nullptr;
    int sign = 1;  // of the change in the difference when `field` increases
  };

  // `counts` contains the value of each field of get_count_fields().
  void record_observation(const std::vector<int64_t>& counts, int64_t difference);
  // Samples a field, weighted by its squared vote count. `field` is null if there are no votes.
  FieldInfluence sample_field(Rng& rng) const;
  // Returns 1 if the difference correlates with a field or has few observations, 24 if it is
  // constant, and 6 otherwise.
  int get_uncertainty() const;

 private:
  std::vector<int64_t> previous_counts_;
  int64_t previous_difference_ = 0;
  int64_t observation_count_ = 0;
  int64_t change_count_ = 0;
  std::vector<int64_t> votes_;  // two for each field, one for each sign
  int64_t max_votes_ = 0;
};

// A code location in the kernel that compares two integers.
struct ComparisonSite {
  // During `invocation`, the kernel compared `actual` with `expected`.
  TestInvocation invocation;
  int64_t actual = 0;
  int64_t expected = 0;
  InfluenceEstimator influence;
  int64_t attempt_count = 0;  // attempts to make the operands equal

  TestInvocation witness;  // a simple invocation with equal operands
  int64_t hit_count = 0;   // invocations with equal operands
  int64_t visit_count = 0;
};

class ComparisonTracker {
 public:
  // Updates the sites with the comparisons traced since the last call.
  void collect_comparisons(const TestInvocation& invocation, Rng& rng);

  // Selects a site with fewer than kCommonHitCount hits, preferring few attempts, few hits and low
  // uncertainty. Returns null if it finds none.
  const ComparisonSite* select_unsolved_site(Rng& rng);
  // Selects a site with at least one hit, preferring few hits and visits. Returns null if it finds
  // none.
  const ComparisonSite* select_rare_site(Rng& rng);

 private:
  ComparisonSite* sample_min_cost_site(Rng& rng, int64_t (*compute_cost)(const ComparisonSite&));

  std::map<size_t, ComparisonSite> sites_by_slot_;
  std::vector<ComparisonSite*> sites_;
};

}  // namespace attncheck::fuzz

// The linker substitutes these for libFuzzer's hooks, because a kernel's inner loops overwrite
// libFuzzer's small table of recent operands.
extern "C" {
__attribute__((visibility("default"))) void attncheck_trace_cmp4(int32_t expected, int32_t actual);
__attribute__((visibility("default"))) void attncheck_trace_cmp8(int64_t expected, int64_t actual);
__attribute__((visibility("default"))) void attncheck_trace_switch(int64_t actual,
                                                                   const int64_t* table);
}
