// Conversions between float and the two 16-bit formats. They round to nearest, ties to even.
#pragma once

#include <cstdint>
#include <cstring>

namespace attncheck {
namespace detail {

inline uint32_t bits_of(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float float_of(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace detail

inline float from_bf16(uint16_t bits) { return detail::float_of(uint32_t{bits} << 16); }

inline uint16_t to_bf16(float value) {
  const uint32_t bits = detail::bits_of(value);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return static_cast<uint16_t>((is_nan ? bits | 0x400000 : rounded) >> 16);
}

inline float from_f16(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const int32_t magnitude = bits & 0x7fff;
  const uint32_t rebias = magnitude >= 0x7c00 ? 224U << 23 : 112U << 23;
  const uint32_t normal = (static_cast<uint32_t>(magnitude) << 13) + rebias;
  const uint32_t subnormal = detail::bits_of(static_cast<float>(magnitude) * 0x1p-24F);
  return detail::float_of(sign | (magnitude < 0x400 ? subnormal : normal));
}

inline uint16_t to_f16(float value) {
  const uint32_t bits = detail::bits_of(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so this sum does the rounding.
  const uint32_t subnormal = detail::bits_of(detail::float_of(magnitude) + 0.5F) - 0x3f000000;
  const uint32_t normal = (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  const uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
  return static_cast<uint16_t>(((bits >> 16) & 0x8000) |
                               (magnitude >= 0x47800000 ? special : finite));
}

}  // namespace attncheck
