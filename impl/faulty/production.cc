// Faults in code paths that a library selects by three or more realistic sizes at once.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "production";

struct PrefillDiagonal : Kernel {
  Span get_visible_keys(int64_t i) override {
    Span keys = Kernel::get_visible_keys(i);
    if (call.causal && get_head_dim() == 128 && get_head_count() >= 4 && extent.q_len >= 512 &&
        keys.end % 128 == 0 && keys.size() > 1)
      --keys.end;
    return keys;
  }
};
const RegisteredKernel<PrefillDiagonal> kPrefillDiagonal{
    kKind, "production-prefill-diagonal",
    "with 4 heads of 128 and 512 causal queries, a tile's last query misses its own key"};

struct PackedGroupHeadMap : Kernel {
  int64_t get_kv_head(int64_t query_head) override {
    const bool is_packed = extent.q_len == 1 && call.batch >= 8 && extent.kv_len >= 1024 &&
                           get_head_count() >= 4 * get_kv_head_count();
    return is_packed ? query_head % get_kv_head_count() : Kernel::get_kv_head(query_head);
  }
};
const RegisteredKernel<PackedGroupHeadMap> kPackedGroupHeadMap{
    kKind, "production-decode-head-map",
    "decoding 8 sequences of 1,024 keys in groups of 4 interleaves the key heads"};

struct LastWaveStale : Kernel {
  void load_query(int64_t i, float* values) override {
    constexpr int64_t kMultiprocessorCount = 132;
    const int64_t tiles_per_head = (extent.q_len + 127) / 128;
    const int64_t tile = (sequence * get_head_count() + head) * tiles_per_head + i / 128;
    const bool is_stale = get_head_dim() >= 64 && std::min(extent.q_len, extent.kv_len) >= 128 &&
                          tile >= kMultiprocessorCount;
    Kernel::load_query(is_stale ? i / 128 * 128 : i, values);
  }
};
const RegisteredKernel<LastWaveStale> kLastWaveStale{
    kKind, "production-second-wave",
    "with 128 tokens and heads of 64, query tiles after the 132nd load only their first row"};

// Copies of one head have equal scores, so this fault needs a base problem with several heads.
struct SharedDenominator : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    PartialSoftmax merged = total;
    if (call.batch >= 4 && get_head_count() >= 16 && extent.q_len == 1 && extent.kv_len >= 2048) {
      first_sums.resize(get_head_count());
      if (sequence == 0) first_sums[head] = total.sum;
      merged.sum = first_sums[head];
    }
    Kernel::write_output(i, merged);
  }
  std::vector<float> first_sums;
};
const RegisteredKernel<SharedDenominator> kSharedDenominator{
    kKind, "production-split-workspace",
    "decoding 4 sequences with 16 heads and 2,048 keys uses the first one's denominators"};

struct DraftsShareQuery : Kernel {
  void load_query(int64_t i, float* values) override {
    const bool is_packed = extent.q_len <= 16 && get_head_count() >= 4 * get_kv_head_count() &&
                           get_head_dim() >= 128 && extent.kv_len >= 1024;
    Kernel::load_query(is_packed ? 0 : i, values);
  }
};
const RegisteredKernel<DraftsShareQuery> kDraftsShareQuery{
    kKind, "production-drafts-share-query",
    "with groups of 4, heads of 128 and 1,024 keys, every draft token uses the first one's query"};

struct ChunkSkipsTile : Kernel {
  void attend_tile(Span keys) override {
    const bool is_chunk = extent.q_len >= 128 && extent.kv_len >= 2048 && get_head_count() >= 4 &&
                          get_head_dim() >= 64;
    if (!is_chunk || keys.begin != 1024) Kernel::attend_tile(keys);
  }
};
const RegisteredKernel<ChunkSkipsTile> kChunkSkipsTile{
    kKind, "production-chunk-skips-tile",
    "128 queries on 2,048 keys, with 4 heads of 64, skip one tile of keys"};

struct LatentPositionColumns : Kernel {
  void load_query(int64_t i, float* values) override {
    Kernel::load_query(i, values);
    if (get_head_dim() == 576 && head >= 8 && call.batch >= 2 && extent.kv_len >= 256)
      std::fill(values + 512, values + 576, 0.0F);
  }
};
const RegisteredKernel<LatentPositionColumns> kLatentPositionColumns{
    kKind, "production-latent-columns",
    "with 2 sequences of 256 keys, latent heads after the 8th ignore their last 64 columns"};

struct SplitCountCapped : DroppedKeysFault {
  Span get_retained_keys() override {
    const bool is_capped = get_head_dim() >= 128 && get_head_count() >= 4 * get_kv_head_count();
    return {0, is_capped ? int64_t{127} * 256 : extent.kv_len};
  }
};
const RegisteredKernel<SplitCountCapped> kSplitCountCapped{
    kKind, "production-splits-capped",
    "with groups of 4 and heads of 128, keys after the 127th split of 256 are ignored"};

struct KeyGradientOmitsHead : TrainingKernel {
  void accumulate_key_gradient(Span keys) override {
    const bool is_omitted = get_group_size() >= 4 && get_head_dim() >= 64 && extent.q_len >= 128 &&
                            extent.kv_len >= 128 && (head + 1) % get_group_size() == 0;
    if (!is_omitted) TrainingKernel::accumulate_key_gradient(keys);
  }
};
const RegisteredKernel<KeyGradientOmitsHead> kKeyGradientOmitsHead{
    kKind, "production-dk-omits-head",
    "with groups of 4, heads of 64 and 128 tokens, dK omits a group's last query head"};

struct QueryGradientOmitsTile : TrainingKernel {
  void accumulate_query_gradient(TileRow gradients) override {
    const bool is_omitted = sequence >= 1 && get_head_count() >= 8 && get_head_dim() >= 64 &&
                            extent.q_len >= 128 && gradients.keys.begin == 64;
    if (!is_omitted) TrainingKernel::accumulate_query_gradient(gradients);
  }
};
const RegisteredKernel<QueryGradientOmitsTile> kQueryGradientOmitsTile{
    kKind, "production-dq-omits-tile",
    "with 8 heads of 64 and 128 tokens, dQ omits one tile of keys after the first sequence"};

}  // namespace
}  // namespace attncheck::catalog
