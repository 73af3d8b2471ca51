// Backward passes that disagree with their forward pass about an argument.
#include "impl/faulty/training_fault.h"

namespace attncheck::catalog {
namespace {

void ignore_causal(attncheck_call& call) { call.causal = 0; }
const BackwardFault<BackwardArgumentFault<ignore_causal>> kCausalIgnored{
    "backward-causal-ignored", "the backward pass has no causal mask [from 1x2]"};

void align_top_left(attncheck_call& call) { call.bottom_right = 0; }
const BackwardFault<BackwardArgumentFault<align_top_left>> kTopLeft{
    "backward-top-left", "the backward pass always aligns queries at the top left [from 1x2]"};

void ignore_right_window(attncheck_call& call) {
  if (call.window_left < 0) call.window_right = -1;
}
const BackwardFault<BackwardArgumentFault<ignore_right_window>> kRightWindowIgnored{
    "backward-right-window-ignored", "a window with no left limit is ignored [from 1x2]"};

void ignore_prefix_with_left_pads(attncheck_call& call) {
  if (call.kv_begin) call.prefix = 0;
}
const BackwardFault<BackwardArgumentFault<ignore_prefix_with_left_pads>> kPrefixIgnored{
    "backward-prefix-ignored", "with left pads, the backward pass has no prefix [from 1x2]"};

void ignore_lse_gradient(attncheck_call& call) { call.dlse = {}; }
const BackwardFault<BackwardArgumentFault<ignore_lse_gradient>> kLseGradientIgnored{
    "backward-dlse-ignored", "the gradient of the log-sum-exp is ignored [from 1x1]"};

struct SoftcapDerivativeMissing : TrainingKernel {
  void apply_softcap_derivative(TileRow) override {}
};
const BackwardFault<SoftcapDerivativeMissing> kSoftcapDerivativeMissing{
    "backward-softcap-derivative-missing", "dS is not multiplied by 1 - tanh^2 [from 1x1]"};

struct SoftcapDerivativeAfterAlibi : TrainingKernel {
  void add_alibi(TileRow tile_row) override {
    TrainingKernel::add_alibi(tile_row);
    for (int64_t j = 0; call.is_backward && call.softcap != 0 && j < tile_row.keys.size(); ++j)
      softcap_tanh[j] = tile_row.values[j] / static_cast<float>(call.softcap);
  }
};
const BackwardFault<SoftcapDerivativeAfterAlibi> kSoftcapDerivativeAfterAlibi{
    "backward-softcap-derivative-after-alibi",
    "the softcap's derivative is taken from the score with its ALiBi term [from 1x2]"};

struct MaskGradientThroughSoftcap : TrainingKernel {
  void accumulate_mask_gradient(TileRow gradients) override {
    if (call.softcap != 0) TrainingKernel::apply_softcap_derivative(gradients);
    TrainingKernel::accumulate_mask_gradient(gradients);
  }
  void apply_softcap_derivative(TileRow gradients) override {
    if (!call.dmask.data) TrainingKernel::apply_softcap_derivative(gradients);
  }
};
const BackwardFault<MaskGradientThroughSoftcap> kMaskGradientThroughSoftcap{
    "backward-dmask-through-softcap",
    "the bias's gradient includes the softcap's derivative [from 1x1]"};

struct SlopeOfKvHead : TrainingKernel {
  void add_alibi(TileRow tile_row) override {
    const int64_t query_head = head;
    if (call.is_backward) head = kv_head;
    TrainingKernel::add_alibi(tile_row);
    head = query_head;
  }
};
const BackwardFault<SlopeOfKvHead> kSlopeOfKvHead{
    "backward-slope-of-kv-head", "indexes the ALiBi slopes by the key head [from 1x2]"};

struct DefaultScaleInDk : TrainingKernel {
  void write_key_gradient(const attncheck_tensor& tensor, Span keys, Panel& sums,
                          float factor) override {
    if (&sums == &dk_panel) factor = 1 / std::sqrt(static_cast<float>(get_head_dim()));
    TrainingKernel::write_key_gradient(tensor, keys, sums, factor);
  }
};
const BackwardFault<DefaultScaleInDk> kDefaultScaleInDk{
    "backward-default-scale-in-dk", "dK is multiplied by the default scale [from 1x1]"};

struct SavedLseWithoutSink : TrainingKernel {
  void save_lse(int64_t i, const PartialSoftmax& total) override {
    const float sink = call.sinks ? tiled::compute_exp(call.sinks[head] - total.max) : 0;
    TrainingKernel::save_lse(i, {total.max, total.sum > sink ? total.sum - sink : total.sum, {}});
  }
};
const BackwardFault<SavedLseWithoutSink> kSavedLseWithoutSink{
    "backward-saved-lse-without-sink", "the saved log-sum-exp omits the sink [from 1x1]"};

struct SinkGradientWithoutDlse : TrainingKernel {
  void accumulate_sink_gradient(int64_t i) override {
    const QueryGradient& state = get_query_gradient(i);
    dsinks_sums[head] -= tiled::compute_exp(call.sinks[head] - state.lse) * compute_delta(i);
  }
};
const BackwardFault<SinkGradientWithoutDlse> kSinkGradientWithoutDlse{
    "backward-dsinks-without-dlse", "the sink's gradient omits that of the log-sum-exp [from 1x1]"};

struct LseNotSavedForBias : TrainingKernel {
  void save_lse(int64_t i, const PartialSoftmax& total) override {
    const bool is_saved = call.gradients != ATTNCHECK_DMASK;
    TrainingKernel::save_lse(i, is_saved ? total : PartialSoftmax{0, 1, {}});
  }
};
const BackwardFault<LseNotSavedForBias> kLseNotSavedForBias{
    "backward-lse-not-saved-for-bias",
    "the log-sum-exp is not saved if only the bias needs a gradient [from 1x2]"};

struct DeltaOnlyWithDq : TrainingKernel {
  float compute_delta(int64_t i) override {
    return call.gradients == ATTNCHECK_DK ? 0 : TrainingKernel::compute_delta(i);
  }
};
const BackwardFault<DeltaOnlyWithDq> kDeltaOnlyWithDq{
    "backward-no-delta-for-dk", "delta is not computed if only K needs a gradient [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
