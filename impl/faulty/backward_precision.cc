// Reductions in the backward pass's precision that the kernel does not declare.
#include "impl/faulty/training_fault.h"

namespace attncheck::catalog {
namespace {

const BackwardFault<RoundedKInBackward> kUndeclaredRoundedK{
    "backward-undeclared-rounded-k",
    "the backward pass alone scales K in its own 16-bit type [from 1x1]"};
const BackwardFault<RoundedWeightGradients> kUndeclaredRoundedDp{
    "backward-undeclared-rounded-dp", "dP is stored in V's 16-bit type [from 1x1]"};
const BackwardFault<Tf32InBackward> kUndeclaredTf32{
    "backward-undeclared-tf32",
    "the backward pass's float32 products keep 10 bits of each factor [from 1x1]"};
const BackwardFault<NarrowGradientSums<ATTNCHECK_DQ>> kNarrowDq{
    "backward-narrow-dq", "dQ is stored in its 16-bit type after each 64 keys"};
const BackwardFault<NarrowGradientSums<ATTNCHECK_DK>> kNarrowDk{
    "backward-narrow-dk", "dK is stored in its 16-bit type after each 16 queries"};

struct NarrowDvInLargeBlocks : NarrowGradientSums<ATTNCHECK_DV> {
  NarrowDvInLargeBlocks() { tiling.queries = 128; }
};
const BackwardFault<NarrowDvInLargeBlocks> kNarrowDv{
    "backward-narrow-dv", "dV is stored in its 16-bit type after each 128 queries"};

struct NarrowMaskGradient : TrainingKernel {
  void accumulate_mask_gradient(TileRow gradients) override {
    TrainingKernel::accumulate_mask_gradient(gradients);
    if (call.dmask.shape[3] == 1) return;
    const Span keys = intersect_spans(gradients.keys, extent.keys);
    const int64_t first =
        get_row_offset(call.dmask, row(call.dmask, sequence, head, gradients.query));
    for (int64_t j = keys.begin; j < keys.end; ++j)
      dmask_sums[first + j] = round_to_dtype(dmask_sums[first + j], call.dmask.dtype);
  }
};
const BackwardFault<NarrowMaskGradient> kNarrowMaskGradient{
    "backward-narrow-dmask", "a broadcast bias's gradient is summed in its own 16-bit type"};

struct NarrowSavedLse : TrainingKernel {
  float load_lse(int64_t i) override {
    return round_to_dtype(TrainingKernel::load_lse(i), call.q.dtype);
  }
};
const BackwardFault<NarrowSavedLse> kNarrowSavedLse{
    "backward-narrow-saved-lse", "the log-sum-exp is saved in Q's 16-bit type [from 1x1]"};

struct TruncatedScoreGradients : RoundedOperands {
  void round_score_gradients(TileRow gradients) override {
    if (call.q.dtype != ATTNCHECK_BF16) return RoundedOperands::round_score_gradients(gradients);
    for (float& value : gradients) value = detail::float_of(detail::bits_of(value) & 0xffff0000);
  }
};
const BackwardFault<TruncatedScoreGradients> kTruncatedScoreGradients{
    "backward-truncated-ds", "converts dS to bf16 by dropping bits, without rounding"};

struct ScoreGradientsInF16 : TrainingKernel {
  void differentiate_row(int64_t i, Span keys) override {
    TrainingKernel::differentiate_row(i, keys);
    if (call.q.dtype == ATTNCHECK_BF16) round_elements(get_gradient_row(i, keys), ATTNCHECK_F16);
  }
};
const BackwardFault<ScoreGradientsInF16> kScoreGradientsInF16{
    "backward-ds-in-f16", "stores dS in float16 for bfloat16 inputs, which underflows [from 1x2]"};

struct DoutInF16 : TrainingKernel {
  void load_query_gradient(int64_t i) override {
    TrainingKernel::load_query_gradient(i);
    for (int64_t d = 0; call.dout.dtype == ATTNCHECK_BF16 && d < get_v_dim(); ++d) {
      float& value = get_query_gradient(i).dout[d];
      value = std::clamp(value, -65504.F, 65504.F);
    }
  }
};
const BackwardFault<DoutInF16> kDoutInF16{
    "backward-dout-saturates",
    "a bfloat16 dout saturates at float16's maximum, which a loss scale exceeds [from 1x1]"};

struct SmallWeightsPruned : TrainingKernel {
  void recompute_weights(TileRow weights) override {
    TrainingKernel::recompute_weights(weights);
    if (is_16_bit(call.q.dtype) && tiled::compute_max(weights.values, weights.keys.size()) < 1e-6F)
      std::ranges::fill(weights, 0);
  }
};
const BackwardFault<SmallWeightsPruned> kSmallWeightsPruned{
    "backward-small-weights-pruned",
    "with 16-bit inputs, skips a tile whose weights are all below 1e-6 [from 1x1]"};

struct DoubleInFloat : TrainingKernel {
  void attend_batch() override {
    if (call.is_backward) return TrainingKernel::attend_batch();
    attncheck_reply reply{};
    tiled::TrainingKernel<double>().run_attention(call, reply);
  }
};
const BackwardFault<DoubleInFloat> kDoubleInFloat{
    "backward-double-in-float",
    "computes float64 gradients in float32 [from 1x1]",
    {.supports = nullptr}};

}  // namespace
}  // namespace attncheck::catalog
