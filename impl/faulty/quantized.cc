// Faults of kernels with quantized inputs: descales, encodings and fp8 weights.
#include "impl/faulty/fault.h"
#include "impl/variants/serving_catalog.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "quantized";

// A kernel that decodes each code as convert_code() says.
struct CodeFault : ServingKernel {
  virtual float convert_code(const Cache& cache, float code) = 0;

  void load_codes(const Cache& cache, int64_t j, Values values) override {
    ServingKernel::load_codes(cache, j, values);
    for (float& value : values) value = convert_code(cache, value);
  }
};

struct KDescaleDropped : ServingKernel {
  void apply_descales(const Cache& cache, int64_t j, Values values) override {
    if (!cache.is_key) ServingKernel::apply_descales(cache, j, values);
  }
};
const RegisteredServingKernel<KDescaleDropped> kKDescaleDropped{kKind, "k-descale-dropped",
                                                                "ignores K's descale"};

struct VDescaleTwice : ServingKernel {
  void apply_descales(const Cache& cache, int64_t j, Values values) override {
    ServingKernel::apply_descales(cache, j, values);
    if (!cache.is_key) ServingKernel::apply_descales(cache, j, values);
  }
};
const RegisteredServingKernel<VDescaleTwice> kVDescaleTwice{kKind, "v-descale-twice",
                                                            "applies V's descale twice"};

struct VDescaleDroppedInSplits : ServingKernel {
  void apply_descales(const Cache& cache, int64_t j, Values values) override {
    if (cache.is_key || j < tiling.split) ServingKernel::apply_descales(cache, j, values);
  }
};
const RegisteredServingKernel<VDescaleDroppedInSplits> kVDescaleDroppedInSplits{
    kKind, "v-descale-dropped-in-splits", "ignores V's descale after the first split of the keys"};

struct KDescaleTwiceInDecoding : ServingKernel {
  void apply_descales(const Cache& cache, int64_t j, Values values) override {
    ServingKernel::apply_descales(cache, j, values);
    if (cache.is_key && call.page_table && extent.q_len == 1)
      ServingKernel::apply_descales(cache, j, values);
  }
};
const RegisteredServingKernel<KDescaleTwiceInDecoding> kKDescaleTwiceInDecoding{
    kKind, "k-descale-twice-in-decoding",
    "applies K's descale twice to a paged cache with one query"};

struct DescaleAfterSoftcap : ServingKernel {
  bool is_descale_late() const {
    return call.softcap != 0 && call.descale == ATTNCHECK_DESCALE_HEAD && call.k_descale.data &&
           call.k_format <= ATTNCHECK_FORMAT_INT8;
  }
  void apply_descales(const Cache& cache, int64_t j, Values values) override {
    if (!cache.is_key || !is_descale_late()) ServingKernel::apply_descales(cache, j, values);
  }
  void apply_softcap(TileRow tile_row) override {
    ServingKernel::apply_softcap(tile_row);
    if (!is_descale_late()) return;
    for (float& score : tile_row)
      score *= static_cast<float>(get_descale_row(get_cache(true), 0)[0]);
  }
};
const RegisteredServingKernel<DescaleAfterSoftcap> kDescaleAfterSoftcap{
    kKind, "descale-after-softcap", "applies a descale for K after the softcap"};

struct VUsesKDescale : ServingKernel {
  void attend_batch() override {
    if (call.k_format == call.v_format && call.k_format <= ATTNCHECK_FORMAT_INT8)
      call.v_descale = call.k_descale;
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<VUsesKDescale> kVUsesKDescale{kKind, "v-uses-k-descale",
                                                            "multiplies V by K's descale"};

struct DescaleOfFirstSequence : ServingKernel {
  void attend_batch() override {
    if (call.descale == ATTNCHECK_DESCALE_HEAD) call.k_descale.stride[0] = 0;
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<DescaleOfFirstSequence> kDescaleOfFirstSequence{
    kKind, "descale-of-first-sequence",
    "gives every sequence the first one's descales for its heads"};

struct DescaleAxesSwapped : ServingKernel {
  void attend_batch() override {
    if (call.descale == ATTNCHECK_DESCALE_HEAD && call.v_format <= ATTNCHECK_FORMAT_INT8) {
      call.v_descale.stride[0] = call.v_descale.stride[1];
      call.v_descale.stride[1] *= call.batch;
    }
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<DescaleAxesSwapped> kDescaleAxesSwapped{
    kKind, "descale-axes-swapped",
    "reads descales of shape [batch, kv_heads] as [kv_heads, batch]"};

struct DescaleStridesIgnored : ServingKernel {
  void attend_batch() override {
    if (call.k_descale.storage_bytes < 1U << 30) set_contiguous_strides(call.k_descale);
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<DescaleStridesIgnored> kDescaleStridesIgnored{
    kKind, "descale-strides-ignored", "reads K's descales as contiguous"};

struct DescalesNotPaged : ServingKernel {
  Row get_descale_row(const Cache& cache, int64_t j) override {
    if (!call.page_table || call.descale != ATTNCHECK_DESCALE_TOKEN)
      return ServingKernel::get_descale_row(cache, j);
    const int64_t page_size = cache.codes.shape[2];
    return row(cache.descale, sequence * call.pages_per_sequence + j / page_size, kv_head,
               j % page_size);
  }
};
const RegisteredServingKernel<DescalesNotPaged> kDescalesNotPaged{
    kKind, "descales-not-paged", "reads each slot's descale from its logical page"};

struct DescaleOfTile : ServingKernel {
  Row get_descale_row(const Cache& cache, int64_t j) override {
    return ServingKernel::get_descale_row(cache,
                                          std::max(extent.keys.begin, round_down(j, tiling.keys)));
  }
};
const RegisteredServingKernel<DescaleOfTile> kDescaleOfTile{
    kKind, "descale-of-tile", "uses the descale of a tile's first slot for the whole tile"};

struct DescaleOfFirstBlock : ServingKernel {
  void apply_descales(const Cache& cache, int64_t j, Values values) override {
    const std::vector<float> codes(values.begin(), values.end());
    ServingKernel::apply_descales(cache, j, values);
    if (cache.format < ATTNCHECK_FORMAT_MXFP8) return;
    for (size_t d = values.size() - ATTNCHECK_BLOCK_COLUMNS; d < values.size(); ++d)
      values[d] = codes[d] * static_cast<float>(get_descale_row(cache, j)[0]);
  }
};
const RegisteredServingKernel<DescaleOfFirstBlock> kDescaleOfFirstBlock{
    kKind, "descale-of-first-block", "uses the descale of a row's first block for its last block"};

struct DescaleAsPowerOfTwo : ServingKernel {
  void apply_descales(const Cache& cache, int64_t j, Values values) override {
    if (cache.is_key || cache.format > ATTNCHECK_FORMAT_INT8)
      return ServingKernel::apply_descales(cache, j, values);
    const float descale = from_e8m0(to_e8m0(static_cast<float>(get_descale_row(cache, j)[0])));
    for (float& value : values) value *= descale;
  }
};
const RegisteredServingKernel<DescaleAsPowerOfTwo> kDescaleAsPowerOfTwo{
    kKind, "descale-as-power-of-two", "keeps only the exponent of V's descale"};

struct StaleDescaleRead : ServingKernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    ServingKernel::load_panel(tensor, keys, panel);
    if (&panel != &v_panel || !call.v_descale.data || keys.end == extent.kv_len ||
        keys.end % kLanes == 0)
      return;
    panel.at(keys.end, 0) *= static_cast<float>(get_descale_row(get_cache(false), keys.end)[0]);
  }
};
const RegisteredServingKernel<StaleDescaleRead> kStaleDescaleRead{
    kKind, "stale-descale-read", "multiplies a zero by the descale of the slot after the last key"};

struct QDescaleDropped : ServingKernel {
  float get_query_descale() override { return 1; }
};
const RegisteredServingKernel<QDescaleDropped> kQDescaleDropped{kKind, "q-descale-dropped",
                                                                "ignores Q's descale"};

struct QDescaleByQueryHead : ServingKernel {
  float get_query_descale() override {
    return static_cast<float>(row(call.q_descale, sequence, head % get_kv_head_count(), 0)[0]);
  }
};
const RegisteredServingKernel<QDescaleByQueryHead> kQDescaleByQueryHead{
    kKind, "q-descale-by-query-head", "indexes Q's descales by the query head, modulo their count"};

struct E5m2ReadAsE4m3 : ServingKernel {
  void attend_batch() override {
    if (call.k.dtype == ATTNCHECK_E5M2) call.k.dtype = ATTNCHECK_E4M3;
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<E5m2ReadAsE4m3> kE5m2ReadAsE4m3{kKind, "e5m2-read-as-e4m3",
                                                              "decodes e5m2 keys as e4m3"};

struct E4m3ReadAsFnuz : CodeFault {
  float convert_code(const Cache& cache, float code) override {
    return cache.codes.dtype == ATTNCHECK_E4M3 ? code / 2 : code;
  }
};
const RegisteredServingKernel<E4m3ReadAsFnuz> kE4m3ReadAsFnuz{
    kKind, "e4m3-read-as-fnuz", "decodes e4m3 with the exponent bias of e4m3fnuz"};

struct SubnormalKeysFlushed : CodeFault {
  float convert_code(const Cache& cache, float code) override {
    return cache.is_key && cache.codes.dtype == ATTNCHECK_E4M3 && std::abs(code) < 0x1p-6F ? 0
                                                                                           : code;
  }
};
const RegisteredServingKernel<SubnormalKeysFlushed> kSubnormalKeysFlushed{
    kKind, "subnormal-keys-flushed", "decodes the subnormal e4m3 codes of K as 0"};

struct E5m2SubnormalsFlushed : CodeFault {
  float convert_code(const Cache& cache, float code) override {
    return cache.codes.dtype == ATTNCHECK_E5M2 && std::abs(code) < 0x1p-14F ? 0 : code;
  }
};
const RegisteredServingKernel<E5m2SubnormalsFlushed> kE5m2SubnormalsFlushed{
    kKind, "e5m2-subnormals-flushed", "decodes the subnormal e5m2 codes as 0"};

struct LargestCodeIsInfinite : CodeFault {
  float convert_code(const Cache& cache, float code) override {
    return cache.codes.dtype == ATTNCHECK_E4M3 && code == 448 ? HUGE_VALF : code;
  }
};
const RegisteredServingKernel<LargestCodeIsInfinite> kLargestCodeIsInfinite{
    kKind, "largest-code-is-infinite", "decodes the e4m3 code 448 as infinity"};

struct NegativeZeroIsNan : CodeFault {
  float convert_code(const Cache&, float code) override {
    return code == 0 && std::signbit(code) ? NAN : code;
  }
};
const RegisteredServingKernel<NegativeZeroIsNan> kNegativeZeroIsNan{
    kKind, "negative-zero-is-nan", "decodes the code of -0 as NaN, as in e4m3fnuz"};

struct LowestInt8Clamped : CodeFault {
  float convert_code(const Cache& cache, float code) override {
    return cache.format == ATTNCHECK_FORMAT_INT8 ? std::max(code, -127.0F) : code;
  }
};
const RegisteredServingKernel<LowestInt8Clamped> kLowestInt8Clamped{
    kKind, "lowest-int8-clamped", "decodes the int8 code -128 as -127"};

struct Q4HalvesInterleaved : ServingKernel {
  void load_codes(const Cache& cache, int64_t j, Values values) override {
    ServingKernel::load_codes(cache, j, values);
    if (cache.format != ATTNCHECK_FORMAT_Q4_0) return;
    const std::vector<float> codes(values.begin(), values.end());
    for (size_t d = 0; d < values.size(); ++d)
      values[d] = codes[d / 32 * 32 + d % 32 / 2 + d % 2 * 16];
  }
};
const RegisteredServingKernel<Q4HalvesInterleaved> kQ4HalvesInterleaved{
    kKind, "q4-halves-interleaved", "reads the two codes of a q4_0 byte as adjacent columns"};

struct Fp8WeightsUnderflow : Fp8Weights {
  Fp8WeightsUnderflow() { weight_factor = 1; }
};
const RegisteredServingKernel<Fp8WeightsUnderflow> kFp8WeightsUnderflow{
    kKind, "fp8-weights-underflow",
    "rounds the weights to fp8 without a factor, so small ones become 0"};

struct Fp8WeightsSmallFactor : Fp8Weights {
  Fp8WeightsSmallFactor() { weight_factor = 16; }
};
const RegisteredServingKernel<Fp8WeightsSmallFactor> kFp8WeightsSmallFactor{
    kKind, "fp8-weights-small-factor",
    "multiplies the weights by only 16 before it rounds them to fp8"};

struct Fp8WeightsSaturate : Fp8Weights {
  void update_softmax(TileRow tile_row, PartialSoftmax& partial) override {
    const float max = tiled::compute_max(tile_row.values, tile_row.keys.size());
    if (!call.q_format || max > partial.max + 4) update_max(partial, max);
    exponentiate_scores(tile_row, partial.max == kHidden ? 0 : partial.max);
    accumulate_values(tile_row, partial);
  }
};
const RegisteredServingKernel<Fp8WeightsSaturate> kFp8WeightsSaturate{
    kKind, "fp8-weights-saturate",
    "updates the maximum only when it rises by 4, so large fp8 weights saturate"};

struct Fp8FactorInLse : Fp8Weights {
  void write_lse(int64_t i, const PartialSoftmax& total) override {
    Fp8Weights::write_lse(i,
                          {total.max, total.sum * (call.q_format ? weight_factor : 1), total.out});
  }
};
const RegisteredServingKernel<Fp8FactorInLse> kFp8FactorInLse{
    kKind, "fp8-factor-in-lse", "leaves the factor of its fp8 weights in the log-sum-exp"};

struct Fp8FactorMissingFromSink : Fp8Weights {
  void add_sink(PartialSoftmax& total) override {
    Fp8Weights::add_sink(total);
    if (call.q_format) total.sum /= weight_factor;
  }
};
const RegisteredServingKernel<Fp8FactorMissingFromSink> kFp8FactorMissingFromSink{
    kKind, "fp8-factor-missing-from-sink",
    "does not multiply the sink's weight by the factor of its fp8 weights"};

struct Fp8WeightsFor16BitQ : ServingKernel {
  void multiply_values(TileRow weights, float* out) override {
    if (call.v.dtype == ATTNCHECK_E4M3) {
      for (float& weight : weights) weight = round_to_fp8(256 * weight, ATTNCHECK_E4M3) / 256;
    }
    ServingKernel::multiply_values(weights, out);
  }
};
const RegisteredServingKernel<Fp8WeightsFor16BitQ> kFp8WeightsFor16BitQ{
    kKind, "fp8-weights-for-16-bit-q", "rounds its weights to fp8 where only the cache is fp8"};

}  // namespace
}  // namespace attncheck::catalog
