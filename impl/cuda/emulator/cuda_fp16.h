// CUDA's float16, for storage only.
#pragma once

#include "attncheck/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
struct __half {
  uint16_t bits;
};
inline float __half2float(__half value) { return attncheck::from_f16(value.bits); }
inline __half __float2half(float value) { return {attncheck::to_f16(value)}; }
// NOLINTEND(bugprone-reserved-identifier)
