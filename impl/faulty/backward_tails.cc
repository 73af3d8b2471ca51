// Backward passes that are wrong at the edge of a tile, or past a threshold on a size.
#include <utility>

#include "impl/faulty/training_fault.h"

namespace attncheck::catalog {
namespace {

struct UnmaskedTail : TrainingKernel {
  void compute_scores(TileRow tile_row) override {
    TrainingKernel::compute_scores(tile_row);
    for (int64_t j = extent.kv_len; call.is_backward && j < tile_row.keys.end; ++j) tile_row[j] = 0;
  }
  void exponentiate_scores(TileRow tile_row, float max) override {
    for (float& value : tile_row) value = std::exp(value - max);
  }
};
const BackwardFault<UnmaskedTail> kUnmaskedTail{
    "backward-unmasked-tail",
    "the zero keys that pad a tile get exp(0 - lse), which overflows for low scores [from 1x1]"};

struct LastQueryDropped : TrainingKernel {
  void accumulate_key_gradient(Span keys) override {
    if (block.size() > 1 || block.begin == 0 || block.begin % 128 != 0)
      TrainingKernel::accumulate_key_gradient(keys);
  }
};
const BackwardFault<LastQueryDropped> kLastQueryDropped{
    "backward-last-query-dropped", "dK omits a last query that is alone in its 128 [from 129x2]"};

struct FutureKeyAtTileEdge : BackwardVisibilityFault {
  Span get_faulty_keys(int64_t, Span visible) override {
    return {visible.begin, visible.end + (call.causal && visible.end % 128 == 0 ? 1 : 0)};
  }
};
const BackwardFault<FutureKeyAtTileEdge> kFutureKeyAtTileEdge{
    "backward-future-key-at-tile-edge",
    "a causal row that ends at a multiple of 128 keys sees the next key [from 2x129]"};

struct WindowTileSkipped : BackwardVisibilityFault {
  Span get_faulty_keys(int64_t, Span visible) override {
    return {visible.begin + (call.window_left > 0 && visible.begin % 64 == 63 ? 1 : 0),
            visible.end};
  }
};
const BackwardFault<WindowTileSkipped> kWindowTileSkipped{
    "backward-window-tile-skipped",
    "skips a tile of which only the last key is in a query's window [from 1x65]"};

// The next four faults lose or repeat one term of a long 16-bit sum.

struct DqDropsOneKey : TrainingKernel {
  void accumulate_query_gradient(TileRow gradients) override {
    if (call.q.dtype != ATTNCHECK_BF16 || !gradients.keys.contains(2048))
      return TrainingKernel::accumulate_query_gradient(gradients);
    const float dropped = std::exchange(gradients[2048], 0);
    TrainingKernel::accumulate_query_gradient(gradients);
    gradients[2048] = dropped;
  }
};
const BackwardFault<DqDropsOneKey> kDqDropsOneKey{"backward-dq-drops-one-key",
                                                  "in bfloat16, dQ omits key 2048 [from 1x2049]"};

struct DkDropsOneQuery : TrainingKernel {
  void accumulate_key_gradient(Span keys) override {
    if (call.q.dtype == ATTNCHECK_BF16 && block.contains(1023))
      std::ranges::fill(get_gradient_row(1023, keys), 0);
    TrainingKernel::accumulate_key_gradient(keys);
  }
};
const BackwardFault<DkDropsOneQuery> kDkDropsOneQuery{
    "backward-dk-drops-one-query", "in bfloat16, dK omits query 1023 [from 1024x2]"};

struct DvRepeatsOneQuery : TrainingKernel {
  void accumulate_value_gradient(Span keys) override {
    if (call.q.dtype == ATTNCHECK_BF16 && block.contains(2048)) {
      for (float& weight : get_tile_row(2048, keys)) weight *= 2;
    }
    TrainingKernel::accumulate_value_gradient(keys);
  }
};
const BackwardFault<DvRepeatsOneQuery> kDvRepeatsOneQuery{
    "backward-dv-repeats-one-query", "in bfloat16, dV counts query 2048 twice [from 2049x1]"};

struct DqDropsLastKey : TrainingKernel {
  void accumulate_query_gradient(TileRow gradients) override {
    const int64_t last = extent.keys.end - 1;
    if (is_16_bit(call.q.dtype) && last >= 8192 && gradients.keys.begin == last) return;
    TrainingKernel::accumulate_query_gradient(gradients);
  }
};
const BackwardFault<DqDropsLastKey> kDqDropsLastKey{
    "backward-dq-drops-last-key",
    "in 16-bit rows of over 8,192 keys, dQ omits a last tile of one key [from 1x8193]"};

struct HeadDimTail : TrainingKernel {
  void write_query_gradient(int64_t i) override {
    float* dq = get_query_gradient(i).dq;
    if (get_head_dim() > 128)
      std::fill(dq + round_down(get_head_dim(), 32), dq + get_head_dim(), 0);
    TrainingKernel::write_query_gradient(i);
  }
};
const BackwardFault<HeadDimTail> kHeadDimTail{
    "backward-head-dim-tail",
    "above head size 128, dQ's columns past a multiple of 32 are 0 [from 1x2]"};

struct QueryIndex16Bit : TrainingKernel {
  float load_lse(int64_t i) override { return TrainingKernel::load_lse(static_cast<uint16_t>(i)); }
};
const BackwardFault<QueryIndex16Bit> kQueryIndex16Bit{
    "backward-query-index-16-bit", "the saved log-sum-exp has a 16-bit index [from 65537x1]"};

struct InteriorTilesUnmasked : TrainingKernel {
  void mask_keys_by_label(TileRow tile_row) override {
    const bool is_interior = block.begin >= 64 && tile_row.keys.begin >= 64 &&
                             tile_row.keys.end < get_query_state(block.begin).visible.end;
    if (!call.is_backward || !is_interior) TrainingKernel::mask_keys_by_label(tile_row);
  }
};
const BackwardFault<InteriorTilesUnmasked> kInteriorTilesUnmasked{
    "backward-interior-tiles-unmasked",
    "tiles that touch no edge of the score matrix ignore holes and documents [from 65x129]"};

}  // namespace
}  // namespace attncheck::catalog
