#include "spec/sparse_recipes.h"

#include <algorithm>

#include "base/cancellation.h"
#include "base/hash.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

// The pattern is stored as bfloat16.
constexpr uint16_t kVisibleBits = 0;
constexpr uint16_t kHiddenBits = 0xff80;

// With other seeds the pattern hides no whole row, so that long cases exist without empty rows.
bool may_hide_whole_rows(const Case& c) { return c.seed % 2 == 0; }

// Chains and branches are equally likely, so the depth is logarithmic.
int64_t get_parent(uint64_t tree_hash, int64_t node) {
  const uint64_t bits = mix_bits(tree_hash + node * kGoldenGamma);
  return bits % 2 == 0 ? node - 1 : static_cast<int64_t>((bits >> 1) % node);
}

uint64_t hash_list(const Case& c, int64_t b, int64_t h, int64_t i) {
  return compute_hash(c.seed, Stream::kSparse, b, h / c.group, i);
}

bool is_empty_list(const Case& c, uint64_t list_hash) {
  return may_hide_whole_rows(c) && list_hash % 8 == 0;
}

// The first key is one that the position rules allow. In some lists, the others need not be.
void select_keys(const Case& c, const Mask& mask, int64_t b, int64_t h, int64_t i, uint16_t* row) {
  const uint64_t list_hash = hash_list(c, b, h, i);
  const Span allowed = mask.get_key_range(b, i);
  if (allowed.size() == 0 || is_empty_list(c, list_hash)) return;
  Rng rng(list_hash);
  const Span keys = rng.sample_bernoulli(0.25) ? mask.sequences[b].keys : allowed;
  const int64_t max_count = std::min(c.top_k, keys.size());
  const int64_t count = rng.sample_bernoulli(0.5) ? max_count : rng.sample_log_uniform(max_count);
  const int64_t first = rng.sample_integer(allowed.begin, allowed.end - 1);
  row[first] = kVisibleBits;
  // Floyd's algorithm, over the keys other than `first`.
  const auto get_key = [&](int64_t index) { return index + (index >= first ? 1 : 0); };
  for (int64_t last = keys.end - count; last < keys.end - 1; ++last) {
    const int64_t key = get_key(rng.sample_integer(keys.begin, last));
    row[row[key] == kVisibleBits ? get_key(last) : key] = kVisibleBits;
  }
}

// One row of blocks. Unless it may be empty, it has the blocks of its queries' last allowed keys.
class BlockRow {
 public:
  BlockRow(const Case& c, const Mask& mask, int64_t b, int64_t h, int64_t i)
      : row_hash_(compute_hash(c.seed, Stream::kSparse, b, h, i / c.q_block)) {
    if (may_hide_whole_rows(c)) return;
    const int64_t first = i / c.q_block * c.q_block;
    const auto get_last_block = [&](int64_t query) {
      return (mask.get_key_range(b, query).end - 1) / c.kv_block;
    };
    diagonal_ = {get_last_block(first),
                 get_last_block(std::min(first + c.q_block, c.q_len) - 1) + 1};
  }

  bool is_visible(int64_t block) const {
    return diagonal_.contains(block) || mix_bits(row_hash_ + (block + 1) * kGoldenGamma) % 2 == 0;
  }

 private:
  uint64_t row_hash_;
  Span diagonal_;
};

void select_blocks(const Case& c, const BlockRow& blocks, uint16_t* row) {
  for (int64_t first = 0; first < c.kv_len; first += c.kv_block) {
    if (blocks.is_visible(first / c.kv_block))
      std::fill_n(row + first, std::min(c.kv_block, c.kv_len - first), kVisibleBits);
  }
}

void select_ancestors(const Case& c, const Mask& mask, int64_t b, int64_t i, uint16_t* row) {
  const auto [queries, keys] = mask.sequences[b];
  if (!queries.contains(i)) return;
  const int64_t root = keys.end - queries.end;
  std::fill_n(row, root + 1, kVisibleBits);
  const uint64_t tree_hash = compute_hash(c.seed, Stream::kSparse, b);
  for (int64_t node = i; node > 0; node = get_parent(tree_hash, node))
    row[root + node] = kVisibleBits;
}

bool is_empty_row(const Case& c, const Mask& mask, int64_t b, int64_t h, int64_t i) {
  const Span keys = mask.get_key_range(b, i);
  if (keys.size() == 0) return true;
  if (c.sparse == Sparse::kIndices) return is_empty_list(c, hash_list(c, b, h, i));
  if (c.sparse == Sparse::kTree) return false;
  const BlockRow blocks(c, mask, b, h, i);
  for (int64_t block = (keys.end - 1) / c.kv_block; block >= keys.begin / c.kv_block; --block) {
    if (blocks.is_visible(block)) return false;
  }
  return true;
}

}  // namespace

bool is_tree_ancestor(uint64_t tree_hash, int64_t node, int64_t descendant) {
  while (descendant > node) descendant = get_parent(tree_hash, descendant);
  return descendant == node;
}

Array make_sparse_pattern(const Case& c, const Mask& mask) {
  Array pattern(ATTNCHECK_BF16, {c.batch, c.heads, c.q_len, c.kv_len});
  for_each_row(pattern.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    auto* row = static_cast<uint16_t*>(pattern.get_row(b, h, i).data);
    std::fill_n(row, c.kv_len, kHiddenBits);
    if (c.sparse == Sparse::kIndices) select_keys(c, mask, b, h, i, row);
    if (c.sparse == Sparse::kBlocks) select_blocks(c, BlockRow(c, mask, b, h, i), row);
    if (c.sparse == Sparse::kTree) select_ancestors(c, mask, b, i, row);
  });
  return pattern;
}

bool has_empty_sparse_row(const Case& c, const Mask& mask) {
  // The solver evaluates cases that are not yet well formed.
  if (c.sparse == Sparse::kBlocks && (c.q_block == 0 || c.kv_block == 0)) return false;
  for (int64_t b = 0; b < c.batch; ++b) {
    for (int64_t h = 0; h < c.heads; ++h) {
      for (int64_t i = 0; i < c.q_len; ++i) {
        if (i % 64 == 0) poll_cancellation();
        if (is_empty_row(c, mask, b, h, i)) return true;
      }
    }
  }
  return false;
}

}  // namespace attncheck
