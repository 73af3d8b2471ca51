// The results of one attention call.
#pragma once

#include <cstdint>

#include "spec/array.h"

namespace attncheck {

// What a backend returned, as float64, in the problem's own shape. Only `out` is never empty.
struct Output {
  Array out;
  Array lse;
  Array weights;
  uint32_t precision = 0;  // the classes that hold for this call
  Array dq;
  Array dk;
  Array dv;
  Array dmask;   // in the mask tensor's own shape
  Array dsinks;  // [1, heads, 1, 1]
};

}  // namespace attncheck
