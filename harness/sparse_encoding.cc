#include "harness/sparse_encoding.h"

#include <algorithm>
#include <span>

#include "base/hash.h"
#include "spec/recipes.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

void write_index_list(const Problem& problem, int64_t b, int64_t kv_head, int64_t i,
                      std::span<int32_t> list) {
  const Case& c = problem.c;
  const Span keys = problem.mask.sequences[b].keys;
  std::vector<double> pattern(keys.size());
  problem.mask.dense.get_row(b, kv_head * c.group, i).load(pattern.data(), keys.begin, keys.size());
  size_t count = 0;
  for (int64_t j = keys.begin; j < keys.end; ++j) {
    if (pattern[j - keys.begin] != kHidden) list[count++] = static_cast<int32_t>(j);
  }
  Rng rng(compute_hash(c.seed, Stream::kLayout, b, kv_head, i));
  const auto capacity = static_cast<int32_t>(get_cache_capacity(c));
  for (int32_t& entry : list.subspan(count))
    entry = c.large_indices ? rng.sample_choice({-1, capacity, capacity + 1, INT32_MAX}) : -1;
  if (c.index_order == IndexOrder::kSorted) return;
  rng.shuffle_elements(c.index_order == IndexOrder::kShuffled ? list : list.first(count));
  if (c.index_order == IndexOrder::kInvalidFirst) std::ranges::reverse(list);
}

}  // namespace

Array encode_sparse_pattern(const Problem& problem, const Shape& shape) {
  const Case& c = problem.c;
  const Mask& mask = problem.mask;
  Array encoded(c.sparse == Sparse::kIndices ? ATTNCHECK_I32 : ATTNCHECK_BOOL, shape);
  for_each_row(shape, [&](int64_t b, int64_t h, int64_t i) {
    const Row row = encoded.get_row(b, h, i);
    if (c.sparse == Sparse::kIndices) {
      write_index_list(problem, b, h, i, std::span(static_cast<int32_t*>(row.data), row.size));
    } else if (c.sparse == Sparse::kBlocks) {
      const Row pattern = mask.dense.get_row(b, h, i * c.q_block);
      for (int64_t block = 0; block < row.size; ++block)
        row.set(block, pattern[block * c.kv_block] != kHidden);
    } else {
      const auto [queries, keys] = mask.sequences[b];
      const Row pattern = mask.dense.get_row(b, h, i);
      for (int64_t node = 0; node < queries.end; ++node)
        row.set(node, pattern[keys.end - queries.end + node] != kHidden);
    }
  });
  return encoded;
}

}  // namespace attncheck
