#include "base/hash.h"
#include "properties/kernel/poison_checker.h"
#include "properties/property.h"

namespace attncheck {
namespace {

// For each key head, selects one query and poisons every key that is masked for it.
Verdict check_no_leak(const Case& c, Backend& backend) {
  PoisonChecker checker(c, backend);
  const Mask& mask = checker.get_problem().mask;
  for (const Stream stream : {Stream::kV, Stream::kK}) {
    const auto get_checked_query = [&](int64_t b, int64_t kv_head) {
      const uint64_t bits = compute_hash(c.seed, Stream::kProperty, stream, b, kv_head);
      return std::pair<int64_t, int64_t>(kv_head * c.group + bits % c.group,
                                         (bits >> 32) % c.q_len);
    };
    checker.check_poisoned_rows(
        stream,
        [&](int64_t b, int64_t kv_head, int64_t j) {
          const auto [h, i] = get_checked_query(b, kv_head);
          return !mask.is_visible(b, h, i, j);
        },
        [&](int64_t b, int64_t h, int64_t i) {
          return get_checked_query(b, h / c.group) == std::pair(h, i);
        },
        "hidden keys");
  }
  return checker.get_verdict();
}

}  // namespace

extern const Property kNoLeak = {
    .name = "no-leak",
    .claim = "what a window, chunk, document or mask hides changes no bit of the output",
    .domain =
        "window_left>=0|window_right>=0|chunk>0|doc_len>0|dense!=none|sparse!=none kv_len>2 "
        "window_left<kv_len "
        "chunk<kv_len dense!=mostly shared=none",
    .check_case = check_no_leak,
    .case_count = 500,
    .calls_per_case = 3};

}  // namespace attncheck
