// Correct kernels with alternative algorithms. The suite must report no failure for any of them.
#include <algorithm>
#include <cmath>

#include "impl/variants/catalog.h"
#include "impl/variants/declarable.h"

namespace attncheck::catalog {
namespace {

template <int64_t Queries, int64_t Keys, int64_t Split>
struct FixedTiling : Kernel {
  FixedTiling() { tiling = {Queries, Keys, Split}; }
};
const RegisteredKernel<FixedTiling<1, 16, 32>> kSmallTiles{
    "tiling", "small-tiles", "1 query by 16 keys, split every 32 keys"};
const RegisteredKernel<FixedTiling<7, 48, 336>> kOddTiles{
    "tiling", "odd-tiles", "7 queries by 48 keys, split every 336 keys"};
const RegisteredKernel<FixedTiling<128, 256, 1 << 30>> kLargeTiles{
    "tiling", "large-tiles", "128 queries by 256 keys, never split"};
const RegisteredKernel<ReversedTiles> kReversedTiles{"tiling", "reversed-tiles",
                                                     "visits the last tile of keys first"};

struct SplitsByBatch : Kernel {
  void attend_batch() override {
    tiling.keys = 16;
    tiling.split = tiling.keys * call.batch;
    Kernel::attend_batch();
  }
};
const RegisteredKernel<SplitsByBatch> kSplitsByBatch{
    "tiling", "splits-by-batch",
    "a smaller batch gets more splits, so it is not bitwise batch-invariant"};

struct Exp2 : Kernel {
  float base_2_factor = kLog2E;

  void attend_batch() override {
    const bool additive = call.mask.data && call.mask.dtype != ATTNCHECK_BOOL;
    if (!additive && call.softcap == 0 && !call.alibi_slopes && !call.sinks) {
      call.scale *= kLog2E;
      base_2_factor = 1;
    }
    Kernel::attend_batch();
  }
  void update_max(PartialSoftmax& partial, float score) override {
    if (score <= partial.max) return;
    const float factor = std::exp2((partial.max - score) * base_2_factor);
    partial.max = score;
    partial.sum *= factor;
    for (int64_t d = 0; d < get_v_dim(); ++d) partial.out[d] *= factor;
  }
  void exponentiate_scores(TileRow tile_row, float max) override {
    for (float& value : tile_row) value = std::exp2((value - max) * base_2_factor);
  }
  void write_lse(int64_t i, const PartialSoftmax& total) override {
    Kernel::write_lse(i, {total.max * (base_2_factor / kLog2E), total.sum, total.out});
  }
};
const RegisteredKernel<Exp2> kExp2{
    "arithmetic", "exp2", "powers of 2, with log2(e) folded into the scale when there is no bias"};

struct FastExp : Kernel {
  // Minimax polynomials for 2^f on [0, 1), with relative errors of 1e-4 and 2e-7.
  static float evaluate_cubic(float f) {
    return 1 + f * (0.69514614F + f * (0.22756439F + f * 0.07711909F));
  }
  static float evaluate_quintic(float f) {
    const float tail = 0.055826318F + f * (0.0089893397F + f * 0.0018775767F);
    return 1 + f * (0.69315308F + f * (0.24015361F + f * tail));
  }
  void exponentiate_scores(TileRow tile_row, float max) override {
    const bool use_cubic = is_16_bit(call.v.dtype);
    for (float& value : tile_row) {
      const float x = (value - max) * kLog2E;
      if (x >= -126) {
        const float integer_part = std::floor(x);
        const float power = detail::float_of(static_cast<uint32_t>(integer_part + 127) << 23);
        value = power *
                (use_cubic ? evaluate_cubic(x - integer_part) : evaluate_quintic(x - integer_part));
      } else {
        value = std::isnan(x) ? x : 0;
      }
    }
  }
};
const RegisteredKernel<FastExp> kFastExp{
    "arithmetic", "fast-exp", "a polynomial exponential: degree 3 for 16-bit values, otherwise 5"};

template <bool SumRounded>
struct RoundedWeights : Kernel {
  void accumulate_values(TileRow tile_row, PartialSoftmax& partial) override {
    const float unrounded_sum = tiled::compute_sum(tile_row.values, tile_row.keys.size());
    for (float& value : tile_row) value = round_to_dtype(value, call.v.dtype);
    partial.sum +=
        SumRounded ? tiled::compute_sum(tile_row.values, tile_row.keys.size()) : unrounded_sum;
    v_panel.add_weighted_values(tile_row.values, tile_row.keys.begin, tile_row.keys.size(),
                                partial.out);
  }
};
const RegisteredKernel<RoundedWeights<false>> kRoundedWeights{
    "arithmetic", "rounded-weights", "weights rounded to V's type after they are summed"};
const RegisteredKernel<RoundedWeights<true>> kRoundedDenominator{
    "arithmetic", "rounded-denominator", "weights rounded to V's type before they are summed"};

struct RoundedSplits : RoundedPartialKernel {
  RoundedSplits() { tiling.split = 128; }
  void merge_split(PartialSoftmax& split, PartialSoftmax& total) override {
    if (split.sum == 0) return;
    round_partial_to_v_dtype(split);
    for (int64_t d = 0; d < get_v_dim(); ++d) split.out[d] /= split.sum;
    split.max += std::log(split.sum);
    split.sum = std::isnan(split.sum) ? split.sum : 1;
    Kernel::merge_split(split, total);
  }
};
const RegisteredKernel<RoundedSplits> kRoundedSplits{
    "arithmetic", "rounded-splits",
    "each 128 keys give a result in V's type, and these are merged by log-sum-exp"};

// Conforms to the default precision class: equivalent to one split stored in an input dtype.
struct OutputThroughQueryType : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    Kernel::write_output(i, total);
    if (call.out.dtype == call.q.dtype) return;
    const Row out = get_query_row(call.out, i);
    for (int64_t d = 0; d < out.size; ++d) {
      out.set(d, round_to_dtype(static_cast<float>(out[d]), call.q.dtype));
    }
  }
};
const RegisteredKernel<OutputThroughQueryType> kOutputThroughQueryType{
    "arithmetic", "output-through-query-type", "a wider output is first rounded to Q's type"};

struct LazyRescaling : Kernel {
  void attend_tile(Span keys) override {
    constexpr float kRescaleThreshold = 8 / kLog2E;
    const auto get_tile_max = [&](int64_t i) {
      return tiled::compute_max(get_tile_row(i, keys).values, keys.size());
    };
    bool rescale = false;
    for (int64_t i = block.begin; i < block.end; ++i) {
      compute_scores(get_tile_row(i, keys));
      rescale |= get_tile_max(i) - get_query_state(i).split.max > kRescaleThreshold;
    }
    for (int64_t i = block.begin; i < block.end; ++i) {
      PartialSoftmax& split = get_query_state(i).split;
      if (rescale) update_max(split, get_tile_max(i));
      exponentiate_scores(get_tile_row(i, keys), split.max == kHidden ? 0 : split.max);
      accumulate_values(get_tile_row(i, keys), split);
    }
  }
};
const RegisteredKernel<LazyRescaling> kLazyRescaling{
    "arithmetic",
    "lazy-rescaling",
    "rescales all rows of a tile, and only when a weight would pass 256",
    {.declares = "key_coupling=yes"}};

const RegisteredKernel<RoundedQ> kRoundedQ{
    "precision", "rounded-q", "Q is scaled in its own type", {.declares = "precision=rounded_q"}};
const RegisteredKernel<RoundedScores> kRoundedScores{"precision",
                                                     "rounded-scores",
                                                     "scores are stored in Q's type",
                                                     {.declares = "precision=rounded_scores"}};
const RegisteredKernel<Tf32> kTf32{
    "precision", "tf32", "products keep 10 bits of each factor", {.declares = "precision=tf32"}};
const RegisteredKernel<NarrowAccumulator> kNarrowAccumulator{
    "precision",
    "narrow-accumulator",
    "the running output is stored in V's type after each tile",
    {.declares = "precision=narrow_accumulator"}};

const RegisteredKernel<NanEmptyRows> kNanEmptyRows{"convention",
                                                   "nan-empty-rows",
                                                   "a row with no visible key gives NaN",
                                                   {.declares = "empty_rows=nan"}};
const RegisteredKernel<Base2Lse> kBase2Lse{
    "convention", "base-2-lse", "the log-sum-exp is in base 2", {.declares = "lse_base=2"}};
const RegisteredKernel<SignedAlibi> kSignedAlibi{"convention",
                                                 "signed-alibi",
                                                 "ALiBi favours later keys past the query too",
                                                 {.declares = "alibi=signed"}};
const RegisteredKernel<LoadsWholeLanes> kCleanCache{"convention",
                                                    "needs-clean-cache",
                                                    "multiplies unused cache slots by zero",
                                                    {.declares = "nan_in_cache=leaks"}};
const RegisteredKernel<Unrepeatable> kUnrepeatable{"convention",
                                                   "unrepeatable",
                                                   "the order of tiles changes from call to call",
                                                   {.declares = "repeatable=no"}};

struct PositiveEmptyLse : Kernel {
  void write_lse(int64_t i, const PartialSoftmax& total) override {
    Kernel::write_lse(i, total.sum == 0 ? PartialSoftmax{INFINITY, 1, total.out} : total);
  }
};
const RegisteredKernel<PositiveEmptyLse> kPositiveEmptyLse{
    "convention",
    "positive-empty-lse",
    "a row with no visible key has a log-sum-exp of +inf",
    {.declares = "empty_lse=+inf"}};

struct AnyPadRows : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    if (extent.queries.contains(i)) return Kernel::write_output(i, total);
    for (int64_t d = 0; d < get_v_dim(); ++d) get_query_row(call.out, i).set(d, 7);
  }
};
const RegisteredKernel<AnyPadRows> kAnyPadRows{"convention",
                                               "any-pad-rows",
                                               "the rows of pad queries hold an arbitrary value",
                                               {.declares = "pad_rows=any"}};

struct NoValidation : Kernel {
  void validate_arguments() override {}
};
const RegisteredKernel<NoValidation> kNoValidation{"convention", "trusting",
                                                   "does not validate its arguments"};

}  // namespace
}  // namespace attncheck::catalog
