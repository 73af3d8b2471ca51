#include <algorithm>

#include "base/hash.h"
#include "properties/kernel/decoding.h"
#include "properties/kernel/decoding_schedule.h"
#include "properties/kernel/poison_checker.h"
#include "properties/property.h"
#include "spec/select.h"

namespace attncheck {
namespace {

// Returns the first key slot after both the position and the visible range of query `i`.
int64_t get_first_future_slot(const Mask& mask, int64_t b, int64_t i) {
  return std::max(mask.get_query_position(b, i) + 1, mask.get_key_range(b, i).end);
}

// Returns the first future slot of a random query that has future keys, or kv_len if none has.
int64_t sample_cutoff(const Mask& mask, int64_t b, Rng rng) {
  const auto [queries, keys] = mask.sequences[b];
  int64_t end = queries.end;
  while (end > queries.begin && get_first_future_slot(mask, b, end - 1) >= keys.end) --end;
  return end > queries.begin
             ? get_first_future_slot(mask, b, rng.sample_integer(queries.begin, end - 1))
             : mask.kv_len;
}

// A single query at the last key position has future keys only in the cache of an earlier step.
bool needs_earlier_step(const Case& c) {
  return c.q_len == 1 && (!c.causal || c.align == Align::kBottomRight);
}

bool can_run_case(const Case& c, const CallLimits& limits) {
  return !needs_earlier_step(c) || plan_equal_steps(c, limits, /*prefers_whole_cache=*/true);
}

Verdict check_earlier_step(const Case& c, Backend& backend) {
  const std::optional<DecodingSchedule> schedule =
      plan_equal_steps(c, backend.get_call_limits(), /*prefers_whole_cache=*/true);
  if (!schedule) abort_property(Status::kSkipped, kNoDecodingSchedule);
  const Problem full = backend.build_problem(schedule->full);
  const DecodingStep& step = schedule->steps[c.seed % (std::ssize(schedule->steps) - 1)];
  PoisonChecker checker(select_step(full, list_all_sequences(full), step), backend);
  // With a view of the used slots, only an out-of-bounds read can access a later key.
  checker.compare_with_oracle("in a step with later tokens in the cache");
  const auto is_later_key = [&](int64_t b, int64_t, int64_t j) {
    return j >= checker.get_problem().mask.sequences[b].keys.end;
  };
  for (const Stream stream : {Stream::kV, Stream::kK})
    checker.check_poisoned_rows(stream, is_later_key, {}, "later keys");
  return checker.get_verdict();
}

Verdict check_no_future(const Case& c, Backend& backend) {
  if (needs_earlier_step(c)) return check_earlier_step(c, backend);
  PoisonChecker checker(c, backend);
  const Mask& mask = checker.get_problem().mask;
  std::vector<int64_t> cutoffs(c.batch * c.kv_heads());
  const auto get_cutoff = [&](int64_t b, int64_t kv_head) -> int64_t& {
    return cutoffs[b * c.kv_heads() + kv_head];
  };
  for (const Stream stream : {Stream::kV, Stream::kK}) {
    for_each_row({c.batch, c.kv_heads(), 1}, [&](int64_t b, int64_t h, int64_t) {
      get_cutoff(b, h) =
          sample_cutoff(mask, b, Rng(compute_hash(c.seed, Stream::kProperty, stream, b, h)));
    });
    checker.check_poisoned_rows(
        stream,
        [&](int64_t b, int64_t h, int64_t j) {
          return j >= get_cutoff(b, h) && !mask.is_pad_key(b, j);
        },
        [&](int64_t b, int64_t h, int64_t i) {
          return get_first_future_slot(mask, b, i) <= get_cutoff(b, h / c.group);
        },
        "later keys");
  }
  return checker.get_verdict();
}

}  // namespace

extern const Property kNoFuture = {
    .name = "no-future",
    .claim = "what later keys hold changes no bit of a query's output",
    .domain =
        "causal=1 real_keys>1 real_queries>0 real_queries>1|align=top_left prefix<real_keys "
        "shared=none",
    .check_case = check_no_future,
    .tier = Tier::kCore,
    .case_count = 700,
    .calls_per_case = 3,
    .single_query_domain =
        "q_len=1 steps>1 real_keys>1 causal=1|align=bottom_right|positional=0 prefix=0 "
        "real_queries>0 weights=0 fold!=padding shared=none alibi=0|spelling=flags",
    .can_run = can_run_case};

}  // namespace attncheck
