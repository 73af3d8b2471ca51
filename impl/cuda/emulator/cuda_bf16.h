// CUDA's bfloat16, for storage only.
#pragma once

#include "attncheck/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
struct __nv_bfloat16 {
  uint16_t bits;
};
inline float __bfloat162float(__nv_bfloat16 value) { return attncheck::from_bf16(value.bits); }
inline __nv_bfloat16 __float2bfloat16(float value) { return {attncheck::to_bf16(value)}; }
// NOLINTEND(bugprone-reserved-identifier)
