// The arithmetic of a tensor core on 16-bit factors with a float32 accumulator.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace attncheck::catalog {

// A unit multiplies a block of pairs exactly, aligns the products and the accumulator to their
// largest exponent, truncates each to `fraction_bits`, adds them, and truncates the sum to float32.
struct TensorCore {
  int64_t block_size;
  int fraction_bits;
};
inline constexpr TensorCore kA100{.block_size = 8, .fraction_bits = 24};
inline constexpr TensorCore kH100{.block_size = 16, .fraction_bits = 25};

// The number of independent dot products that one call computes.
inline constexpr int64_t kTensorColumns = 16;

// The power of two to which a factor is aligned. A subnormal has the smallest normal exponent.
inline float get_alignment(float value, float min_normal) {
  const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0x7f800000U);
  return value == 0 ? 0 : std::max(power, min_normal);
}

// Adds a[i] * b[i * b_stride + c] over i < count to sums[c], for each of kTensorColumns columns.
// `count` is at most one block, and `min_normal` is the smallest normal number of the factors'
// type.
inline void accumulate_block(const TensorCore& unit, float min_normal, const float* a,
                             const float* b, int64_t b_stride, int64_t count, float* sums) {
  constexpr float kMinNormalF32 = 0x1p-126F;
  std::array<float, kTensorColumns> alignments{}, rounded_sums{}, inverses{};
  for (int64_t c = 0; c < kTensorColumns; ++c) {
    alignments[c] = std::max(get_alignment(sums[c], kMinNormalF32), kMinNormalF32);
    rounded_sums[c] = sums[c];
  }
  for (int64_t i = 0; i < count; ++i) {
    const float a_alignment = get_alignment(a[i], min_normal);
    for (int64_t c = 0; c < kTensorColumns; ++c) {
      const float factor = b[i * b_stride + c];
      alignments[c] = std::max(alignments[c], a_alignment * get_alignment(factor, min_normal));
      rounded_sums[c] += a[i] * factor;
    }
  }
  for (int64_t c = 0; c < kTensorColumns; ++c) inverses[c] = 1 / alignments[c];
  const auto fixed_point_one = static_cast<float>(1 << unit.fraction_bits);
  // An aligned product is below 4. The test excludes NaN, whose conversion is undefined.
  const auto truncate_term = [&](float term, int64_t c) {
    const float aligned = term * inverses[c];
    return static_cast<int32_t>((std::abs(aligned) < 4 ? aligned : 0) * fixed_point_one);
  };
  std::array<int32_t, kTensorColumns> product_sums{};
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t c = 0; c < kTensorColumns; ++c)
      product_sums[c] += truncate_term(a[i] * b[i * b_stride + c], c);
  }
  for (int64_t c = 0; c < kTensorColumns; ++c) {
    const double sum = (static_cast<double>(product_sums[c]) + truncate_term(sums[c], c)) *
                       (1.0 / fixed_point_one) * alignments[c];
    // Float64 has 29 more fraction bits than float32.
    const auto truncated = std::bit_cast<double>(std::bit_cast<uint64_t>(sum) >> 29 << 29);
    sums[c] = std::isfinite(rounded_sums[c]) ? static_cast<float>(truncated) : rounded_sums[c];
  }
}

// Applies accumulate_block() to consecutive blocks, so `count` may exceed unit.block_size.
inline void accumulate_products(const TensorCore& unit, float min_normal, const float* a,
                                const float* b, int64_t b_stride, int64_t count, float* sums) {
  for (int64_t first = 0; first < count; first += unit.block_size) {
    accumulate_block(unit, min_normal, a + first, b + first * b_stride, b_stride,
                     std::min(unit.block_size, count - first), sums);
  }
}

}  // namespace attncheck::catalog
