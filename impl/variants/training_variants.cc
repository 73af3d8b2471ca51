// Correct kernels with alternative backward passes. The suite must report no failure for any.
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "impl/variants/training_steps.h"

namespace attncheck::catalog {
namespace {

template <class... Steps>
struct Combined : Steps... {};

template <int64_t Queries, int64_t Keys>
struct FixedTiling : virtual TrainingKernel {
  FixedTiling() { tiling = {Queries, Keys, 4 * Keys}; }
};

const RegisteredKernel<RoundedOperands> kRoundedOperands{
    kBackwardKind, "backward-rounded-operands",
    "P and dS are rounded to an input type before the scale is applied"};

struct ScaledBeforeRounding : RoundedOperands {
  void round_score_gradients(TileRow gradients) override {
    round_scaled_sums(gradients.values, gradients.keys.size(), call.scale, call.q.dtype);
  }
};
const RegisteredKernel<Combined<ScaledBeforeRounding, FixedTiling<7, 48>>> kScaledBeforeRounding{
    kBackwardKind, "backward-scaled-before-rounding",
    "dS is rounded after the scale is applied, in tiles of 7 queries by 48 keys"};

struct Base2SavedLse : virtual TrainingKernel {
  void save_lse(int64_t i, const PartialSoftmax& total) override {
    get_query_row(call.saved_lse, i).set(0, total.max * kLog2E + std::log2(total.sum));
  }
  void recompute_weights(TileRow weights) override {
    compute_scores(weights);
    const float lse = get_query_gradient(weights.query).lse;
    for (float& value : weights) value = tiled::compute_exp((value * kLog2E - lse) / kLog2E);
  }
  void accumulate_sink_gradient(int64_t i) override {
    const QueryGradient& state = get_query_gradient(i);
    dsinks_sums[head] -= std::exp2(call.sinks[head] * kLog2E - state.lse) * state.delta;
  }
};
const RegisteredKernel<Combined<Base2SavedLse, RoundedOperands, FixedTiling<64, 128>>> kBase2{
    kBackwardKind, "backward-base-2",
    "P is recomputed from a log-sum-exp in base 2, in tiles of 64 queries by 128 keys"};

const RegisteredKernel<Combined<DeltaFromWeights, RoundedOperands>> kDeltaFromWeights{
    kBackwardKind, "backward-delta-from-weights", "delta is the sum of P * dP"};

struct DeltaFromUnroundedOutput : virtual TrainingKernel {
  // One for each step that may be pending, as [batch, heads, q_len, v_dim].
  static inline std::array<std::vector<float>, ATTNCHECK_STEP_SLOTS> saved_outputs;

  float* get_saved_output(int64_t i) {
    const int64_t slot = call.q_offsets ? call.q_offsets[sequence] : sequence * call.q.shape[2];
    return &saved_outputs[call.step_slot][((slot + i) * get_head_count() + head) * get_v_dim()];
  }
  void attend_batch() override {
    if (call.gradients != 0) {
      saved_outputs[call.step_slot].resize(call.q.shape[0] * call.q.shape[2] * get_head_count() *
                                           get_v_dim());
    }
    TrainingKernel::attend_batch();
  }
  void write_output(int64_t i, const PartialSoftmax& total) override {
    TrainingKernel::write_output(i, total);
    for (int64_t d = 0; call.gradients != 0 && d < get_v_dim(); ++d)
      get_saved_output(i)[d] = total.sum == 0 ? 0 : total.out[d] / total.sum;
  }
  float compute_delta(int64_t i) override {
    const float* out = get_saved_output(i);
    float delta = 0;
    for (int64_t d = 0; d < get_v_dim(); ++d) delta += out[d] * get_query_gradient(i).dout[d];
    return delta;
  }
};
const RegisteredKernel<Combined<DeltaFromUnroundedOutput, RoundedOperands>> kUnroundedOutput{
    kBackwardKind, "backward-delta-from-unrounded-output",
    "delta comes from a float32 copy of the output"};

// Base for kernels that store parts of dK and dV in their own types, and then add the parts.
struct RoundedKeyPartials : virtual TrainingKernel {
  void finish_partials() {
    finish_partial(dk_panel, dk_total, call.scale, call.k.dtype);
    finish_partial(dv_panel, dv_total, 1, call.v.dtype);
  }
  static void finish_partial(Panel& partial, Panel& total, double scale, uint32_t dtype) {
    std::vector<float>& values = partial.get_elements();
    round_scaled_sums(values.data(), std::ssize(values), scale, dtype);
    for (size_t n = 0; n < values.size(); ++n)
      total.get_elements()[n] += std::exchange(values[n], 0);
  }
  void differentiate_kv_head() override {
    dk_total.reset_storage(extent.kv_len, get_head_dim());
    dv_total.reset_storage(extent.kv_len, get_v_dim());
    TrainingKernel::differentiate_kv_head();
  }
  void differentiate_head() override {
    TrainingKernel::differentiate_head();
    finish_partials();
  }
  void write_key_gradient(const attncheck_tensor& tensor, Span keys, Panel& sums,
                          float factor) override {
    TrainingKernel::write_key_gradient(tensor, keys, &sums == &dk_panel ? dk_total : dv_total,
                                       factor);
  }
  Panel dk_total, dv_total;
};
const RegisteredKernel<Combined<RoundedKeyPartials, RoundedOperands>> kRoundedHeads{
    kBackwardKind, "backward-rounded-heads",
    "each query head's dK and dV are rounded before the sum over its group"};

struct RoundedSplits : RoundedKeyPartials {
  static constexpr int64_t kSplit = 128;

  void differentiate_block() override {
    const Span keys = get_block_key_range();
    const int64_t count = block.size() * get_head_dim();
    float* dq = get_query_gradient(block.begin).dq;
    std::vector<float> total(count);
    for (int64_t split = round_down(keys.begin, kSplit); split < keys.end; split += kSplit) {
      for (int64_t first = split; first < std::min(split + kSplit, keys.end); first += tiling.keys)
        differentiate_tile(get_tile_keys(first));
      round_scaled_sums(dq, count, call.scale, call.q.dtype);
      for (int64_t n = 0; n < count; ++n) total[n] += std::exchange(dq[n], 0);
    }
    std::ranges::copy(total, dq);
    if (block.end % kSplit == 0) finish_partials();
  }
};
const RegisteredKernel<Combined<RoundedSplits, RoundedOperands>> kRoundedSplits{
    kBackwardKind, "backward-rounded-splits",
    "each 128 keys give a part of dQ, and each 128 queries parts of dK and dV, in their own types"};

// FlashAttention-2 compares 8 random bits with a threshold. Its kept weights are not rescaled: it
// multiplies delta by the keep probability, and divides the results by that.
struct FlashAttention2Dropout : virtual TrainingKernel {
  float get_result_scale() const { return static_cast<float>(1 / (1 - call.dropout)); }
  double get_keep_probability() override {
    return (std::floor((1 - call.dropout) * 255) + 1) / 256;
  }
  float get_keep_scale() override { return 1; }
  void write_output(int64_t i, const PartialSoftmax& total) override {
    for (int64_t d = 0; d < get_v_dim(); ++d) total.out[d] *= get_result_scale();
    TrainingKernel::write_output(i, total);
  }
  void compute_score_gradients(TileRow weights, TileRow gradients) override {
    const float delta = get_query_gradient(gradients.query).delta / get_result_scale();
    for (int64_t j = gradients.keys.begin; j < gradients.keys.end; ++j)
      gradients[j] = weights[j] * (gradients[j] - delta);
  }
  void differentiate_kv_head() override {
    TrainingKernel::differentiate_kv_head();
    if (sequence + 1 < call.batch || kv_head + 1 < get_kv_head_count()) return;
    for (float& sum : dmask_sums) sum *= get_result_scale();
  }
  void write_query_gradient(int64_t i) override {
    for (int64_t d = 0; d < get_head_dim(); ++d) get_query_gradient(i).dq[d] *= get_result_scale();
    TrainingKernel::write_query_gradient(i);
  }
  void write_key_gradient(const attncheck_tensor& tensor, Span keys, Panel& sums,
                          float factor) override {
    TrainingKernel::write_key_gradient(tensor, keys, sums, factor * get_result_scale());
  }
};
const RegisteredKernel<
    Combined<FlashAttention2Dropout, Base2SavedLse, RoundedOperands, VaryingTileOrder>>
    kFlashAttention2{kBackwardKind,
                     "backward-flash-2",
                     "dQ is summed in a varying order, dropout's keep rate is a multiple of 1/256, "
                     "and its factor is applied last",
                     {.declares = "unrepeatable=dq,dmask"}};

struct RoundedKeepRate : RoundedOperands {
  double get_keep_probability() override { return std::round((1 - call.dropout) * 256) / 256; }
  float get_keep_scale() override { return static_cast<float>(1 / get_keep_probability()); }
};
const RegisteredKernel<RoundedKeepRate> kRoundedKeepRate{
    kDropoutKind, "dropout-rounded-rate",
    "the keep rate is rounded to a multiple of 1/256, and kept weights are divided by that"};

const RegisteredKernel<Combined<RoundedKInBackward, RoundedOperands>> kRoundedK{
    kBackwardKind,
    "backward-rounded-k",
    "the backward pass alone scales K in its own type",
    {.declares = "precision=rounded_q"}};

// Framework autograd saves the rounded weights, and stores the result of each step.
struct Autograd : RoundedOperands, RoundedWeightGradients, DeltaFromWeights {
  void recompute_weights(TileRow weights) override {
    TrainingKernel::recompute_weights(weights);
    round_elements(weights, call.v.dtype);
  }
  void compute_score_gradients(TileRow weights, TileRow gradients) override {
    round_elements(gradients, call.v.dtype);
    TrainingKernel::compute_score_gradients(weights, gradients);
    round_elements(gradients, call.q.dtype);
  }
  void round_score_gradients(TileRow gradients) override {
    round_scaled_sums(gradients.values, gradients.keys.size(), call.scale, call.q.dtype);
  }
};
const RegisteredKernel<Autograd> kRoundedDp{kBackwardKind,
                                            "backward-rounded-dp",
                                            "P, dP and dS are stored in an input type",
                                            {.declares = "precision=rounded_dp"}};

struct AutogradWithRoundedScores : Autograd {
  void compute_dot_products(TileRow tile_row) override {
    TrainingKernel::compute_dot_products(tile_row);
    round_elements(tile_row, call.q.dtype);
  }
  void apply_softcap(TileRow tile_row) override {
    TrainingKernel::apply_softcap(tile_row);
    round_elements(tile_row, call.q.dtype);
    round_elements(softcap_tanh, call.q.dtype);
  }
  void compute_scores(TileRow tile_row) override {
    TrainingKernel::compute_scores(tile_row);
    round_elements(tile_row, call.q.dtype);
  }
};
const RegisteredKernel<AutogradWithRoundedScores> kRoundedScores{
    kBackwardKind,
    "backward-rounded-scores",
    "the scores too are stored in an input type",
    {.declares = "precision=rounded_scores"}};

const RegisteredKernel<Tf32InBackward> kTf32{
    kBackwardKind,
    "backward-tf32",
    "the backward pass's products keep 10 bits of each factor",
    {.declares = "precision=tf32"}};

using NarrowSums = NarrowGradientSums<ATTNCHECK_DQ | ATTNCHECK_DK | ATTNCHECK_DV>;
const RegisteredKernel<Combined<NarrowSums, RoundedOperands>> kNarrowAccumulators{
    kBackwardKind,
    "backward-narrow-accumulators",
    "dQ, dK and dV are stored in their own types after each tile",
    {.declares = "precision=narrow_accumulator"}};

struct DeclaredConventions : TrainingKernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    TrainingKernel::write_output(i, {total.max, total.sum == 0 ? NAN : total.sum, total.out});
  }
  void write_weights(int64_t i, const PartialSoftmax& total) override {
    TrainingKernel::write_weights(i, {total.max, total.sum == 0 ? NAN : total.sum, total.out});
  }
  void write_lse(int64_t i, const PartialSoftmax& total) override {
    get_query_row(call.lse, i).set(0, total.max / std::log(2.0) + std::log2(total.sum));
  }
  float load_lse_gradient(int64_t i) override {
    return TrainingKernel::load_lse_gradient(i) * kLog2E;
  }
};
const RegisteredKernel<DeclaredConventions> kDeclaredConventions{
    kBackwardKind,
    "backward-conventions",
    "the NaN of a row with no visible key reaches the gradients, and dlse is in base 2",
    {.declares = "empty_rows=nan lse_base=2"}};

}  // namespace
}  // namespace attncheck::catalog
