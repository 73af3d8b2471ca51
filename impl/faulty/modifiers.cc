// Faults with softcap, ALiBi, sinks and chunks.
#include "impl/faulty/fault.h"
#include "impl/variants/declarable.h"

namespace attncheck::catalog {
namespace {

struct SoftcapAfterMask : Kernel {
  void apply_softcap(TileRow tile_row) override {
    if (!call.mask.data) Kernel::apply_softcap(tile_row);
  }
  void apply_mask(TileRow tile_row) override {
    Kernel::apply_mask(tile_row);
    if (call.softcap != 0) Kernel::apply_softcap(tile_row);
  }
};
const RegisteredKernel<SoftcapAfterMask> kSoftcapAfterMask{
    "softcap", "softcap-after-mask", "caps after the mask, which makes -inf finite [from 1x1]"};

struct SoftcapBeforeScale : ArgumentFault {
  void corrupt_arguments() override {
    if (call.scale != 0) call.softcap *= std::abs(call.scale);
  }
};
const RegisteredKernel<SoftcapBeforeScale> kSoftcapBeforeScale{
    "softcap", "softcap-before-scale", "caps the dot product, and then scales it [from 1x1]"};

struct SoftcapTanhOverflows : Kernel {
  void apply_softcap(TileRow tile_row) override {
    const auto limit = static_cast<float>(call.softcap);
    for (float& value : tile_row) value = std::isinf(std::exp(2 * value / limit)) ? NAN : value;
    Kernel::apply_softcap(tile_row);
  }
};
const RegisteredKernel<SoftcapTanhOverflows> kSoftcapTanhOverflows{
    "softcap", "softcap-tanh-overflows",
    "tanh is a ratio of exponentials, which is NaN for scores of 44 * softcap or more [from 1x1]"};

struct SoftcapLostInPagedDecode : ArgumentFault {
  void corrupt_arguments() override {
    if (call.page_table && call.q.shape[2] == 1) call.softcap = 0;
  }
};
const RegisteredKernel<SoftcapLostInPagedDecode> kSoftcapLostInPagedDecode{
    "softcap", "softcap-lost-in-paged-decode",
    "the path for one query over pages has no softcap [from 1x1]"};

struct SoftcapAfterAlibi : Kernel {
  void apply_softcap(TileRow tile_row) override {
    if (!call.alibi_slopes) Kernel::apply_softcap(tile_row);
  }
  void add_alibi(TileRow tile_row) override {
    Kernel::add_alibi(tile_row);
    if (call.softcap != 0) Kernel::apply_softcap(tile_row);
  }
};
const RegisteredKernel<SoftcapAfterAlibi> kSoftcapAfterAlibi{
    "softcap", "softcap-after-alibi", "caps the ALiBi bias with the score [from 1x2]"};

const RegisteredKernel<SignedAlibi> kAlibiSigned{
    "alibi", "alibi-signed",
    "the distance has a sign, so later keys get a positive bias [from 1x2]"};

struct AlibiByKeyHead : Kernel {
  void add_alibi(TileRow tile_row) override {
    const int64_t query_head = head;
    head = kv_head;
    Kernel::add_alibi(tile_row);
    head = query_head;
  }
};
const RegisteredKernel<AlibiByKeyHead> kAlibiByKeyHead{
    "alibi", "alibi-by-key-head", "takes the slope of the key head [from 1x2]"};

struct AlibiTopLeft : Kernel {
  void add_alibi(TileRow tile_row) override {
    const int32_t saved_bottom_right = call.bottom_right;
    call.bottom_right = 0;
    Kernel::add_alibi(tile_row);
    call.bottom_right = saved_bottom_right;
  }
};
const RegisteredKernel<AlibiTopLeft> kAlibiTopLeft{
    "alibi", "alibi-top-left",
    "measures distance from the query's index, not its position [from 1x2]"};

struct AlibiRoundedPositions : Kernel {
  void add_alibi(TileRow tile_row) override {
    const auto round_position = [&](int64_t j) {
      return round_to_dtype(static_cast<float>(j), call.q.dtype);
    };
    const float query_position = round_position(get_position(tile_row.query));
    for (int64_t j = tile_row.keys.begin; j < tile_row.keys.end; ++j) {
      tile_row[j] -= call.alibi_slopes[head] * std::abs(query_position - round_position(j));
    }
  }
};
const RegisteredKernel<AlibiRoundedPositions> kAlibiRoundedPositions{
    "alibi", "alibi-rounded-positions",
    "positions are in Q's type, and bf16 is exact only to 256 [from 1x258]"};

struct SinkInEverySplit : Kernel {
  void attend_split(Span keys) override {
    for (int64_t i = block.begin; call.sinks && keys.begin >= tiling.split && i < block.end; ++i) {
      add_sink(get_query_state(i).split);
    }
    Kernel::attend_split(keys);
  }
};
const RegisteredKernel<SinkInEverySplit> kSinkInEverySplit{
    "sinks", "sink-in-every-split", "each split of 1,024 keys adds the sink again [from 1x1025]"};

struct SinkScaled : Kernel {
  void add_sink(PartialSoftmax& total) override {
    Kernel::add_sink(total);
    if (total.sum != 0) total.max *= static_cast<float>(call.scale);
  }
};
const RegisteredKernel<SinkScaled> kSinkScaled{"sinks", "sink-scaled",
                                               "scales the sink like a score [from 1x1]"};

struct SinkCapped : Kernel {
  void add_sink(PartialSoftmax& total) override {
    Kernel::add_sink(total);
    if (total.sum != 0 && call.softcap != 0) apply_softcap({block.begin, {0, 1}, &total.max});
  }
};
const RegisteredKernel<SinkCapped> kSinkCapped{"sinks", "sink-capped",
                                               "applies the softcap to the sink [from 1x1]"};

struct ChunkIgnoresLeftPads : Kernel {
  Span get_visible_keys(int64_t i) override {
    const Span real_keys = extent.keys;
    if (call.chunk > 0) extent.keys.begin = 0;
    const Span keys = Kernel::get_visible_keys(i);
    extent.keys = real_keys;
    return intersect_spans(keys, real_keys);
  }
};
const RegisteredKernel<ChunkIgnoresLeftPads> kChunkIgnoresLeftPads{
    "chunk", "chunk-ignores-left-pads", "counts chunks from slot 0 [from 1x2]"};

struct ChunkAsWindowInDecode : ArgumentFault {
  void corrupt_arguments() override {
    if (call.chunk == 0 || call.q.shape[2] != 1 || !call.causal || call.window_left >= 0) return;
    call.window_left = call.chunk - 1;
    call.chunk = 0;
  }
};
const RegisteredKernel<ChunkAsWindowInDecode> kChunkAsWindowInDecode{
    "chunk", "chunk-as-window-in-decode",
    "with one causal query, a chunk becomes a sliding window [from 1x3]"};

}  // namespace
}  // namespace attncheck::catalog
