// Faults of kernels that apply rotary embeddings or index their cache.
#include "impl/faulty/fault.h"
#include "impl/variants/serving_catalog.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "rotary";

struct RotaryAlwaysInterleaved : ServingKernel {
  std::pair<int64_t, int64_t> get_pair_columns(int64_t pair) override {
    return {2 * pair, 2 * pair + 1};
  }
};
const RegisteredServingKernel<RotaryAlwaysInterleaved> kRotaryAlwaysInterleaved{
    kKind, "rotary-always-interleaved", "pairs adjacent columns in both styles"};

struct QueryRotaryAlwaysHalf : ServingKernel {
  void load_query(int64_t i, float* values) override {
    const int32_t style = call.rotary;
    if (style) call.rotary = ATTNCHECK_ROTARY_HALF;
    ServingKernel::load_query(i, values);
    call.rotary = style;
  }
};
const RegisteredServingKernel<QueryRotaryAlwaysHalf> kQueryRotaryAlwaysHalf{
    kKind, "query-rotary-always-half", "pairs the two halves of a query in both styles"};

struct RotaryHalvesOfWholeHead : ServingKernel {
  std::pair<int64_t, int64_t> get_pair_columns(int64_t pair) override {
    if (call.rotary == ATTNCHECK_ROTARY_HALF) return {pair, pair + get_head_dim() / 2};
    return ServingKernel::get_pair_columns(pair);
  }
};
const RegisteredServingKernel<RotaryHalvesOfWholeHead> kRotaryHalvesOfWholeHead{
    kKind, "rotary-halves-of-whole-head",
    "pairs columns half of a head apart, even for a partial width"};

struct RotarySignFlipped : ServingKernel {
  void rotate_pair(float cosine, float sine, float& x, float& y) override {
    ServingKernel::rotate_pair(cosine, -sine, x, y);
  }
};
const RegisteredServingKernel<RotarySignFlipped> kRotarySignFlipped{
    kKind, "rotary-sign-flipped", "rotates in the opposite direction"};

struct RotaryTablesInBfloat16 : ServingKernel {
  void rotate_pair(float cosine, float sine, float& x, float& y) override {
    ServingKernel::rotate_pair(round_to_dtype(cosine, ATTNCHECK_BF16),
                               round_to_dtype(sine, ATTNCHECK_BF16), x, y);
  }
};
const RegisteredServingKernel<RotaryTablesInBfloat16> kRotaryTablesInBfloat16{
    kKind, "rotary-tables-in-bfloat16", "rounds the cosines and sines to bfloat16"};

struct RotaryIgnoresCacheLength : ServingKernel {
  int64_t get_query_table_row(int64_t i) override {
    return ServingKernel::get_query_table_row(i) - get_first_new_slot();
  }
  int64_t get_key_table_row(int64_t i) override { return i; }
};
const RegisteredServingKernel<RotaryIgnoresCacheLength> kRotaryIgnoresCacheLength{
    kKind, "rotary-ignores-cache-length", "rotates the new tokens at positions from 0"};

struct RotarySubtractsLeftPads : ServingKernel {
  int64_t get_query_table_row(int64_t i) override {
    return ServingKernel::get_query_table_row(i) - extent.keys.begin;
  }
};
const RegisteredServingKernel<RotarySubtractsLeftPads> kRotarySubtractsLeftPads{
    kKind, "rotary-subtracts-left-pads",
    "counts a query's rotary position from the end of the left pads"};

struct RotaryIgnoresWindow : ServingKernel {
  int64_t get_query_table_row(int64_t i) override {
    return get_first_new_slot() + (call.causal ? i : 0);
  }
};
const RegisteredServingKernel<RotaryIgnoresWindow> kRotaryIgnoresWindow{
    kKind, "rotary-ignores-window",
    "rotates all queries at one position in a call with a window and no causal rule"};

struct RotaryPositionInTile : ServingKernel {
  int64_t get_query_table_row(int64_t i) override {
    return ServingKernel::get_query_table_row(i % tiling.queries);
  }
};
const RegisteredServingKernel<RotaryPositionInTile> kRotaryPositionInTile{
    kKind, "rotary-position-in-tile", "rotates a query at its index within its tile"};

struct UnrotatedKeyStored : ServingKernel {
  void attend_sequence() override {
    ServingKernel::attend_sequence();
    for (kv_head = 0; call.rotary && kv_head < get_kv_head_count(); ++kv_head) {
      // NOLINTNEXTLINE(bugprone-parent-virtual-call): skipping the rotation is the fault.
      Kernel::append_to_cache(call.k_new, call.k);
    }
  }
};
const RegisteredServingKernel<UnrotatedKeyStored> kUnrotatedKeyStored{
    kKind, "unrotated-key-stored",
    "attends to the rotated keys, and leaves the unrotated ones in the cache"};

struct CacheIndexIgnored : ServingKernel {
  void attend_batch() override {
    call.cache_batch_idx = nullptr;
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<CacheIndexIgnored> kCacheIndexIgnored{
    kKind, "cache-index-ignored", "reads and writes the cache at the sequence's own index"};

struct AppendIgnoresCacheIndex : ServingKernel {
  void append_to_cache(const attncheck_tensor& rows, const attncheck_tensor& cache) override {
    const int32_t* indices = std::exchange(call.cache_batch_idx, nullptr);
    ServingKernel::append_to_cache(rows, cache);
    call.cache_batch_idx = indices;
  }
};
const RegisteredServingKernel<AppendIgnoresCacheIndex> kAppendIgnoresCacheIndex{
    kKind, "append-ignores-cache-index", "stores new rows at the sequence's own index"};

struct DescalesIgnoreCacheIndex : ServingKernel {
  Row get_descale_row(const Cache& cache, int64_t j) override {
    return call.cache_batch_idx ? row(cache.descale, sequence, kv_head, j)
                                : ServingKernel::get_descale_row(cache, j);
  }
};
const RegisteredServingKernel<DescalesIgnoreCacheIndex> kDescalesIgnoreCacheIndex{
    kKind, "descales-ignore-cache-index", "reads each slot's descales at the sequence's own index"};

}  // namespace
}  // namespace attncheck::catalog
