// Splits a case into decoding steps without allocating tensors.
#pragma once

#include <optional>
#include <vector>

#include "properties/property.h"
#include "spec/problem.h"

namespace attncheck {

struct DecodingStep {
  Span queries;
  int64_t kv_len = 0;  // the cache capacity, or the number of used slots
  int64_t spare = 0;
};

struct DecodingSchedule {
  Case full;  // the whole sequence
  std::vector<DecodingStep> steps;
  std::optional<DecodingStep> draft;  // runs before the second step, and is then discarded
};

// Splits the queries of `c` into a prefill, chunks and single-token steps. Returns nullopt if `c`
// cannot be split, or if a call would violate `limits`.
std::optional<DecodingSchedule> plan_mixed_steps(const Case& c, const CallLimits& limits, Rng& rng);

// Plans steps of c.q_len queries each, with `c` as the last, for a backend that supports only that
// q_len. Such a backend cannot run the schedule's `full` case.
std::optional<DecodingSchedule> plan_equal_steps(const Case& c, const CallLimits& limits,
                                                 bool prefers_whole_cache);

// Returns the end of a sequence's keys after its queries before `query_end` have been cached.
int64_t get_cached_end(const SequenceExtent& extent, int64_t query_end);

// Returns the problem of `step` for `sequences` of `full`. Slots after each sequence's cached end
// contain its later tokens.
Problem select_step(const Problem& full, const std::vector<int64_t>& sequences,
                    const DecodingStep& step);

}  // namespace attncheck
