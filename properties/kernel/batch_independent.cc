#include "base/hash.h"
#include "properties/kernel/poison_checker.h"
#include "properties/property.h"

namespace attncheck {
namespace {

Verdict check_batch_independent(const Case& c, Backend& backend) {
  PoisonChecker checker(c, backend);
  Rng rng(compute_hash(c.seed, Stream::kProperty));
  const int64_t kept_b = rng.sample_integer(0, c.batch - 1);
  const int64_t kept_head = rng.sample_integer(0, c.kv_heads() - 1);
  const auto is_other_key = [&](int64_t b, int64_t h, int64_t) {
    return b != kept_b || h != kept_head;
  };
  const auto is_other_query = [&](int64_t b, int64_t h, int64_t i) {
    return is_other_key(b, h / c.group, i);
  };
  const RowFilter is_kept_query = std::not_fn(is_other_query);
  checker.check_poisoned_rows(Stream::kV, is_other_key, is_kept_query, "other sequences and heads");
  checker.check_poisoned_rows(Stream::kK, is_other_key, is_kept_query, "other sequences and heads");
  checker.check_poisoned_rows(Stream::kQ, is_other_query, is_kept_query,
                              "other sequences and heads");
  return checker.get_verdict();
}

}  // namespace

extern const Property kBatchIndependent = {
    .name = "batch-independent",
    .claim = "what other sequences and key heads hold changes no bit of the output",
    .domain = "batch>1|kv_heads>1 shared=none",
    .check_case = check_batch_independent,
    .case_count = 400,
    .calls_per_case = 4};

}  // namespace attncheck
