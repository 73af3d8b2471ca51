// Backward passes that mishandle empty rows or hidden keys, leave a gradient unwritten, or access
// memory that is not theirs.
#include "impl/faulty/training_fault.h"

namespace attncheck::catalog {
namespace {

struct NoQueriesUnwritten : TrainingKernel {
  void differentiate_kv_head() override {
    if (extent.q_len > 0) TrainingKernel::differentiate_kv_head();
  }
};
const BackwardFault<NoQueriesUnwritten> kNoQueriesUnwritten{
    "backward-no-queries-unwritten",
    "a packed sequence with no queries leaves its dK and dV unwritten [from 1x1]"};

struct SkippedTilesUnwritten : TrainingKernel {
  void write_key_gradient(const attncheck_tensor& tensor, Span keys, Panel& sums,
                          float factor) override {
    if (call.window_left >= 0 && !extent.queries.empty()) {
      const Span first_row = get_visible_keys(extent.queries.begin);
      if (!first_row.empty()) keys.begin = round_down(first_row.begin, 128);
    }
    TrainingKernel::write_key_gradient(tensor, keys, sums, factor);
  }
};
const BackwardFault<SkippedTilesUnwritten> kSkippedTilesUnwritten{
    "backward-skipped-tiles-unwritten",
    "tiles of 128 keys before every query's window get no dK or dV [from 1x129]"};

struct PadKeysUnwritten : TrainingKernel {
  void write_key_gradient(const attncheck_tensor& tensor, Span keys, Panel& sums,
                          float factor) override {
    keys.end = std::min(keys.end, round_up(extent.keys.end + 1, tiling.keys));
    TrainingKernel::write_key_gradient(tensor, keys, sums, factor);
  }
};
const BackwardFault<PadKeysUnwritten> kPadKeysUnwritten{
    "backward-pad-keys-unwritten",
    "whole tiles past a sequence's key length get no dK or dV [from 1x65]"};

struct EmptyRowNan : TrainingKernel {
  float load_lse(int64_t i) override {
    return static_cast<float>(get_query_row(call.saved_lse, i)[0]);
  }
};
const BackwardFault<EmptyRowNan> kEmptyRowNan{
    "backward-empty-row-nan", "a row with no visible key computes exp(-inf - -inf) [from 1x1]"};

struct StaleEmptyBlock : TrainingKernel {
  void differentiate_block() override {
    TrainingKernel::differentiate_block();
    float* dq = get_query_gradient(block.begin).dq;
    if (!get_block_key_range().empty()) {
      previous_dq.assign(dq, dq + get_head_dim());
    } else if (block.begin > 0) {
      std::ranges::copy(previous_dq, dq);
    }
  }
  std::vector<float> previous_dq;
};
const BackwardFault<StaleEmptyBlock> kStaleEmptyBlock{
    "backward-stale-empty-block",
    "a later block of queries that sees no key returns an earlier block's dQ [from 17x2]"};

struct GradientTimesZero : TrainingKernel {
  void write_query_gradient(int64_t i) override {
    const Row dq = get_query_row(call.dq, i);
    for (int64_t d = 0; extent.kv_len > 256 && d < get_head_dim(); ++d)
      get_query_gradient(i).dq[d] += static_cast<float>(0 * dq[d]);
    TrainingKernel::write_query_gradient(i);
  }
};
const BackwardFault<GradientTimesZero> kGradientTimesZero{
    "backward-dq-times-zero",
    "past 256 keys, clears dQ by multiplying what it held by 0 [from 1x257]"};

struct LoadsUnusedSlots : TrainingKernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    if (call.is_backward && &panel == &v_panel)
      keys.end = std::min(round_up(keys.end, kLanes), extent.kv_len);
    TrainingKernel::load_panel(tensor, keys, panel);
  }
};
const BackwardFault<LoadsUnusedSlots> kLoadsUnusedSlots{
    "backward-loads-unused-slots",
    "multiplies the dP of slots past the key length by a weight of 0 [from 1x2]"};

struct FiniteMaskValue : TrainingKernel {
  void apply_mask(TileRow tile_row) override {
    if (!call.is_backward || call.mask.dtype != ATTNCHECK_BOOL)
      return TrainingKernel::apply_mask(tile_row);
    const Row mask = get_mask_row(tile_row.query);
    const Span keys = intersect_spans(tile_row.keys, extent.keys);
    for (int64_t j = keys.begin; j < keys.end; ++j) tile_row[j] -= mask[j] != 0 ? 0 : 1e6F;
  }
};
const BackwardFault<FiniteMaskValue> kFiniteMaskValue{
    "backward-finite-mask-value",
    "the backward pass subtracts 1e6 from the scores that a boolean mask hides [from 1x2]"};

struct ClampedExponent : TrainingKernel {
  void recompute_weights(TileRow weights) override {
    TrainingKernel::recompute_weights(weights);
    if (!call.q_document) return;
    for (float& weight : weights) weight = std::max(weight, 1e-30F);
  }
};
const BackwardFault<ClampedExponent> kClampedExponent{
    "backward-clamped-exponent", "keys of other documents get a weight of 1e-30 [from 1x2]"};

struct ReadsPastSavedLse : TrainingKernel {
  void differentiate_block() override {
    if (block.size() % 4 != 0) {
      [[maybe_unused]] const volatile double unused = get_query_row(call.saved_lse, block.end)[0];
    }
    TrainingKernel::differentiate_block();
  }
};
const BackwardFault<ReadsPastSavedLse> kReadsPastSavedLse{
    "backward-reads-past-saved-lse",
    "loads the log-sum-exp of four queries at a time, and discards the extra ones [from 2x1]"};

struct AddsAtRowMinusOne : TrainingKernel {
  void write_query_gradient(int64_t i) override {
    TrainingKernel::write_query_gradient(i);
    if (extent.queries.contains(i) || !call.dv.data) return;
    const Row first = row(call.dv, sequence, kv_head, 0);
    const Row sentinel = offset_row(first, -first.size * first.stride);
    // The bits are unchanged, as after an atomic addition of 0.
    auto* byte = static_cast<volatile char*>(sentinel.data);
    *byte = *byte;
  }
};
const BackwardFault<AddsAtRowMinusOne> kAddsAtRowMinusOne{
    "backward-adds-at-row-minus-one",
    "a pad query's key index is -1, and 0 is added to that row of dV [from 1x1]"};

struct WritesPastDk : TrainingKernel {
  void write_key_gradient(const attncheck_tensor& tensor, Span keys, Panel& sums,
                          float factor) override {
    if (&sums == &dk_panel && keys.end > 128 && keys.end % 2 == 1) ++keys.end;
    TrainingKernel::write_key_gradient(tensor, keys, sums, factor);
  }
};
const BackwardFault<WritesPastDk> kWritesPastDk{
    "backward-writes-past-dk", "past 128 keys, stores the rows of dK in pairs [from 1x129]"};

struct DeltaOverwritesLse : TrainingKernel {
  void load_query_gradient(int64_t i) override {
    TrainingKernel::load_query_gradient(i);
    get_query_row(call.saved_lse, i).set(0, get_query_gradient(i).delta);
  }
};
const BackwardFault<DeltaOverwritesLse> kDeltaOverwritesLse{
    "backward-delta-overwrites-lse",
    "stores delta over the saved log-sum-exp, which a second backward pass needs [from 1x1]"};

struct ClearsDoutOfPads : TrainingKernel {
  void load_query_gradient(int64_t i) override {
    TrainingKernel::load_query_gradient(i);
    if (!extent.queries.contains(i)) get_query_row(call.dout, i).set(0, 0);
  }
};
const BackwardFault<ClearsDoutOfPads> kClearsDoutOfPads{
    "backward-clears-dout-of-pads", "writes 0 to the caller's dout at pad queries [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
