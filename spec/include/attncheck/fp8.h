// Conversions between float and the 8-bit formats. They round to nearest, ties to even.
#pragma once

#include <cmath>
#include <cstdint>

#include "attncheck/half.h"

namespace attncheck {
namespace detail {

// A magnitude that overflows gives the code `Overflow`.
template <int FractionBits, uint32_t Bias, uint32_t Overflow>
uint8_t to_fp8(float value) {
  constexpr int kShift = 23 - FractionBits;
  constexpr uint32_t kMinNormal = (128 - Bias) << 23;
  // Floats next to this one are as far apart as the subnormal codes, so a sum does the rounding.
  constexpr uint32_t kSubnormalOffset = kMinNormal + (uint32_t{kShift} << 23);
  const uint32_t bits = bits_of(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t half_step = (1U << (kShift - 1)) - 1 + (magnitude >> kShift & 1);
  const uint32_t code =
      magnitude < kMinNormal
          ? bits_of(float_of(magnitude) + float_of(kSubnormalOffset)) - kSubnormalOffset
          : (magnitude - ((127 - Bias) << 23) + half_step) >> kShift;
  const uint32_t finite = code < Overflow ? code : Overflow;
  return static_cast<uint8_t>((bits >> 24 & 0x80) | (magnitude > 0x7f800000 ? 0x7f : finite));
}

}  // namespace detail

inline float from_e4m3(uint8_t bits) {
  const auto half = static_cast<uint16_t>((bits & 0x80) << 8 | (bits & 0x7f) << 7);
  return (bits & 0x7f) == 0x7f ? NAN : from_f16(half) * 256;
}

// A value that overflows gives NaN, as in PyTorch and ml_dtypes.
inline uint8_t to_e4m3(float value) { return detail::to_fp8<3, 7, 0x7f>(value); }

inline float from_e5m2(uint8_t bits) { return from_f16(static_cast<uint16_t>(bits << 8)); }

inline uint8_t to_e5m2(float value) { return detail::to_fp8<2, 15, 0x7c>(value); }

inline float from_e8m0(uint8_t bits) {
  return bits == 0xff ? NAN : detail::float_of(bits == 0 ? 1U << 22 : uint32_t{bits} << 23);
}

// Exact for a power of two. Any other positive value is rounded down, and NaN gives NaN.
inline uint8_t to_e8m0(float value) { return static_cast<uint8_t>(detail::bits_of(value) >> 23); }

// Saturates. NaN gives 127.
inline int8_t to_int8(float value) {
  constexpr float kIntegerOffset = 0x1.8p23F;  // Floats next to it are 1 apart.
  const float clamped = value < 127 ? (value > -128 ? value : -128) : 127;
  return static_cast<int8_t>(detail::bits_of(clamped + kIntegerOffset));
}

}  // namespace attncheck
