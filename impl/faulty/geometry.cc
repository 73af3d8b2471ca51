// Faults in the position-based visibility rules: alignment, windows, prefixes and padding.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "geometry";

struct TopLeft : ArgumentFault {
  void corrupt_arguments() override { call.bottom_right = 0; }
};
const RegisteredKernel<TopLeft> kTopLeft{
    kKind, "top-left", "aligns queries top-left when asked for bottom-right [from 1x2]"};

template <int64_t attncheck_call::* Side, int64_t Delta>
struct WindowOffByOne : ArgumentFault {
  void corrupt_arguments() override {
    if (call.*Side >= 0 && call.*Side < INT32_MAX) {
      call.*Side = std::max<int64_t>(0, call.*Side + Delta);
    }
  }
};
using TooWide = WindowOffByOne<&attncheck_call::window_left, 1>;
const RegisteredKernel<TooWide> kWindowTooWide{kKind, "window-too-wide",
                                               "the left window includes one extra key [from 1x2]"};
using TooNarrow = WindowOffByOne<&attncheck_call::window_left, -1>;
const RegisteredKernel<TooNarrow> kWindowTooNarrow{
    kKind, "window-too-narrow", "a window of W has W keys, where the call means W + 1 [from 1x2]"};
using TooFarAhead = WindowOffByOne<&attncheck_call::window_right, 1>;
const RegisteredKernel<TooFarAhead> kWindowTooFarAhead{
    kKind, "window-too-far-ahead", "the right window includes one extra key [from 1x2]"};

struct DiagonalOfPaddedQueries : Kernel {
  int64_t get_position(int64_t i) override {
    return Kernel::get_position(i) - (call.bottom_right ? extent.q_len - extent.queries.end : 0);
  }
};
const RegisteredKernel<DiagonalOfPaddedQueries> kDiagonalOfPaddedQueries{
    kKind, "diagonal-of-padded-queries",
    "bottom-right alignment counts the pad queries [from 2x1]"};

struct NegativeOffsetClamped : Kernel {
  int64_t get_position(int64_t i) override { return std::max(i, Kernel::get_position(i)); }
};
const RegisteredKernel<NegativeOffsetClamped> kNegativeOffsetClamped{
    kKind, "negative-offset-clamped",
    "falls back to top-left when queries outnumber keys [from 2x1]"};

struct ChunkedPrefill512 : Kernel {
  int64_t get_position(int64_t i) override {
    const int64_t cached_key_count = Kernel::get_position(i) - i;
    return i + (extent.q_len > 1 && cached_key_count > 512 ? round_down(cached_key_count, 16)
                                                           : cached_key_count);
  }
};
const RegisteredKernel<ChunkedPrefill512> kChunkedPrefill512{
    kKind, "chunked-prefill-512",
    "several queries after more than 512 cached keys round that count down to 16 [from 2x515]"};

struct WindowSkipsByLastRow : Kernel {
  Span get_block_key_range() override {
    Span keys = Kernel::get_block_key_range();
    const Span last = get_query_state(block.end - 1).visible;
    if (call.window_left >= 0 && !last.empty()) keys.begin = round_down(last.begin, tiling.keys);
    return keys;
  }
};
const RegisteredKernel<WindowSkipsByLastRow> kWindowSkipsByLastRow{
    kKind, "window-skips-by-last-row",
    "skips the tiles behind the window of a block's last query [from 2x65]"};

struct WideWindowUnmasked : Kernel {
  Span get_visible_keys(int64_t i) override {
    Span keys = Kernel::get_visible_keys(i);
    if (call.window_left >= 256 && !keys.empty()) {
      keys.begin = std::max(extent.keys.begin, round_down(keys.begin, tiling.keys));
    }
    return keys;
  }
};
const RegisteredKernel<WideWindowUnmasked> kWideWindowUnmasked{
    kKind, "wide-window-unmasked",
    "a window of 256 or more skips tiles, but does not mask within its first [from 1x258]"};

struct PrefixCountsPads : Kernel {
  Extent compute_extent() override {
    Extent result = Kernel::compute_extent();
    result.prefix_end = call.prefix;
    return result;
  }
};
const RegisteredKernel<PrefixCountsPads> kPrefixCountsPads{
    kKind, "prefix-counts-pads", "the prefix is counted in slots, pads among them [from 1x2]"};

struct PrefixTilesSkipped : Kernel {
  Span get_block_key_range() override {
    const Span keys = Kernel::get_block_key_range();
    if (!call.causal) return keys;
    return intersect_spans(keys, {0, std::max<int64_t>(1, get_position(block.end - 1) + 1)});
  }
};
const RegisteredKernel<PrefixTilesSkipped> kPrefixTilesSkipped{
    kKind, "prefix-tiles-skipped",
    "skips tiles above the diagonal even within the prefix [from 1x65]"};

struct PadQueriesAttend : Kernel {
  Extent compute_extent() override {
    Extent result = Kernel::compute_extent();
    result.queries.begin = 0;
    return result;
  }
};
const RegisteredKernel<PadQueriesAttend> kPadQueriesAttend{
    kKind, "pad-queries-attend", "left pads among the queries attend like real ones [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
