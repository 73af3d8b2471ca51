#include <algorithm>
#include <cmath>

#include "base/hash.h"
#include "spec/dtype.h"
#include "spec/encoded_recipes.h"
#include "spec/noise.h"
#include "spec/quantization.h"
#include "spec/recipes.h"
#include "spec/symmetry.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// Q and K are noise, except that a constructed recipe puts its score in their first column:
// q[0] = q_coefficient, k[0] = target / (q_coefficient * scale).
struct ScoreRecipe {
  double q_noise = 1;
  double k_noise = 1;
  double peak = 0;  // the largest magnitude of a target
  double q_coefficient = 0;
  double scale = 1;
};

ScoreRecipe get_dense_score_recipe(const Case& c) {
  // A score at which exp() overflows in the accumulator dtype.
  const double exp_overflow_score = c.dtype == Dtype::kF64 ? 1024 : 128;
  const double scale = std::copysign(std::max(std::abs(c.scale), 1.0 / 64), c.scale);
  switch (c.scores) {
    case Scores::kNormal:
      return {};
    case Scores::kFlat:
      return {.q_noise = 0};
    case Scores::kGentle:
      return {.q_noise = 0.5};
    case Scores::kPeaked:
      return {.q_noise = 3, .k_noise = 3};
    // The other weights are small but their sum is significant, as with a model's first token.
    case Scores::kDominant:
      return {0.5, 1, 11, 8, scale};
    case Scores::kNeedle:
      return {0.5, 1, 24, 8, scale};
    case Scores::kRising:
    case Scores::kFalling:
      return {0.5, 1, exp_overflow_score, 16, scale};
    case Scores::kLow:
    case Scores::kHigh:
      return {1, 1, exp_overflow_score, 16, scale};
    // Exceeds the float16 maximum. With one non-zero product per score, the bound is not vacuous.
    case Scores::kVeryLow:
    case Scores::kVeryHigh:
      return {0, 1, 70000, 256, scale};
  }
  return {};
}

// A tensor core adds fp8 products with 14 bits, so the bound grows with each non-zero product. Rows
// of an fp8 Q therefore have few non-zero elements, and fewer where the scores are large.
int64_t get_q_noise_count(const Case& c) {
  if (c.q_format == Format::kNone) return INT64_MAX;
  if (c.scores >= Scores::kRising) return 0;
  return c.scores == Scores::kPeaked ? 2 : 12;
}

ScoreRecipe get_score_recipe(const Case& c) {
  ScoreRecipe recipe = get_dense_score_recipe(c);
  // The remaining elements are larger, so that the scores keep their variance.
  if (const int64_t count = get_q_noise_count(c); count < c.head_dim)
    recipe.q_noise *= count == 0 ? 0 : std::sqrt(1.0 * c.head_dim / count);
  return recipe;
}

// The product of qv and V has at most the variance of that of Q and K.
double get_qv_noise(const Case& c) {
  if (c.latent != Latent::kQv) return 0;
  return get_score_recipe(c).q_noise * std::sqrt(std::min(1.0, 1.0 * c.head_dim / c.v_dim));
}

// Returns the constructed score of key `j` as a fraction of the peak.
double get_target_fraction(const Case& c, uint64_t head, int64_t j) {
  const double relative_position = c.kv_len == 1 ? 0 : 2.0 * j / (c.kv_len - 1) - 1;
  switch (c.scores) {
    case Scores::kDominant:
      return j == 0 ? 1 : 0;
    case Scores::kNeedle:
      return static_cast<int64_t>(compute_hash(head, Stream::kNeedle) % c.kv_len) == j ? 1 : 0;
    case Scores::kRising:
      return relative_position;
    case Scores::kFalling:
      return -relative_position;
    case Scores::kLow:
    case Scores::kVeryLow:
      return -1;
    default:
      return 1;
  }
}

NoiseDistribution get_value_distribution(const Case& c) {
  switch (c.values) {
    case Values::kNormal:
      return {0, 1};
    case Values::kPositive:
      return {1, 0.25};
    case Values::kLarge:
      return has_f16_tensor(c) ? NoiseDistribution{16384, 4096} : NoiseDistribution{0x1p70, 0x1p68};
    case Values::kTiny:
      return {0, has_f16_tensor(c) ? 0x1p-13 : 0x1p-70};
  }
  return {0, 1};
}

// Generates noise. If `constructed`, element 0 of each row is first(head hash, position).
template <class First>
Array make_array(const Case& c, Stream stream, Dtype dtype, const Shape& shape,
                 NoiseDistribution noise, bool constructed, First first) {
  Array array(get_dtype_info(dtype).code, shape);
  const Repeats tensor = get_repeated_tensor(stream);
  for_each_row({shape[0], shape[1], 1}, [&](int64_t b, int64_t h, int64_t) {
    const uint64_t head = hash_head(c, stream, tensor, b, h);
    fill_noise(array.get_row(b, h, 0), shape[2], head, noise);
    for (int64_t i = 0; constructed && i < shape[2]; ++i)
      array.get_row(b, h, i).set(0, first(head, i));
  });
  return array;
}

std::vector<float> generate_per_head_values(const Case& c, int stream_index,
                                            NoiseDistribution recipe) {
  std::vector<float> values(c.heads);
  for (int64_t h = 0; h < c.heads; ++h) {
    const double noise =
        convert_bits_to_normal(compute_hash(c.seed, Stream::kHeads, stream_index, h));
    values[h] = static_cast<float>(recipe.offset + recipe.stddev * noise);
  }
  return values;
}

// Upper limits on the sum of magnitudes in a row of Q and of K.
double get_q_row_sum_bound(const Case& c) {
  const ScoreRecipe r = get_score_recipe(c);
  return r.q_coefficient + kNormalLimit * (r.q_noise * c.head_dim + get_qv_noise(c) * c.v_dim);
}

double get_k_row_sum_bound(const Case& c) {
  const ScoreRecipe r = get_score_recipe(c);
  return (r.q_coefficient > 0 ? r.peak / (r.q_coefficient * std::abs(r.scale)) : 0) +
         kNormalLimit * (r.k_noise * c.head_dim + (c.latent == Latent::kQv ? c.v_dim : 0));
}

// Adds what the case's formats, latent attention and rotary embeddings need to the plain arrays.
void encode_inputs(Problem& problem, const ScoreRecipe& r) {
  const Case& c = problem.c;
  if (c.latent == Latent::kQv) {
    problem.qv = make_array(c, Stream::kQv, c.dtype, {c.batch, c.heads, c.q_len, c.v_dim},
                            {0, get_qv_noise(c)}, false, [](uint64_t, int64_t) { return 0; });
  }
  if (c.q_format != Format::kNone)
    sparsify_queries(problem, get_q_noise_count(c), r.q_coefficient > 0);
  if (c.latent == Latent::kVInK || c.rotary != Rotary::kNone) move_first_column_to_end(problem);
  if (c.rotary != Rotary::kNone) add_rotary_tables(problem);
  const double k_coefficient =
      r.q_coefficient > 0 ? (r.peak + kNormalLimit) / (r.q_coefficient * std::abs(r.scale)) : 0;
  quantize_inputs(problem, std::max(r.q_coefficient, kNormalLimit * r.q_noise),
                  std::max(k_coefficient, kNormalLimit * r.k_noise), kNormalLimit);
}

}  // namespace

uint64_t hash_head(const Case& c, Stream stream, Repeats tensor, int64_t b, int64_t h) {
  const bool repeats =
      c.repeats == tensor || (c.repeats == Repeats::kKAndV && tensor != Repeats::kQ);
  const Shared axis = repeats ? c.shared : Shared::kNone;
  return compute_hash(c.seed, stream, axis == Shared::kBatch ? 0 : b,
                      axis == Shared::kHeads ? 0 : h);
}

double get_score_bound(const Case& c) {
  const ScoreRecipe r = get_score_recipe(c);
  const double noise = kNormalLimit * r.q_noise * kNormalLimit * r.k_noise * c.head_dim +
                       kNormalLimit * kNormalLimit * get_qv_noise(c) * c.v_dim;
  const double bias = (c.bias == Bias::kNone ? 0 : 40 * kNormalLimit) +
                      (c.bias == Bias::kShifted ? kMaxBiasShift : 0);
  const double alibi = c.alibi ? c.q_len + c.kv_len : 0;
  // Rounding to the nearest code at most doubles an element.
  const double quantization = is_quantized(c) ? 2 : 1;
  return quantization * (noise + r.peak / std::abs(r.scale)) * std::max(1.0, std::abs(c.scale)) +
         bias + alibi;
}

Problem make_problem(const Case& c) {
  if (c.symmetric) return HeadSymmetry(c).expand_problem(make_problem(make_base_case(c)));
  const ScoreRecipe r = get_score_recipe(c);
  const bool constructed = r.q_coefficient > 0;
  const auto get_q_coefficient = [&](uint64_t, int64_t) { return r.q_coefficient; };
  const auto get_k_coefficient = [&](uint64_t head, int64_t j) {
    return (r.peak * get_target_fraction(c, head, j) + convert_bits_to_normal(mix_bits(head + j))) /
           (r.q_coefficient * r.scale);
  };
  Problem problem{
      .c = c,
      .mask = make_mask(c),
      .q = make_array(c, Stream::kQ, c.dtype, {c.batch, c.heads, c.q_len, c.head_dim},
                      {0, r.q_noise}, constructed, get_q_coefficient),
      .k = make_array(c, Stream::kK, c.k_dtype, {c.batch, c.kv_heads(), c.kv_len, c.head_dim},
                      {0, r.k_noise}, constructed, get_k_coefficient),
      .v = make_array(c, Stream::kV, c.v_dtype, {c.batch, c.kv_heads(), c.kv_len, c.v_dim},
                      get_value_distribution(c), false, get_q_coefficient)};
  if (has_encoded_inputs(c)) encode_inputs(problem, r);
  if (c.alibi) {
    // Slopes range from about 1/2 to 1/256, as in real models.
    problem.slopes = generate_per_head_values(c, 0, {0.75, 0.0625});
    for (int64_t h = 0; h < c.heads; ++h)
      problem.slopes[h] /= static_cast<float>(1 << (c.seed + 3 * h) % 8);
  }
  // Sink logits must be near the scores, or their weight would be 0 or 1.
  const bool has_score_offset = c.scores == Scores::kLow || c.scores == Scores::kHigh;
  const double score_offset = has_score_offset && c.softcap == 0 && c.seed % 2 == 1
                                  ? r.peak * get_target_fraction(c, 0, 0)
                                  : 0;
  if (c.sinks)
    problem.sinks = generate_per_head_values(
        c, 1, {score_offset + std::bit_width(static_cast<uint64_t>(c.kv_len)) / 2.0, 1.5});
  if (c.backward) {
    const NoiseDistribution values = get_value_distribution(c);
    add_output_gradients(problem, values.offset + values.stddev);
  }
  if (c.dropout > 0) problem.dropout_seed = compute_hash(c.seed, Stream::kDropout) >> 33;
  return problem;
}

Poisoner::Poisoner(const Case& c) : c_(c), q_magnitude_(2), k_magnitude_(2) {
  const NoiseDistribution values = get_value_distribution(c_);
  v_magnitude_ = values.offset + values.stddev;
  if (c_.poison == Poison::kModerate) return;
  // Some precision classes keep scores in float16.
  const double score_limit = std::min(has_f16_tensor(c_) ? 65504 : 1e30, -get_mask_fill(c_));
  const double dot_limit = score_limit / 8 / std::max(1.0, std::abs(c_.scale));
  const double element_limit =
      has_f16_tensor(c_) ? 30000 / std::max(1.0, std::abs(c_.scale)) : 1e25;
  q_magnitude_ = std::min(element_limit, dot_limit / (get_k_row_sum_bound(c_) + 1));
  k_magnitude_ = std::min(element_limit, dot_limit / (get_q_row_sum_bound(c_) + 1));
  v_magnitude_ = has_f16_tensor(c_) ? 30000 : 1e25;
  if (c_.latent != Latent::kNone) v_magnitude_ = k_magnitude_;
}

double Poisoner::get_magnitude(Stream stream) const {
  if (stream == Stream::kV) return v_magnitude_;
  return stream == Stream::kK ? k_magnitude_ : q_magnitude_;
}

void Poisoner::poison_row(Stream stream, const Problem& problem, int64_t b, int64_t h,
                          int64_t i) const {
  if (stream == Stream::kQ && !problem.qv.empty()) poison_row(Stream::kQv, problem, b, h, i);
  const InputTensor input(problem, stream);
  if (input.format == Format::kNone) return poison_row(stream, input.codes, b, h, i);
  if (has_descale_per_slot(c_, input.format)) {
    const Row descales = input.descales.get_row(b, h, i);
    for (int64_t block = 0; block < descales.size; ++block)
      descales.set(block, descales[block] / 2);
  }
  // The indices broadcast, so this one row receives the poison of row [b, h, i].
  const Array values(ATTNCHECK_F64, {1, 1, 1, input.codes.get_shape()[3]});
  poison_row(stream, values, b, h, i);
  input.store_values(b, h, i, get_row_data(values, 0, 0, 0));
}

void Poisoner::poison_row(Stream stream, const Array& array, int64_t b, int64_t h,
                          int64_t i) const {
  const double size = get_magnitude(stream);
  const uint64_t bits = compute_hash(c_.seed, Stream::kPoison, stream, b, h, i);
  // Half of the rows have a positive mean and half a negative one, giving extreme scores of each
  // sign.
  fill_noise(array.get_row(b, h, i), 1, bits,
             {bits % 2 == 0 ? size / 2 : -size / 2, size / 2 / kNormalLimit});
}

}  // namespace attncheck
