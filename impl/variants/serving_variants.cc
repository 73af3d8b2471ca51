// Correct kernels that dequantize, round or rotate in other ways than tiled::ServingKernel.
#include <array>
#include <bit>
#include <vector>

#include "attncheck/kernel.h"
#include "impl/variants/serving_catalog.h"
#include "impl/variants/tensor_core.h"

namespace attncheck::catalog {
namespace {

constexpr KernelOptions kQuantizedOnly{.supports = "quantized=1"};
constexpr KernelOptions kFp8Only{.supports = "q_format!=none"};

struct DequantizesInInputType : ServingKernel {
  void apply_descales(const Cache& cache, int64_t j, Values values) override {
    const Row descales = get_descale_row(cache, j);
    const int64_t column_count = std::ssize(values) / descales.size;
    for (int64_t d = 0; d < std::ssize(values); ++d) {
      const auto descale = static_cast<float>(descales[d / column_count]);
      // A large descale does not fit in float16.
      const float factor = descale < 65504 ? round_to_dtype(descale, call.q.dtype) : descale;
      values[d] = round_to_dtype(values[d] * factor, call.q.dtype);
    }
  }
  void accumulate_values(TileRow tile_row, PartialSoftmax& partial) override {
    for (float& weight : tile_row) weight = round_to_dtype(weight, call.q.dtype);
    ServingKernel::accumulate_values(tile_row, partial);
  }
};
const RegisteredServingKernel<DequantizesInInputType> kDequantizesInInputType{
    "quantized", "dequantizes-in-input-type",
    "rounds each descale, each dequantized element and each weight to Q's dtype", kQuantizedOnly};

struct LateDescales : ServingKernel {
  float get_descale(bool is_key, int64_t j) {
    const Cache cache = get_cache(is_key);
    return cache.descale.data ? static_cast<float>(get_descale_row(cache, j)[0]) : 1;
  }
  void apply_descales(const Cache&, int64_t, Values) override {}
  void compute_dot_products(TileRow tile_row) override {
    ServingKernel::compute_dot_products(tile_row);
    const Span keys = tiled::intersect_spans(tile_row.keys, extent.keys);
    for (int64_t j = keys.begin; j < keys.end; ++j) tile_row[j] *= get_descale(true, j);
  }
  void multiply_values(TileRow weights, float* out) override {
    const Span keys = tiled::intersect_spans(weights.keys, extent.keys);
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      const float descale = call.descale == ATTNCHECK_DESCALE_TOKEN ? get_descale(false, j) : 1;
      weights[j] = round_to_dtype(weights[j] * descale, call.q.dtype);
    }
    ServingKernel::multiply_values(weights, out);
  }
  void write_output(int64_t i, const PartialSoftmax& total) override {
    ServingKernel::write_output(i, total);
    if (call.descale == ATTNCHECK_DESCALE_TOKEN) return;
    const Row out = get_query_row(call.out, i);
    const float descale = get_descale(false, 0);
    for (int64_t d = 0; d < out.size; ++d) out.set(d, static_cast<float>(out[d]) * descale);
  }
};
const RegisteredServingKernel<LateDescales> kLateDescales{
    "quantized",
    "late-descales",
    "multiplies codes, and applies the descales to the scores, and to the weights or the output",
    {.supports = "quantized=1 k_format<mxfp8 v_format<mxfp8 latent!=qv out_dtype=dtype"}};

const RegisteredServingKernel<Fp8Weights> kFp8Weights{
    "fp8", "fp8-weights", "rounds 256 times each weight to fp8, after it sums them", kFp8Only};

struct Fp8WeightsSummedLate : Fp8Weights {
  Fp8WeightsSummedLate() {
    weight_factor = 448;
    sums_rounded_weights = true;
    tiling = {4, 16, 128};
  }
};
const RegisteredServingKernel<Fp8WeightsSummedLate> kFp8WeightsSummedLate{
    "fp8", "fp8-weights-summed-late", "rounds 448 times each weight to fp8, and then sums them",
    kFp8Only};

// Adds 32 products at a time with 13 fraction bits, and moves the sum over keys to float32 after
// each tile. The descales multiply the sums of the codes.
struct Fp8TensorCore : Fp8Weights {
  static constexpr TensorCore kUnit{.block_size = 32, .fraction_bits = 13};
  using Sums = std::array<float, kTensorColumns>;

  Fp8TensorCore() { tiling.keys = 256; }

  static void accumulate_codes(const float* a, const float* b, int64_t count, Sums& sums) {
    for (int64_t first = 0; first < count; first += kUnit.block_size) {
      accumulate_block(kUnit, 0x1p-100F, a + first, b + first * kTensorColumns, kTensorColumns,
                       std::min(kUnit.block_size, count - first), sums.data());
      for (float& sum : sums) sum = std::bit_cast<float>(std::bit_cast<uint32_t>(sum) >> 10 << 10);
    }
  }
  float get_descale(const attncheck_tensor& descale) {
    return descale.data ? static_cast<float>(row(descale, sequence, kv_head, 0)[0]) : 1;
  }
  void apply_descales(const Cache&, int64_t, Values) override {}
  float get_query_descale() override { return 1; }
  void compute_dot_products(TileRow tile_row) override {
    static_assert(kLanes == kTensorColumns);
    const float factor =
        static_cast<float>(call.scale) * get_descale(call.q_descale) * get_descale(call.k_descale);
    for (int64_t first = tile_row.keys.begin; first < tile_row.keys.end; first += kLanes) {
      Sums sums{};
      accumulate_codes(get_query_state(tile_row.query).values, &k_panel.at(first, 0),
                       get_head_dim(), sums);
      for (int64_t j = 0; j < kLanes; ++j) tile_row[first + j] = factor * sums[j];
    }
  }
  void multiply_weights(TileRow weights, float* out) override {
    const float descale = get_descale(call.v_descale);
    for (int64_t first = 0; first < get_v_dim(); first += kTensorColumns) {
      const int64_t count = std::min(kTensorColumns, get_v_dim() - first);
      std::vector<float> columns(weights.keys.size() * kTensorColumns);
      for (int64_t j = 0; j < weights.keys.size(); ++j) {
        for (int64_t d = 0; d < count; ++d)
          columns[j * kTensorColumns + d] = v_panel.at(weights.keys.begin + j, first + d);
      }
      Sums sums{};
      accumulate_codes(weights.values, columns.data(), weights.keys.size(), sums);
      for (int64_t d = 0; d < count; ++d) out[first + d] += descale * sums[d];
    }
  }
};
const RegisteredServingKernel<Fp8TensorCore> kFp8TensorCore{
    "fp8",
    "fp8-tensor-core",
    "adds fp8 products with 13 fraction bits, as an H100 does, for 256 keys at a time",
    {.supports = "q_format!=none latent!=qv", .effort = 0.3}};

void round_to_int8(std::span<float> values, float max_magnitude) {
  const float step = max_magnitude / 127;
  for (float& value : values) value = step == 0 ? value : std::nearbyint(value / step) * step;
}

float get_max_magnitude(std::span<const float> values) {
  float max_magnitude = 0;
  for (const float value : values) max_magnitude = std::max(max_magnitude, std::abs(value));
  return max_magnitude;
}

struct Int8Queries : ServingKernel {
  void load_query(int64_t i, float* values) override {
    ServingKernel::load_query(i, values);
    for (int64_t first = 0; first < get_head_dim(); first += ATTNCHECK_BLOCK_COLUMNS) {
      const Values columns(values + first,
                           std::min<int64_t>(ATTNCHECK_BLOCK_COLUMNS, get_head_dim() - first));
      round_to_int8(columns, get_max_magnitude(columns));
    }
  }
};
const RegisteredServingKernel<Int8Queries> kInt8Queries{
    "declared",
    "int8-queries",
    "quantizes each 32 columns of a query to int8, as ggml does",
    {.declares = "precision=int8_q", .supports = "quantized=1"}};

// The scales are those of all keys of a head and of a block of queries.
struct Int8Scores : ServingKernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    ServingKernel::load_panel(tensor, keys, panel);
    if (&panel == &k_panel)
      round_to_int8(panel.get_elements(), get_max_magnitude(panel.get_elements()));
  }
  void attend_block() override {
    const auto get_query = [&](int64_t i) {
      return Values(get_query_state(i).values, get_head_dim());
    };
    float max_magnitude = 0;
    for (int64_t i = block.begin; i < block.end; ++i)
      max_magnitude = std::max(max_magnitude, get_max_magnitude(get_query(i)));
    for (int64_t i = block.begin; i < block.end; ++i) round_to_int8(get_query(i), max_magnitude);
    ServingKernel::attend_block();
  }
};
const RegisteredServingKernel<Int8Scores> kInt8Scores{
    "declared",
    "int8-scores",
    "quantizes blocks of queries and of keys to int8, as SageAttention does",
    {.declares = "precision=int8_qk", .supports = "dtype=f16,bf16 quantized=0"}};

struct RotatesInInputType : ServingKernel {
  void rotate_pair(float cosine, float sine, float& x, float& y) override {
    const auto round_value = [&](float value) { return round_to_dtype(value, call.q.dtype); };
    const float rotated_x = round_value(round_value(x * cosine) - round_value(y * sine));
    y = round_value(round_value(x * sine) + round_value(y * cosine));
    x = rotated_x;
  }
};
const RegisteredServingKernel<RotatesInInputType> kRotatesInInputType{
    "rotary",
    "rotates-in-input-type",
    "rounds each product and sum of a rotation to Q's dtype",
    {.supports = "dtype!=f64 rotary!=none"}};

struct RotatesEachQuery : ServingKernel {
  int64_t get_query_table_row(int64_t i) override { return get_first_new_slot() + i; }
};
const RegisteredServingKernel<RotatesEachQuery> kRotatesEachQuery{
    "declared",
    "rotates-each-query",
    "rotates each query at its own slot, even without a causal rule",
    {.declares = "rotary_queries=each", .supports = "dtype!=f64 rotary!=none"}};

// Visits only the listed keys, in the order of the list, with one online softmax step for each.
struct GathersKeys : ServingKernel {
  void attend_block() override {
    std::vector<float> scores(round_up(extent.keys.end, kLanes) + tiling.keys);
    for (int64_t i = block.begin; i < block.end; ++i) {
      for (int64_t first = 0; first < extent.keys.end; first += tiling.keys)
        compute_scores({i, get_tile_keys(first), &scores[first]});
      PartialSoftmax& total = get_query_state(i).total;
      const Row list = get_index_list(i);
      for (int64_t n = 0; n < list.size; ++n) {
        const auto j = static_cast<int64_t>(list[n]);
        if (!extent.keys.contains(j) || scores[j] == kHidden) continue;
        update_max(total, scores[j]);
        const float weight = std::exp(scores[j] - total.max);
        total.sum += weight;
        for (int64_t d = 0; d < get_v_dim(); ++d) total.out[d] += weight * v_panel.at(j, d);
      }
      write_output(i, total);
      if (call.lse.data) write_lse(i, total);
    }
  }
};
const RegisteredServingKernel<GathersKeys> kGathersKeys{
    "sparse",
    "gathers-keys",
    "accumulates the listed keys in the order of their list",
    {.supports = "dtype!=f64 sparse=indices weights=0"}};

struct ReadsValuesFromKeys : ServingKernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    if (&panel == &k_panel) return ServingKernel::load_panel(tensor, keys, panel);
    panel.reset_storage(keys.end, get_v_dim());
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      for (int64_t d = 0; d < get_v_dim(); ++d) panel.at(j, d) = k_panel.at(j, d);
    }
  }
};
const RegisteredServingKernel<ReadsValuesFromKeys> kReadsValuesFromKeys{
    "latent",
    "reads-values-from-keys",
    "never reads v, and takes the values from its tile of keys",
    {.supports = "dtype!=f64 latent=v_in_k"}};

}  // namespace
}  // namespace attncheck::catalog
