// Faults in dropout: correlated decisions, a wrong rate or factor, or two passes that disagree.
#include <utility>

#include "base/hash.h"
#include "impl/faulty/training_fault.h"

namespace attncheck::catalog {
namespace {

template <class K>
struct DropoutFault : RegisteredKernel<K> {
  DropoutFault(const char* name, const char* description)
      : RegisteredKernel<K>(kDropoutKind, name, description) {}
};

// What selects the random bits of a row.
struct StreamKey {
  uint64_t seed;
  int64_t call_index, sequence, head, query;
};

template <void (*CorruptKey)(StreamKey&, const attncheck_call&)>
struct StreamFault : TrainingKernel {
  uint64_t get_dropout_stream(int64_t i) override {
    StreamKey key{call.dropout_seed, call.dropout_call, sequence, head, i};
    CorruptKey(key, call);
    return compute_hash(key.seed, key.call_index, key.sequence, key.head, key.query);
  }
};

void omit_head(StreamKey& key, const attncheck_call&) { key.head = 0; }
const DropoutFault<StreamFault<omit_head>> kHeadsShareMask{"dropout-heads-share-mask",
                                                           "all heads drop the same weights"};

void use_kv_head(StreamKey& key, const attncheck_call& call) {
  key.head /= call.q.shape[1] / call.k.shape[1];
}
const DropoutFault<StreamFault<use_kv_head>> kGroupSharesMask{
    "dropout-group-shares-mask", "the query heads of a group drop the same weights"};

void omit_packed_sequence(StreamKey& key, const attncheck_call& call) {
  if (call.q_offsets) key.sequence = 0;
}
const DropoutFault<StreamFault<omit_packed_sequence>> kPackedShareMask{
    "dropout-packed-share-mask", "packed sequences drop the same weights"};

void add_sequence_to_head(StreamKey& key, const attncheck_call&) {
  key.head += std::exchange(key.sequence, 0);
}
const DropoutFault<StreamFault<add_sequence_to_head>> kSequencePlusHead{
    "dropout-sequence-plus-head", "the stream's index is b + h, and not b * heads + h"};

void omit_seed(StreamKey& key, const attncheck_call&) { key.seed = 0; }
const DropoutFault<StreamFault<omit_seed>> kFixedSeed{"dropout-fixed-seed", "the seed is ignored"};

void omit_call_index(StreamKey& key, const attncheck_call&) { key.call_index = 0; }
const DropoutFault<StreamFault<omit_call_index>> kOffsetNotAdvanced{
    "dropout-offset-not-advanced", "consecutive calls drop the same weights"};

void add_call_index_to_query(StreamKey& key, const attncheck_call&) {
  key.query += 4 * std::exchange(key.call_index, 0);
}
const DropoutFault<StreamFault<add_call_index_to_query>> kOffsetAdvancedTooLittle{
    "dropout-offset-advanced-too-little",
    "a call advances the generator by four rows, so the next call reuses its bits"};

void wrap_query_index(StreamKey& key, const attncheck_call&) { key.query %= 128; }
const DropoutFault<StreamFault<wrap_query_index>> kQueryBlocksShareMask{
    "dropout-query-blocks-share-mask", "each block of 128 queries drops the same weights"};

void use_latest_call_index(StreamKey& key, const attncheck_call& call) {
  static int64_t latest_call_index = 0;
  if (!call.is_backward) latest_call_index = key.call_index;
  key.call_index = latest_call_index;
}
const DropoutFault<StreamFault<use_latest_call_index>> kOffsetNotSaved{
    "dropout-offset-not-saved",
    "the backward pass uses the generator's offset of the latest forward pass [from 1x1]"};

void use_kv_head_in_backward(StreamKey& key, const attncheck_call& call) {
  if (call.is_backward) use_kv_head(key, call);
}
const DropoutFault<StreamFault<use_kv_head_in_backward>> kBackwardMaskOfKvHead{
    "dropout-backward-mask-of-kv-head",
    "the backward pass selects the stream by the key head [from 1x1]"};

// The key's index wraps at `Period`, in the backward pass or in both.
template <int64_t Period, bool IsBackwardOnly>
struct KeyIndexWraps : TrainingKernel {
  void fill_keep_factors(TileRow factors) override {
    const int64_t shift =
        IsBackwardOnly && !call.is_backward ? 0 : round_down(factors.keys.begin, Period);
    factors.keys = {factors.keys.begin - shift, factors.keys.end - shift};
    TrainingKernel::fill_keep_factors(factors);
  }
};
const DropoutFault<KeyIndexWraps<256, false>> kKeyTilesShareMask{
    "dropout-key-tiles-share-mask", "each 256 keys of a row get the same decisions"};
const DropoutFault<KeyIndexWraps<1024, true>> kBackwardSplitRestarts{
    "dropout-backward-split-restarts",
    "the backward pass restarts a row's random bits at each 1,024 keys [from 1x1025]"};

struct RowsOverlap : TrainingKernel {
  uint64_t get_dropout_stream(int64_t i) override {
    return TrainingKernel::get_dropout_stream(0) + i * extent.q_len * kGoldenGamma;
  }
};
const DropoutFault<RowsOverlap> kRowsOverlap{
    "dropout-rows-overlap",
    "the counter is i * q_len + j, so rows share bits where there are more keys than queries"};

struct CoarseRate : TrainingKernel {
  double get_keep_probability() override { return std::round((1 - call.dropout) * 16) / 16; }
};
const DropoutFault<CoarseRate> kCoarseRate{"dropout-coarse-rate",
                                           "the keep rate is rounded to a multiple of 1/16"};

struct TailNotDropped : TrainingKernel {
  void fill_keep_factors(TileRow factors) override {
    TrainingKernel::fill_keep_factors(factors);
    const Span tail = intersect_spans(factors.keys, {round_down(extent.kv_len, 4), extent.kv_len});
    for (int64_t j = tail.begin; j < tail.end; ++j) factors[j] = get_keep_scale();
  }
};
const DropoutFault<TailNotDropped> kTailNotDropped{"dropout-tail-not-dropped",
                                                   "keys past a multiple of 4 are always kept"};

struct FirstOrderScale : TrainingKernel {
  float get_keep_scale() override { return static_cast<float>(1 + call.dropout); }
};
const DropoutFault<FirstOrderScale> kFirstOrderScale{
    "dropout-first-order-scale", "kept weights are multiplied by 1 + dropout [from 1x1]"};

struct DenominatorAfterDropout : TrainingKernel {
  void accumulate_values(TileRow tile_row, PartialSoftmax& partial) override {
    const float previous_sum = partial.sum;
    TrainingKernel::accumulate_values(tile_row, partial);
    if (call.gradients == 0)
      partial.sum = previous_sum + tiled::compute_sum(tile_row.values, tile_row.keys.size());
  }
};
const DropoutFault<DenominatorAfterDropout> kDenominatorAfterDropout{
    "dropout-in-denominator",
    "without gradients, the softmax's denominator sums the kept weights [from 1x1]"};

struct DvNotRescaled : TrainingKernel {
  void write_key_gradient(const attncheck_tensor& tensor, Span keys, Panel& sums,
                          float factor) override {
    if (&sums == &dv_panel) factor /= get_keep_scale();
    TrainingKernel::write_key_gradient(tensor, keys, sums, factor);
  }
};
const DropoutFault<DvNotRescaled> kDvNotRescaled{"dropout-dv-not-rescaled",
                                                 "dV is not divided by 1 - dropout [from 1x1]"};

struct DroppedScoreGradientZero : TrainingKernel {
  void compute_score_gradients(TileRow weights, TileRow gradients) override {
    TrainingKernel::compute_score_gradients(weights, gradients);
    if (call.dropout == 0) return;
    const TileRow factors = compute_keep_factors(weights.query, weights.keys);
    for (int64_t j = weights.keys.begin; j < weights.keys.end; ++j)
      gradients[j] = factors[j] == 0 ? 0 : gradients[j];
  }
};
const DropoutFault<DroppedScoreGradientZero> kDroppedScoreGradientZero{
    "dropout-dropped-ds-zero", "a dropped weight gets dS = 0, and not -P * delta [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
