// Registration and shared parts of the faulty and correct subclasses of tiled::ServingKernel.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>

#include "impl/tiled/serving_kernel.h"
#include "impl/variants/catalog.h"

namespace attncheck::catalog {

using ServingKernel = tiled::ServingKernel<float>;
using tiled::Cache;

// Like RegisteredKernel. The kernel takes every argument of a forward pass.
template <class K>
struct RegisteredServingKernel {
  RegisteredServingKernel(const char* kind, const char* name, const char* description,
                          KernelOptions options = {}) {
    static const std::string takes = std::string("all ") + tiled::kServingArguments;
    options.takes = takes.c_str();
    register_kernel(
        kind, name, description, options,
        [](const attncheck_call& call, attncheck_reply& reply) { K().run_attention(call, reply); });
  }
};

// Rounds to nearest, and saturates as a GPU's conversion does.
inline float round_to_fp8(float value, uint32_t dtype) {
  if (dtype == ATTNCHECK_E4M3) return from_e4m3(to_e4m3(std::min(value, 448.0F)));
  return from_e5m2(to_e5m2(std::min(value, 57344.0F)));
}

// With an fp8 Q, multiplies the weights by `weight_factor` and rounds them to that format.
struct Fp8Weights : ServingKernel {
  float weight_factor = 256;
  bool sums_rounded_weights = false;

  virtual float round_weight(float weight) {
    return round_to_fp8(weight * weight_factor, call.q.dtype) / weight_factor;
  }
  virtual void multiply_weights(TileRow weights, float* out) { multiply_values(weights, out); }

  void accumulate_values(TileRow tile_row, PartialSoftmax& partial) override {
    if (!call.q_format) return ServingKernel::accumulate_values(tile_row, partial);
    for (float& weight : tile_row) {
      const float rounded = round_weight(weight);
      partial.sum += sums_rounded_weights ? rounded : weight;
      weight = rounded;
    }
    multiply_weights(tile_row, partial.out);
  }
};

}  // namespace attncheck::catalog
