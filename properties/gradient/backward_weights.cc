// A gradient is a sum over many keys or queries, whose bound hides one wrong term. These inputs
// give each element one term, or a few.
#include <bit>
#include <optional>
#include <set>

#include "base/hash.h"
#include "base/strings.h"
#include "properties/gradient/weight_readout.h"
#include "properties/gradient_comparison.h"
#include "properties/property.h"
#include "spec/recipes.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// With this many terms in an element, a bfloat16 bound is still below a typical term.
constexpr int64_t kTermsPerElement = 24;

// Returns up to `count` of the `slots`: the last ones, those on each side of the edges of the
// largest tiles, and random ones.
std::set<int64_t> sample_slots(Span slots, int64_t count, Rng& rng) {
  std::set<int64_t> result;
  const int64_t tail_count = slots.size() <= count ? count : count / 8;
  for (int64_t slot = std::max(slots.begin, slots.end - tail_count); slot < slots.end; ++slot)
    result.insert(slot);
  if (slots.size() <= count) return result;
  const auto tile =
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(4 * slots.end / count)));
  for (int64_t edge = 0; edge < slots.end; edge += tile) {
    for (const int64_t slot : {edge - 1, edge}) {
      if (slots.contains(slot)) result.insert(slot);
    }
  }
  while (std::ssize(result) < count) result.insert(rng.sample_integer(slots.begin, slots.end - 1));
  return result;
}

// Makes the rows `slots` of head [b, h] one-hot, with consecutive ones in different columns.
void mark_slots(const Array& array, int64_t b, int64_t h, const std::set<int64_t>& slots) {
  int64_t column = h;
  for (const int64_t slot : slots)
    array.get_row(b, h, slot).set(column++ % array.get_shape()[3], 1);
}

// Returns `problem` with Q, K and dout zero, apart from a few one-hot rows.
Problem make_sparse_problem(Problem problem) {
  const Case& c = problem.c;
  for (Array* array : {&problem.q, &problem.k, &problem.dout})
    *array = Array(array->get_dtype(), array->get_shape());
  Rng rng(compute_hash(c.seed, Stream::kProperty));
  const int64_t query_count =
      std::max<int64_t>(8, kTermsPerElement * std::min(c.head_dim, c.v_dim) / c.group);
  for_each_row({c.batch, c.heads, 1}, [&](int64_t b, int64_t h, int64_t) {
    const SequenceExtent& extent = problem.mask.sequences[b];
    std::set<int64_t> queries = sample_slots(extent.queries, query_count, rng);
    std::erase_if(queries, [&](int64_t i) { return problem.mask.count_visible(b, h, i) == 0; });
    mark_slots(problem.q, b, h, queries);
    mark_slots(problem.dout, b, h, queries);
    if (h < c.kv_heads())
      mark_slots(problem.k, b, h, sample_slots(extent.keys, kTermsPerElement * c.head_dim, rng));
  });
  return problem;
}

// Few cases have long sums over queries, so they are derived from those with long rows.
std::optional<Case> exchange_lengths(Case c, const Backend& backend) {
  if (c.kv_len <= 2 * c.q_len) return std::nullopt;
  std::swap(c.q_len, c.kv_len);
  c.pad_left = c.pad_right = c.q_pad_left = c.q_pad_right = 0;
  c.kv_len = std::max<int64_t>(c.kv_len, 2);
  // These would hide every key from most queries.
  c.window_left = c.window_right = -1;
  c.chunk = c.doc_len = c.prefix = 0;
  c.causal = false;
  c.heads = c.group = 1;
  // Each query has a list of this length, which was chosen for the former key count.
  c.top_k = std::min(c.top_k, c.kv_len);
  expand_mask_shape(c);
  return backend.is_supported(c) && backend.is_allowed(c) ? std::optional(c) : std::nullopt;
}

Verdict check_backward_weights(const Case& c, Backend& backend) {
  const Problem original = backend.build_problem(c);
  GradientComparison comparison(backend.get_conventions());
  Problem problem = original;
  set_one_hot_gradient(problem, sample_group_rows(c, 0));
  comparison.compare_with_oracle(problem, backend.run_problem(problem),
                                 "with a one-hot dout, which makes dv the backward pass's weights");

  const std::string context =
      "with one-hot rows in Q, K and dout, which give each gradient only a few terms";
  problem = make_sparse_problem(original);
  comparison.compare_with_oracle(problem, backend.run_problem(problem), context);
  if (const std::optional<Case> exchanged = exchange_lengths(c, backend)) {
    problem = make_sparse_problem(backend.build_problem(*exchanged));
    comparison.compare_with_oracle(problem, backend.run_problem(problem),
                                   format_string("in a call with {} queries and {} keys, {}",
                                                 exchanged->q_len, exchanged->kv_len, context));
  }
  return comparison.get_verdict();
}

}  // namespace

extern const Property kBackwardWeights = {
    .name = "backward-weights",
    .claim = "the backward pass gives each key the weight that the forward pass gave it",
    .domain = "scores=flat,gentle values=normal bias=none,normal grads=qkv dout=dense shared=none",
    .check_case = check_backward_weights,
    .case_count = 200,
    .calls_per_case = 5,
    .size_distribution = SizeDistribution::kLongRows,
    .call_mode = kBackwardMode,
    .derives_other_shapes = true,
    .uses_flat_scores = true};

}  // namespace attncheck
