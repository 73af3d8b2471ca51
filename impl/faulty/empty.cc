// Faults with rows, tiles, splits and sequences in which no key is visible.
#include "impl/faulty/fault.h"
#include "impl/variants/declarable.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "empty";

const RegisteredKernel<NanEmptyRows> kEmptyRowNan{
    kKind, "empty-row-nan", "divides 0 by 0 in a row with no visible key [from 1x1]"};

struct EmptyRowMean : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    if (total.sum != 0 || !extent.queries.contains(i)) return Kernel::write_output(i, total);
    for (int64_t j = extent.keys.begin; j < extent.keys.end; ++j) {
      for (int64_t d = 0; d < get_v_dim(); ++d) total.out[d] += v_panel.at(j, d);
    }
    Kernel::write_output(i, {0, static_cast<float>(extent.keys.size()), total.out});
  }
};
const RegisteredKernel<EmptyRowMean> kEmptyRowMean{
    kKind, "empty-row-mean", "a finite fill turns an empty row into the mean of V [from 1x1]"};

struct EmptyBlockUnwritten : Kernel {
  void attend_block() override {
    if (block.size() < tiling.queries || !get_block_key_range().empty()) Kernel::attend_block();
  }
};
const RegisteredKernel<EmptyBlockUnwritten> kEmptyBlockUnwritten{
    kKind, "empty-block-unwritten",
    "a whole block of 16 empty rows returns without writing [from 16x1]"};

// A row with no visible key is still written as zeros, so the NaN appears only if a later tile has
// a visible key.
struct FirstTileNan : Kernel {
  void update_softmax(TileRow tile_row, PartialSoftmax& partial) override {
    Kernel::update_softmax(tile_row, partial);
    if (partial.sum == 0) std::fill_n(partial.out, get_v_dim(), NAN);
  }
};
const RegisteredKernel<FirstTileNan> kFirstTileNan{
    kKind, "first-tile-nan",
    "-inf - -inf when a row's first tile is hidden and a later one is not [from 1x65]"};

struct EmptySplitsNan : Kernel {
  EmptySplitsNan() { tiling.split = 256; }
  Span get_block_key_range() override { return {0, extent.keys.end}; }
  void merge_split(PartialSoftmax& split, PartialSoftmax& total) override {
    Kernel::merge_split(split, total);
    if (is_later_split && total.sum == 0) std::fill_n(total.out, get_v_dim(), NAN);
  }
  void attend_split(Span keys) override {
    is_later_split = keys.begin > 0;
    Kernel::attend_split(keys);
  }
  bool is_later_split = false;
};
const RegisteredKernel<EmptySplitsNan> kEmptySplitsNan{
    kKind, "empty-splits-nan",
    "merging two empty splits of 256 keys corrupts the later splits [from 1x513]"};

struct EmptySplitCounts : Kernel {
  EmptySplitCounts() { tiling.split = 256; }
  bool is_long_decode() const { return extent.q_len == 1 && extent.kv_len >= 1024; }
  Span get_block_key_range() override {
    return is_long_decode() ? Span{0, extent.keys.end} : Kernel::get_block_key_range();
  }
  void merge_split(PartialSoftmax& split, PartialSoftmax& total) override {
    if (is_long_decode() && split.sum == 0) split = {0, 1, split.out};
    Kernel::merge_split(split, total);
  }
};
const RegisteredKernel<EmptySplitCounts> kEmptySplitCounts{
    kKind, "empty-split-counts",
    "decoding from 1,024 keys, an empty split has a log-sum-exp of 0 [from 1x1024]"};

struct HiddenTileEndsRow : Kernel {
  void update_softmax(TileRow tile_row, PartialSoftmax& partial) override {
    bool& ended = ended_rows[tile_row.query - block.begin];
    if (partial.max == kHidden) ended = false;
    if (ended) return;
    ended = partial.max != kHidden &&
            tiled::compute_max(tile_row.values, tile_row.keys.size()) == kHidden;
    Kernel::update_softmax(tile_row, partial);
  }
  bool ended_rows[tiled::Tiling().queries] = {};
};
const RegisteredKernel<HiddenTileEndsRow> kHiddenTileEndsRow{
    kKind, "hidden-tile-ends-row",
    "stops at the first hidden tile, as if every mask were causal [from 1x129]"};

struct TileSkippedByEndpoints : Kernel {
  void apply_mask(TileRow tile_row) override {
    Kernel::apply_mask(tile_row);
    if (tile_row.keys.begin + tiling.keys > extent.keys.end) return;
    if (*tile_row.begin() == kHidden && tile_row.end()[-1] == kHidden) {
      std::fill(tile_row.begin(), tile_row.end(), kHidden);
    }
  }
};
const RegisteredKernel<TileSkippedByEndpoints> kTileSkippedByEndpoints{
    kKind, "tile-judged-by-ends",
    "skips a full tile if the mask hides its first and last keys [from 1x64]"};

struct EmptySequenceEndsBatch : DroppedKeysFault {
  Span get_retained_keys() override {
    ended |= extent.keys.empty();
    return ended ? Span{} : extent.keys;
  }
  bool ended = false;
};
const RegisteredKernel<EmptySequenceEndsBatch> kEmptySequenceEndsBatch{
    kKind, "empty-sequence-ends-batch", "sequences after one with no keys get zeros [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
