// A bundled backend, used as the attention kernel of a model.
#pragma once

#include <cstdint>
#include <string>

#include "attncheck/backend.h"

namespace attncheck::models {

inline constexpr int64_t kHeads = 2;
inline constexpr int64_t kHeadDim = 8;

// Receives contiguous tensors and a full-shape additive mask, in the widest supported dtype.
struct AttentionKernel {
  // `name` is the file name of a plugin in this plugin's directory. Throws if that plugin is
  // missing, unavailable or does not support an additive mask.
  explicit AttentionKernel(const std::string& name);

  // Throws if the kernel fails.
  void run_attention(const attncheck_call& call) const;

  const attncheck_backend& backend;
  uint32_t dtype = 0;
  uint32_t mask_dtype = 0;
  bool returns_weights = false;
};

}  // namespace attncheck::models
