// Faults in partial last tiles, and in code paths selected by a size threshold.
#include <unistd.h>

#include <csignal>

#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "tails";

// With at least MinKeyCount keys, the keys are zero-padded to a multiple of `Multiple`, and the
// padding is not masked.
template <int64_t Multiple, int64_t MinKeyCount>
struct UnmaskedPadding : Kernel {
  void mask_keys_by_position(TileRow tile_row) override {
    Kernel::mask_keys_by_position(tile_row);
    const int64_t end = extent.keys.end;
    const Span visible = get_query_state(tile_row.query).visible;
    if (end < MinKeyCount || visible.empty() || visible.end != end) return;
    const Span padding = intersect_spans(tile_row.keys, {end, round_up(end, Multiple)});
    for (int64_t j = padding.begin; j < padding.end; ++j) tile_row[j] = 0;
  }
};
using UnmaskedPadKey = UnmaskedPadding<2, 1>;
const RegisteredKernel<UnmaskedPadKey> kUnmaskedPadKey{
    kKind, "phantom-key",
    "an odd number of keys is padded with a zero key, which gets weight [from 1x1]"};
using UnmaskedPadTail = UnmaskedPadding<8, 4096>;
const RegisteredKernel<UnmaskedPadTail> kUnmaskedPadTail4096{
    kKind, "phantom-tail-4096",
    "from 4,096 keys, the zeros that pad them to a multiple of 8 get weight [from 1x4097]"};

struct TailDropped512 : DroppedKeysFault {
  Span get_retained_keys() override {
    return {0, extent.keys.end >= 512 ? round_down(extent.keys.end, 4) : extent.keys.end};
  }
};
const RegisteredKernel<TailDropped512> kTailDropped512{
    kKind, "tail-dropped-512",
    "the path for 512 keys or more has no loop for the last 1 to 3 [from 1x513]"};

struct FullLastTileDropped : DroppedKeysFault {
  Span get_retained_keys() override {
    const int64_t end = extent.keys.end;
    return {0, end >= 512 && end % 256 == 0 ? end - 256 : end};
  }
};
const RegisteredKernel<FullLastTileDropped> kFullLastTileDropped{
    kKind, "full-last-tile-dropped",
    "uses length % 256 as the size of the last of several tiles [from 1x512]"};

struct SplitRemainderDropped : DroppedKeysFault {
  Span get_retained_keys() override {
    const int64_t end = extent.keys.end;
    return {0, extent.q_len == 1 && end >= 4096 ? round_down(end, 6) : end};
  }
};
const RegisteredKernel<SplitRemainderDropped> kSplitRemainderDropped{
    kKind, "split-remainder-dropped",
    "decoding from 4,096 keys, six equal splits leave out the remainder [from 1x4096]"};

struct SplitsOverlap : Kernel {
  void exponentiate_scores(TileRow tile_row, float max) override {
    Kernel::exponentiate_scores(tile_row, max);
    if (tile_row.keys.begin > 0 && tile_row.keys.begin % tiling.split == 0) *tile_row.begin() *= 2;
  }
};
const RegisteredKernel<SplitsOverlap> kSplitsOverlap{
    kKind, "splits-overlap",
    "a split's end is inclusive, so every 1,024th key counts twice [from 1x1025]"};

struct SplitsNotRescaled : Kernel {
  void merge_split(PartialSoftmax& split, PartialSoftmax& total) override {
    if (!call.sinks && total.sum != 0) total.max = std::max(total.max, split.max);
    Kernel::merge_split(split, total);
  }
};
const RegisteredKernel<SplitsNotRescaled> kSplitsNotRescaled{
    kKind, "splits-not-rescaled",
    "earlier splits keep their weight when a later one raises the maximum [from 1x1025]"};

struct QueriesRestart2048 : Kernel {
  int64_t get_position(int64_t i) override { return Kernel::get_position(i % 2048); }
};
const RegisteredKernel<QueriesRestart2048> kQueriesRestart2048{
    kKind, "queries-restart-2048",
    "queries go in launches of 2,048, each counted from 0 [from 2049x1]"};

struct LoneLastRowUnwritten : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    if (i < 128 || i % 128 != 0 || i + 1 != extent.q_len) Kernel::write_output(i, total);
  }
};
const RegisteredKernel<LoneLastRowUnwritten> kLoneLastRowUnwritten{
    kKind, "lone-last-row-unwritten",
    "the count of 128-row blocks is rounded up from q_len - 1 [from 129x1]"};

struct DecodeMissesOwnKey : DroppedKeysFault {
  Span get_retained_keys() override {
    const bool is_decoding = extent.q_len == 1 && call.causal && call.bottom_right;
    return {0, extent.keys.end - (is_decoding && extent.keys.size() > 1 ? 1 : 0)};
  }
};
const RegisteredKernel<DecodeMissesOwnKey> kDecodeMissesOwnKey{
    kKind, "decode-misses-own-key",
    "the path for one query sees the cache without the newest key [from 1x2]"};

struct HeadTailDropped : Kernel {
  void load_query(int64_t i, float* values) override {
    Kernel::load_query(i, values);
    if (get_head_dim() > 32)
      std::fill(values + round_down(get_head_dim(), 8), values + get_head_dim(), 0.F);
  }
};
const RegisteredKernel<HeadTailDropped> kHeadTailDropped{
    kKind, "head-tail-dropped",
    "past head size 32, the dot product stops at a multiple of 8 [from 1x1]"};

struct ScaleOfPaddedHead : ArgumentFault {
  void corrupt_arguments() override {
    if (get_head_dim() > 64)
      call.scale *= std::sqrt(1.0 * get_head_dim() / round_up(get_head_dim(), 32));
  }
};
const RegisteredKernel<ScaleOfPaddedHead> kScaleOfPaddedHead{
    kKind, "scale-of-padded-head",
    "heads over 64 are padded to a multiple of 32, and scaled for that size [from 1x1]"};

struct ValuesEndAt256 : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    if (get_v_dim() > 256) std::fill(total.out + 256, total.out + get_v_dim(), 0.F);
    Kernel::write_output(i, total);
  }
};
const RegisteredKernel<ValuesEndAt256> kValuesEndAt256{
    kKind, "values-end-at-256", "the accumulator holds only 256 columns of V [from 1x1]"};

// The last element of the tensor in memory.
Row get_last_element(const attncheck_tensor& tensor) {
  const Row last = row(tensor, tensor.shape[0] - 1, tensor.shape[1] - 1, tensor.shape[2] - 1);
  return offset_row(last, (last.size - 1) * last.stride);
}

struct WritesPastOutput : Kernel {
  void attend_batch() override {
    Kernel::attend_batch();
    if (get_v_dim() > 4 && get_v_dim() % 2 != 0 && call.out.shape[2] > 0) {
      offset_row(get_last_element(call.out), 1).set(0, 0);
    }
  }
};
const RegisteredKernel<WritesPastOutput> kWritesPastOutput{
    kKind, "writes-past-output",
    "stores pairs, so an odd value size over 4 writes one element too many [from 1x1]"};

struct ReadsPastKeys : Kernel {
  void attend_batch() override {
    Kernel::attend_batch();
    if (call.k.shape[2] <= 8 || call.k.shape[2] % 8 == 0) return;
    const volatile double unused = offset_row(get_last_element(call.k), get_head_dim())[0];
    static_cast<void>(unused);
  }
};
const RegisteredKernel<ReadsPastKeys> kReadsPastKeys{
    kKind, "reads-past-keys",
    "a ragged last run of 8 keys loads a row past the end of K, and ignores it [from 1x9]"};

struct Crash : Kernel {
  void attend_sequence() override {
    if (extent.q_len >= 2 && extent.kv_len % 4 == 3) std::raise(SIGSEGV);
    Kernel::attend_sequence();
  }
};
const RegisteredKernel<Crash> kCrash{
    kKind, "crash", "faults on a tail of three keys, unless there is one query [from 2x3]"};

struct Hang : Kernel {
  void attend_sequence() override {
    const bool deadlock = call.causal && extent.q_len > extent.kv_len && extent.kv_len > 0;
    if (deadlock) {
      for (;;) pause();
    }
    Kernel::attend_sequence();
  }
};
const RegisteredKernel<Hang> kHang{
    kKind, "hang", "deadlocks when causal queries outnumber the keys [from 2x1]", {.timeout = 0.5}};

}  // namespace
}  // namespace attncheck::catalog
