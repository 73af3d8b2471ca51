// CUDA's fp8 types, for storage only. Unlike CUDA's, the conversions do not saturate.
#pragma once

#include "attncheck/fp8.h"

template <float (*Decode)(uint8_t), uint8_t (*Encode)(float)>
struct EmulatedFp8 {
  explicit EmulatedFp8(float value) : bits(Encode(value)) {}
  explicit operator float() const { return Decode(bits); }

  uint8_t bits;
};

// NOLINTBEGIN(bugprone-reserved-identifier)
using __nv_fp8_e4m3 = EmulatedFp8<attncheck::from_e4m3, attncheck::to_e4m3>;
using __nv_fp8_e5m2 = EmulatedFp8<attncheck::from_e5m2, attncheck::to_e5m2>;
// NOLINTEND(bugprone-reserved-identifier)
