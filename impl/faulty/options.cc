// Faults with individual options, their boundary values, and combinations of options.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "options";

struct MaskIgnored : ArgumentFault {
  void corrupt_arguments() override { call.mask.data = nullptr; }
};
const RegisteredKernel<MaskIgnored> kMaskIgnored{kKind, "mask-ignored",
                                                 "ignores the mask tensor [from 1x1]"};

struct MaskInverted : Kernel {
  void apply_mask(TileRow tile_row) override {
    if (has_additive_mask(call)) return Kernel::apply_mask(tile_row);
    const Row mask = get_mask_row(tile_row.query);
    for (int64_t j = tile_row.keys.begin; j < std::min(tile_row.keys.end, extent.keys.end); ++j) {
      if (mask[j] != 0) tile_row[j] = kHidden;
    }
  }
};
const RegisteredKernel<MaskInverted> kMaskInverted{
    kKind, "mask-inverted", "treats true in a boolean mask as hidden [from 1x1]"};

struct MaskDropsCausal : ArgumentFault {
  void corrupt_arguments() override { call.causal = call.causal && !call.mask.data; }
};
const RegisteredKernel<MaskDropsCausal> kMaskDropsCausal{
    kKind, "mask-drops-causal", "ignores the causal flag if a mask is given [from 1x2]"};

struct MaskIsScaled : Kernel {
  void apply_mask(TileRow tile_row) override {
    if (!has_additive_mask(call) || call.scale <= 0) return Kernel::apply_mask(tile_row);
    const auto scale = static_cast<float>(call.scale);
    for (float& value : tile_row) value /= scale;
    Kernel::apply_mask(tile_row);
    for (float& value : tile_row) value *= scale;
  }
};
const RegisteredKernel<MaskIsScaled> kMaskIsScaled{
    kKind, "mask-is-scaled", "adds the mask before it scales the scores [from 1x1]"};

struct HeadsInterleaved : Kernel {
  int64_t get_kv_head(int64_t query_head) override { return query_head % get_kv_head_count(); }
};
const RegisteredKernel<HeadsInterleaved> kHeadsInterleaved{
    kKind, "heads-interleaved", "query head h uses key head h % kv_heads [from 1x1]"};

struct GroupByShift : Kernel {
  int64_t get_kv_head(int64_t query_head) override {
    return std::min(query_head >> std::ilogb(get_head_count() / get_kv_head_count()),
                    get_kv_head_count() - 1);
  }
};
const RegisteredKernel<GroupByShift> kGroupByShift{
    kKind, "group-by-shift",
    "divides by the group size with a shift, which needs a power of two [from 1x1]"};

struct GroupedDecodeSharesMask : Kernel {
  Row get_mask_row(int64_t i) override {
    const int64_t first = round_down(head, get_head_count() / get_kv_head_count());
    return row(call.mask, sequence, extent.q_len == 1 ? first : head, i);
  }
};
const RegisteredKernel<GroupedDecodeSharesMask> kGroupedDecodeSharesMask{
    kKind, "grouped-decode-shares-mask",
    "with one query, the heads of a group all use the first one's mask [from 1x1]"};

struct ScaleMissing : ArgumentFault {
  void corrupt_arguments() override { call.scale = 1; }
};
const RegisteredKernel<ScaleMissing> kScaleMissing{kKind, "scale-missing",
                                                   "never scales the scores [from 1x1]"};

struct ZeroScaleMeansDefault : ArgumentFault {
  void corrupt_arguments() override {
    if (call.scale == 0) call.scale = 1 / std::sqrt(get_head_dim());
  }
};
const RegisteredKernel<ZeroScaleMeansDefault> kZeroScaleMeansDefault{
    kKind, "zero-scale-means-default", "treats a scale of 0 as unset [from 1x1]"};

struct ScaleSignLost : ArgumentFault {
  void corrupt_arguments() override { call.scale = std::abs(call.scale); }
};
const RegisteredKernel<ScaleSignLost> kScaleSignLost{
    kKind, "scale-sign-lost", "multiplies Q and K each by sqrt(abs(scale)) [from 1x1]"};

struct ZeroWindowUnbounded : ArgumentFault {
  void corrupt_arguments() override {
    if (call.window_left == 0) call.window_left = -1;
  }
};
const RegisteredKernel<ZeroWindowUnbounded> kZeroWindowUnbounded{
    kKind, "zero-window-unbounded", "treats a window of 0 as unbounded [from 1x2]"};

struct WindowOverridesCausal : ArgumentFault {
  void corrupt_arguments() override { call.causal = call.causal && call.window_right < 0; }
};
const RegisteredKernel<WindowOverridesCausal> kWindowOverridesCausal{
    kKind, "window-overrides-causal", "a right window replaces the causal rule [from 1x2]"};

struct WindowDroppedByQueries : ArgumentFault {
  void corrupt_arguments() override {
    if (call.window_left >= call.q.shape[2]) call.window_left = -1;
  }
};
const RegisteredKernel<WindowDroppedByQueries> kWindowDroppedByQueries{
    kKind, "window-dropped-by-queries",
    "drops a window that is as long as the queries, whatever the keys [from 1x3]"};

struct ThreadsDropRemainder : DroppedKeysFault {
  Span get_retained_keys() override {
    const int64_t partitioned_key_count = round_down(extent.keys.end, std::max(call.threads, 1));
    return extent.q_len == 1 && extent.keys.end >= 128 ? Span{0, partitioned_key_count}
                                                       : extent.keys;
  }
};
const RegisteredKernel<ThreadsDropRemainder> kThreadsDropRemainder{
    kKind, "threads-drop-remainder",
    "decoding from 128 keys, the remainder of kv_len / threads is dropped [from 1x128]"};

}  // namespace
}  // namespace attncheck::catalog
