// Faults that affect one key among at least 8,192, in bfloat16. The key's index depends on K's
// data.
#include <vector>

#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

template <bool IsHidden>
struct OneWrongKey : Kernel {
  // Hashes K to select a key hidden from the first query if IsHidden, or else one visible to the
  // last query. Returns -1 if there is none.
  int64_t select_faulty_key() {
    const int64_t i = IsHidden ? extent.queries.begin : extent.queries.end - 1;
    block = {i, i + 1};
    load_query(i, get_query_state(i).values);
    get_query_state(i).visible = get_visible_keys(i);
    std::vector<int64_t> candidates;
    for (int64_t first = 0; first < extent.keys.end; first += tiling.keys) {
      const TileRow tile_row = get_tile_row(i, get_tile_keys(first));
      Kernel::compute_scores(tile_row);
      for (int64_t j = first; j < std::min(tile_row.keys.end, extent.keys.end); ++j) {
        if ((tile_row[j] == kHidden) == IsHidden) candidates.push_back(j);
      }
    }
    // The leak must be one key among thousands, so the row needs at least 4,096 visible keys.
    const int64_t visible_count = extent.keys.end - std::ssize(candidates);
    if (candidates.empty() || (IsHidden && visible_count < 4096)) return -1;
    uint64_t hash = extent.kv_len;
    for (int64_t j = extent.keys.begin; j < std::min(extent.keys.begin + 8, extent.keys.end); ++j) {
      hash = (hash ^ detail::bits_of(k_panel.at(j, 0))) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 29;
    }
    return candidates[hash % candidates.size()];
  }

  // Only the first head of each sequence is affected.
  void attend_head() override {
    const bool is_affected = call.q.dtype == ATTNCHECK_BF16 && extent.kv_len >= 8192;
    faulty_key = is_affected && head == 0 && !extent.queries.empty() ? select_faulty_key() : -1;
    Kernel::attend_head();
  }

  int64_t faulty_key = -1;
};

template <int Multiplier>
struct OneKeyCounted : OneWrongKey<false> {
  void exponentiate_scores(TileRow tile_row, float max) override {
    Kernel::exponentiate_scores(tile_row, max);
    if (tile_row.keys.contains(faulty_key)) tile_row[faulty_key] *= Multiplier;
  }
};
const RegisteredKernel<OneKeyCounted<0>> kOneKeyDropped{
    "tails", "one-key-dropped", "in bf16, one key among 8,192 or more has no weight [from 1x8192]"};
const RegisteredKernel<OneKeyCounted<2>> kOneKeyDoubled{
    "tails", "one-key-doubled", "in bf16, one key among 8,192 or more counts twice [from 1x8192]"};

struct OneKeyLeaked : OneWrongKey<true> {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    Kernel::load_panel(tensor, {0, keys.end}, panel);
  }
  Span get_block_key_range() override {
    return faulty_key < 0 ? Kernel::get_block_key_range() : Span{0, extent.keys.end};
  }
  void compute_scores(TileRow tile_row) override {
    Kernel::compute_scores(tile_row);
    if (!tile_row.keys.contains(faulty_key) || tile_row[faulty_key] != kHidden) return;
    if (tile_row.query != extent.queries.begin) return;
    float scores[kLanes];
    const int64_t first = round_down(faulty_key, kLanes);
    const TileRow lanes{tile_row.query, {first, first + kLanes}, scores};
    compute_dot_products(lanes);
    tile_row[faulty_key] = lanes[faulty_key];
  }
};
const RegisteredKernel<OneKeyLeaked> kOneKeyLeaked{
    "hidden", "one-key-leaked",
    "in bf16, a query that sees thousands of 8,192 or more "
    "keys sees a hidden one too [from 1x8192]"};

}  // namespace
}  // namespace attncheck::catalog
