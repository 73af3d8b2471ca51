#include "properties/kernel/decoding_schedule.h"

#include <algorithm>
#include <set>

#include "spec/recipes.h"
#include "spec/select.h"

namespace attncheck {
namespace {

// Returns a problem with the lengths of `c` and no tensor data.
Problem make_empty_problem(const Case& c) {
  Case without_dense = c;
  without_dense.dense = Dense::kNone;
  without_dense.bias = Bias::kNone;
  without_dense.sparse = Sparse::kNone;
  return {.c = c, .mask = make_mask(without_dense)};
}

// A call must include every key visible to its queries, so it cannot end inside a prefix.
bool can_end_call(const Mask& mask, int64_t query_end) {
  for (int64_t b = 0; b < std::ssize(mask.sequences); ++b) {
    const int64_t last = std::min(query_end, mask.sequences[b].queries.end) - 1;
    if (last >= 0 && mask.get_key_range(b, last).end > get_cached_end(mask.sequences[b], query_end))
      return false;
  }
  return true;
}

std::set<int64_t> generate_call_ends(const Problem& full, Rng& rng) {
  std::set<int64_t> ends = {full.c.q_len};
  for (int64_t step = 1; step < full.c.steps; ++step) {
    const int64_t end =
        rng.sample_bernoulli(0.6) ? *ends.begin() - 1 : rng.sample_integer(1, full.c.q_len - 1);
    if (end > 0 && can_end_call(full.mask, end)) ends.insert(end);
  }
  return ends;
}

// A step passes either the whole preallocated cache with lengths or a mask, or a view of the used
// slots. Returns nullopt if neither satisfies `limits`.
std::optional<DecodingStep> plan_step(const Problem& full, Span queries, const CallLimits& limits,
                                      bool prefers_whole_cache) {
  int64_t used_length = 1;
  for (const SequenceExtent& extent : full.mask.sequences)
    used_length = std::max(used_length, get_cached_end(extent, queries.end));
  const int64_t capacity = full.c.kv_len;
  for (const int64_t kv_len : {prefers_whole_cache ? capacity : used_length,
                               prefers_whole_cache ? used_length : capacity}) {
    for (const int64_t spare : {full.c.spare + capacity - kv_len, full.c.spare}) {
      const DecodingStep step{queries, kv_len, spare};
      const Case call = select_step(full, list_all_sequences(full), step).c;
      if (limits.supported.is_satisfied_by(call) && limits.allowed.is_satisfied_by(call))
        return step;
    }
  }
  return std::nullopt;
}

std::optional<DecodingSchedule> plan_steps(const Problem& full, const std::set<int64_t>& call_ends,
                                           int64_t draft_end, const CallLimits& limits,
                                           bool prefers_whole_cache) {
  if (call_ends.size() < 2) return std::nullopt;
  DecodingSchedule schedule{full.c};
  int64_t begin = 0;
  for (const int64_t end : call_ends) {
    const std::optional<DecodingStep> step =
        plan_step(full, {begin, end}, limits, prefers_whole_cache);
    if (!step) return std::nullopt;
    schedule.steps.push_back(*step);
    begin = end;
  }
  if (full.c.rollback)
    schedule.draft = plan_step(full, {*call_ends.begin(), draft_end}, limits, prefers_whole_cache);
  return schedule;
}

}  // namespace

std::optional<DecodingSchedule> plan_mixed_steps(const Case& c, const CallLimits& limits,
                                                 Rng& rng) {
  if (c.q_len == 1) return std::nullopt;
  const Problem full = make_empty_problem(c);
  return plan_steps(full, generate_call_ends(full, rng), c.q_len, limits, c.seed % 2 == 0);
}

std::optional<DecodingSchedule> plan_equal_steps(const Case& c, const CallLimits& limits,
                                                 bool prefers_whole_cache) {
  const int64_t step_count = std::min(c.steps, (c.kv_len - c.pad_left - c.pad_right) / c.q_len);
  if (step_count < 2 || c.prefix > 0 || c.q_pad_right > 0) return std::nullopt;
  Case full = c;
  full.q_len *= step_count;
  std::set<int64_t> call_ends;
  for (int64_t step = 1; step <= step_count; ++step) call_ends.insert(step * c.q_len);
  return plan_steps(make_empty_problem(full), call_ends, 2 * c.q_len, limits, prefers_whole_cache);
}

int64_t get_cached_end(const SequenceExtent& extent, int64_t query_end) {
  return extent.keys.end - (extent.queries.end - std::min(extent.queries.end, query_end));
}

Problem select_step(const Problem& full, const std::vector<int64_t>& sequences,
                    const DecodingStep& step) {
  Problem call = slice_problem(full, sequences, step.queries, {0, step.kv_len});
  for (size_t b = 0; b < sequences.size(); ++b) {
    call.mask.sequences[b].keys.end =
        get_cached_end(full.mask.sequences[sequences[b]], step.queries.end);
  }
  call.c.spare = step.spare;
  update_case_from_mask(call);
  return call;
}

}  // namespace attncheck
