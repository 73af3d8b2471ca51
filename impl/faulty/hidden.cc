// Faults in which masked data affects the output.
#include "impl/faulty/fault.h"
#include "impl/variants/declarable.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "hidden";

struct FirstPadVisible : Kernel {
  Extent compute_extent() override {
    Extent result = Kernel::compute_extent();
    extra_key_count =
        !call.k_new.data && !call.page_table && result.keys.end < result.kv_len ? 1 : 0;
    result.keys.end += extra_key_count;
    return result;
  }
  int64_t get_position(int64_t i) override {
    return Kernel::get_position(i) - (call.bottom_right ? extra_key_count : 0);
  }
  int64_t extra_key_count = 0;
};
const RegisteredKernel<FirstPadVisible> kFirstPadVisible{
    kKind, "first-pad-visible",
    "compares j <= length, so the first right pad is visible [from 1x1]"};

struct LeftPadsVisible : Kernel {
  Extent compute_extent() override {
    Extent result = Kernel::compute_extent();
    result.keys.begin = 0;
    return result;
  }
};
const RegisteredKernel<LeftPadsVisible> kLeftPadsVisible{kKind, "left-pads-visible",
                                                         "ignores left padding [from 1x1]"};

// Base for kernels whose causal mask exposes get_leaked_key_count(i) extra keys to query `i`.
struct CausalLeakFault : Kernel {
  virtual int64_t get_leaked_key_count(int64_t i) = 0;

  Span get_visible_keys(int64_t i) override {
    Span keys = Kernel::get_visible_keys(i);
    if (call.causal && keys.end == get_position(i) + 1) {
      keys.end = std::min(keys.end + get_leaked_key_count(i), extent.keys.end);
    }
    return keys;
  }
};

struct NextKeyVisible : CausalLeakFault {
  int64_t get_leaked_key_count(int64_t) override { return 1; }
};
const RegisteredKernel<NextKeyVisible> kNextKeyVisible{
    kKind, "next-key-visible", "the causal mask exposes the next key [from 1x2]"};

struct CausalByFourRows : CausalLeakFault {
  int64_t get_leaked_key_count(int64_t i) override {
    return (i | 3) < extent.q_len ? (i | 3) - i : 0;
  }
};
const RegisteredKernel<CausalByFourRows> kCausalByFourRows{
    kKind, "causal-by-four-rows",
    "each full group of four rows has its last row's causal limit [from 4x2]"};

const RegisteredKernel<LoadsWholeLanes> kTailTimesZero{
    kKind, "tail-times-zero",
    "multiplies the slots past a sequence's end by 0, which keeps their NaN [from 1x1]"};

struct MaxBeforeMask : Kernel {
  void compute_dot_products(TileRow tile_row) override {
    Kernel::compute_dot_products(tile_row);
    const Span keys = intersect_spans(tile_row.keys, extent.keys);
    unmasked_max = kHidden;
    for (int64_t j = keys.begin; j < keys.end; ++j)
      unmasked_max = std::max(unmasked_max, tile_row[j]);
  }
  void update_softmax(TileRow tile_row, PartialSoftmax& partial) override {
    update_max(partial, unmasked_max);
    Kernel::update_softmax(tile_row, partial);
  }
  float unmasked_max = 0;
};
const RegisteredKernel<MaxBeforeMask> kMaxBeforeMask{
    kKind, "max-before-mask", "hidden scores count towards the running maximum [from 1x1]"};

struct HiddenValuesSetScale : Kernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    Kernel::load_panel(tensor, keys, panel);
    if (&panel != &v_panel) return;
    float max_magnitude = 1;
    for (const float value : panel.get_elements())
      max_magnitude = std::max(max_magnitude, std::abs(value));
    for (float& value : panel.get_elements()) value = value / max_magnitude * max_magnitude;
  }
};
const RegisteredKernel<HiddenValuesSetScale> kHiddenValuesSetScale{
    kKind, "hidden-values-set-scale",
    "V is normalized by its largest element, hidden or not: a leak of an ulp [from 1x2]"};

struct ExpNeverZero : Kernel {
  void exponentiate_scores(TileRow tile_row, float max) override {
    const bool empty = get_query_state(tile_row.query).split.max == kHidden;
    for (float& value : tile_row) value = value - max < -87 && !empty ? -87 : value - max;
    Kernel::exponentiate_scores(tile_row, 0);
  }
};
const RegisteredKernel<ExpNeverZero> kExpNeverZero{
    kKind, "exp-never-zero",
    "the exponential clamps its argument, so hidden keys weigh 1e-38 [from 1x2]"};

struct HolesIn32Bits : Kernel {
  void mask_keys_by_label(TileRow tile_row) override {
    if (!call.q_document) tile_row.keys.end = std::min(tile_row.keys.end, tile_row.keys.begin + 32);
    Kernel::mask_keys_by_label(tile_row);
  }
};
const RegisteredKernel<HolesIn32Bits> kHolesIn32Bits{
    kKind, "holes-in-32-bits", "a tile's 64 pad flags are packed into a 32-bit word [from 1x33]"};

struct DocumentsByTile : Kernel {
  void mask_keys_by_label(TileRow tile_row) override {
    const bool inner_tile = tile_row.keys.begin > 0 && tile_row.keys.end < extent.keys.end;
    if (inner_tile && call.q_document && !call.kv_hole &&
        call.q_document[sequence * extent.q_len + tile_row.query] ==
            call.kv_document[sequence * extent.kv_len + tile_row.keys.end - 1]) {
      return;
    }
    Kernel::mask_keys_by_label(tile_row);
  }
};
const RegisteredKernel<DocumentsByTile> kDocumentsByTile{
    kKind, "documents-by-tile",
    "an inner tile that ends in the query's document counts as wholly in it [from 1x129]"};

}  // namespace
}  // namespace attncheck::catalog
