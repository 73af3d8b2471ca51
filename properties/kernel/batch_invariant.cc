#include <algorithm>

#include "properties/comparison.h"
#include "properties/property.h"
#include "spec/select.h"

namespace attncheck {
namespace {

Verdict check_batch_invariant(const Case& c, Backend& backend) {
  require_repeatable(backend);
  const Problem batch = backend.build_problem(c);
  const int64_t b = c.seed % c.batch;
  const auto [queries, keys] = batch.mask.sequences[b];
  // An unbatched sequence has no right pads.
  Problem single_sequence = slice_problem(batch, {b}, {0, std::max<int64_t>(1, queries.end)},
                                          {0, std::max<int64_t>(1, keys.end)});
  if (!backend.is_supported(single_sequence.c))
    single_sequence = slice_problem(batch, {b}, {0, c.q_len}, {0, c.kv_len});
  if (!backend.is_allowed(single_sequence.c))
    abort_property(Status::kSkipped, "a batch of one lies outside the constraints");
  const Output batch_output = backend.run_problem(batch);
  Comparison comparison(backend.get_conventions());
  comparison.compare_outputs(
      batch, batch_output, single_sequence, backend.run_problem(single_sequence),
      ComparisonMode::kBitwise, [&](int64_t, int64_t, int64_t i) { return RowIndex{b, i}; },
      "with the sequence alone");
  return comparison.get_verdict();
}

}  // namespace

extern const Property kBatchInvariant = {
    .name = "batch-invariant",
    .claim = "a sequence gives the very same bits alone as in a batch",
    .domain = "batch>1 shared=none",
    .check_case = check_batch_invariant,
    .tier = Tier::kOnRequest,
    .calls_per_case = 2,
    .derives_other_shapes = true};

}  // namespace attncheck
