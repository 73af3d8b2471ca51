// Reductions in precision that the kernel does not declare.
#include "impl/faulty/fault.h"
#include "impl/variants/declarable.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "range";

const RegisteredKernel<RoundedQ> kUndeclaredRoundedQ{
    kKind, "undeclared-rounded-q", "Q is scaled in its own 16-bit type [from 1x1]"};
const RegisteredKernel<RoundedScores> kUndeclaredRoundedScores{
    kKind, "undeclared-rounded-scores", "scores are stored in Q's 16-bit type [from 1x1]"};
const RegisteredKernel<Tf32> kUndeclaredTf32{
    kKind, "undeclared-tf32", "float32 products keep 10 bits of each factor [from 1x1]"};
const RegisteredKernel<NarrowAccumulator> kNarrowAccumulator{
    kKind, "narrow-accumulator",
    "the running output is stored in V's 16-bit type after each 32 keys"};
const RegisteredKernel<Kernel> kDoubleInFloat{kKind,
                                              "double-in-float",
                                              "computes float64 attention in float32 [from 1x1]",
                                              {.supports = nullptr}};

struct NarrowDenominator : Kernel {
  NarrowDenominator() { tiling.split = 1 << 30; }
  void accumulate_values(TileRow tile_row, PartialSoftmax& partial) override {
    Kernel::accumulate_values(tile_row, partial);
    partial.sum = round_to_dtype(partial.sum, call.v.dtype);
  }
};
const RegisteredKernel<NarrowDenominator> kNarrowDenominator{
    kKind, "narrow-denominator", "the denominator is stored in V's 16-bit type after each tile"};

struct TruncatedOutput : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    if (call.out.dtype != ATTNCHECK_BF16 || total.sum == 0) return Kernel::write_output(i, total);
    for (int64_t d = 0; d < get_v_dim(); ++d) {
      total.out[d] = detail::float_of(detail::bits_of(total.out[d] / total.sum) & 0xffff0000);
    }
    Kernel::write_output(i, {total.max, 1, total.out});
  }
};
const RegisteredKernel<TruncatedOutput> kTruncatedOutput{
    kKind, "truncated-output", "converts to bf16 by dropping bits, without rounding"};

struct CoarseExp : Kernel {
  void exponentiate_scores(TileRow tile_row, float max) override {
    for (float& value : tile_row) {
      const float x = (value - max) * 1.44269504F;
      if (std::isnan(x)) continue;
      value = x < -126 ? 0 : detail::float_of(static_cast<uint32_t>((x + 127) * 0x1p23F));
    }
  }
};
const RegisteredKernel<CoarseExp> kCoarseExp{
    kKind, "coarse-exp",
    "the exponential is linear between powers of 2, and up to 6% too high [from 1x1]"};

struct EpsilonInDenominator : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    Kernel::write_output(i, {total.max, total.sum + 1e-5F, total.out});
  }
};
const RegisteredKernel<EpsilonInDenominator> kEpsilonInDenominator{
    kKind, "epsilon-in-denominator",
    "guards against empty rows by adding 1e-5 to the denominator [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
