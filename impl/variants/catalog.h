// A plugin containing many subclasses of the tiled kernel, each registered next to its definition.
#pragma once

#include <concepts>
#include <cstdint>

#include "impl/tiled/training_kernel.h"

namespace attncheck::catalog {

using Kernel = tiled::Kernel<float>;
using TrainingKernel = tiled::TrainingKernel<float>;
using Panel = tiled::Panel<float>;
using tiled::Extent;
using tiled::kLanes;
using tiled::round_down;
using tiled::round_up;
using tiled::Span;

struct KernelOptions {
  const char* declares = nullptr;
  // Float32 arithmetic is too imprecise for float64 tensors.
  const char* supports = "dtype!=f64 k_dtype!=f64 v_dtype!=f64 out_dtype!=f64";
  double timeout = 0;
  double effort = 0;  // The fraction of the default case count for a slow kernel, or 0 for all.
  const char* takes = "all";
};

using AttentionFunction = void (*)(const attncheck_call&, attncheck_reply&);
void register_kernel(const char* kind, const char* name, const char* description,
                     const KernelOptions& options, AttentionFunction attention_function);

// Defining a constant of this type registers kernel K in the plugin.
template <class K>
struct RegisteredKernel {
  RegisteredKernel(const char* kind, const char* name, const char* description,
                   KernelOptions options = {}) {
    if (std::derived_from<K, TrainingKernel>) options.takes = tiled::kTrainingArguments;
    register_kernel(
        kind, name, description, options,
        [](const attncheck_call& call, attncheck_reply& reply) { K().run_attention(call, reply); });
  }
};

inline constexpr float kLog2E = 1.44269504F;

inline bool is_16_bit(uint32_t dtype) { return element_bytes(dtype) == 2; }

// Returns `value` rounded to `dtype` if that is a 16-bit type, and unchanged otherwise.
inline float round_to_dtype(float value, uint32_t dtype) {
  if (dtype == ATTNCHECK_F16) return from_f16(to_f16(value));
  return dtype == ATTNCHECK_BF16 ? from_bf16(to_bf16(value)) : value;
}

}  // namespace attncheck::catalog
