// Faults triggered by scores or values of extreme magnitude, or by NaN.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "range";

struct FiniteInfinity : Kernel {
  void update_softmax(TileRow tile_row, PartialSoftmax& partial) override {
    const Span keys = intersect_spans(tile_row.keys, extent.keys);
    if (tiled::compute_max(tile_row.values, tile_row.keys.size()) != kHidden) {
      for (int64_t j = keys.begin; j < keys.end; ++j) {
        if (tile_row[j] == kHidden) tile_row[j] = -5e4F;
      }
    }
    Kernel::update_softmax(tile_row, partial);
  }
};
const RegisteredKernel<FiniteInfinity> kFiniteInfinity{
    kKind, "finite-infinity", "hides a key by giving it a score of -5e4 [from 1x2]"};

struct MaxStartsAtZero : Kernel {
  void reset_partial(PartialSoftmax& partial) override {
    Kernel::reset_partial(partial);
    partial.max = 0;
  }
};
const RegisteredKernel<MaxStartsAtZero> kMaxStartsAtZero{
    kKind, "max-starts-at-zero",
    "the running maximum starts at 0, so very low scores all underflow [from 1x1]"};

struct MaxOfFirstTile : Kernel {
  void update_softmax(TileRow tile_row, PartialSoftmax& partial) override {
    if (partial.max == kHidden) return Kernel::update_softmax(tile_row, partial);
    for (float& value : tile_row) value = std::exp(value - partial.max);
    accumulate_values(tile_row, partial);
  }
};
const RegisteredKernel<MaxOfFirstTile> kMaxOfFirstTile{
    kKind, "max-of-first-tile",
    "keeps the first tile's maximum, so a much higher score overflows [from 1x65]"};

struct HalfProductsOverflow : Kernel {
  void compute_dot_products(TileRow tile_row) override {
    Kernel::compute_dot_products(tile_row);
    if (call.q.dtype != ATTNCHECK_F16) return;
    const auto limit = static_cast<float>(65520 * std::abs(call.scale));
    for (float& value : tile_row) value = std::abs(value) > limit ? value * INFINITY : value;
  }
};
const RegisteredKernel<HalfProductsOverflow> kHalfProductsOverflow{
    kKind, "half-products-overflow",
    "in f16, a dot product past 65,504 becomes infinite before it is scaled [from 1x1]"};

struct HalfSumOverflows : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    for (int64_t d = 0; call.v.dtype == ATTNCHECK_F16 && d < get_v_dim(); ++d) {
      if (std::abs(total.out[d]) >= 65520) total.out[d] *= INFINITY;
    }
    Kernel::write_output(i, total);
  }
};
const RegisteredKernel<HalfSumOverflows> kHalfSumOverflows{
    kKind, "half-sum-overflows",
    "in f16, the weighted sum is stored before it is divided, and overflows [from 1x2]"};

struct ScoresClamped : Kernel {
  void compute_dot_products(TileRow tile_row) override {
    Kernel::compute_dot_products(tile_row);
    for (float& value : tile_row) value = std::clamp(value, -80.F, 80.F);
  }
};
const RegisteredKernel<ScoresClamped> kScoresClamped{
    kKind, "scores-clamped", "clamps scores to +-80 to keep the exponential finite [from 1x1]"};

struct LowTilesSkipped : Kernel {
  void update_softmax(TileRow tile_row, PartialSoftmax& partial) override {
    if (tiled::compute_max(tile_row.values, tile_row.keys.size()) < partial.max - 7) return;
    Kernel::update_softmax(tile_row, partial);
  }
};
const RegisteredKernel<LowTilesSkipped> kLowTilesSkipped{
    kKind, "low-tiles-skipped",
    "skips a tile whose scores are all 7 below the maximum [from 1x65]"};

struct SubnormalsFlushed : Kernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    Kernel::load_panel(tensor, keys, panel);
    if (tensor.dtype != ATTNCHECK_F16) return;
    for (float& value : panel.get_elements()) value = std::abs(value) < 0x1p-14F ? 0 : value;
  }
};
const RegisteredKernel<SubnormalsFlushed> kSubnormalsFlushed{
    kKind, "subnormals-flushed",
    "the conversion from f16 turns subnormal keys and values into 0 [from 1x1]"};

struct NanRowZeroed : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    Kernel::write_output(i, {total.max, total.sum > 0 ? total.sum : 0, total.out});
  }
};
const RegisteredKernel<NanRowZeroed> kNanRowZeroed{
    kKind, "nan-row-zeroed", "the test for an empty row also matches a NaN denominator [from 1x1]"};

struct NanScoreHidden : Kernel {
  void exponentiate_scores(TileRow tile_row, float max) override {
    Kernel::exponentiate_scores(tile_row, max);
    for (float& value : tile_row) value = value > 0 ? value : 0;
  }
};
const RegisteredKernel<NanScoreHidden> kNanScoreHidden{
    kKind, "nan-score-hidden",
    "the exponential turns NaN into 0, so a NaN key is ignored [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
