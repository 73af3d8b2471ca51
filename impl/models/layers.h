// The parts of a transformer, with seeded weights. Hidden states are [batch, positions, kWidth].
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "attncheck/model.h"
#include "impl/models/kernel.h"

namespace attncheck::models {

inline constexpr int64_t kWidth = kHeads * kHeadDim;

attncheck_tensor make_tensor_view(const at::Tensor& tensor);

// Generates pseudorandom parameters that are identical on every platform.
class ParameterInitializer {
 public:
  explicit ParameterInitializer(const AttentionKernel& kernel) : kernel(kernel) {}

  // Returns uniformly distributed values with mean 0 and the given `standard_deviation`.
  at::Tensor make_random_matrix(int64_t row_count, int64_t column_count, double standard_deviation);

  const AttentionKernel& kernel;

 private:
  uint64_t sample_count_ = 0;
};

struct Linear {
  Linear(ParameterInitializer& initializer, int64_t input_size, int64_t output_size);
  at::Tensor operator()(const at::Tensor& x) const { return x.matmul(weight) + bias; }

  at::Tensor weight;
  at::Tensor bias;
};

at::Tensor apply_layer_norm(const at::Tensor& x);

// Both are [batch, heads, keys, head size], or undefined before the first call.
struct KeysAndValues {
  at::Tensor k;
  at::Tensor v;
};

// Collects each layer's attention weights if `is_enabled` is set.
struct WeightLog {
  bool is_enabled = false;
  std::vector<at::Tensor> tensors;
  std::vector<attncheck_weights> views;
};

class MultiHeadAttention {
 public:
  MultiHeadAttention(ParameterInitializer& initializer, int32_t role);

  // Projects `x` to keys and values, and appends them to `cache`.
  void append_to_cache(const at::Tensor& x, KeysAndValues& cache) const;
  // `mask` is additive, [batch, 1, queries, keys].
  at::Tensor operator()(const at::Tensor& x, const KeysAndValues& cache, const at::Tensor& mask,
                        WeightLog& log) const;

 private:
  const AttentionKernel& kernel_;
  int32_t role_;
  Linear q_, k_, v_, out_;
};

struct LayerCache {
  KeysAndValues self;
  KeysAndValues source;
};

// The inputs shared by all layers of a stack in one forward call.
struct LayerContext {
  at::Tensor mask;
  at::Tensor encoded;  // undefined without a source
  at::Tensor cross_mask;
};

// Self-attention, optional cross-attention, and a feed-forward network. Each normalizes its input
// and adds its output to the residual stream.
class Layer {
 public:
  Layer(ParameterInitializer& initializer, int32_t role, bool has_cross_attention);

  at::Tensor apply_self_attention(const at::Tensor& x, const at::Tensor& mask, LayerCache& cache,
                                  WeightLog& log) const;
  at::Tensor operator()(at::Tensor x, const LayerContext& context, LayerCache& cache,
                        WeightLog& log) const;

 private:
  MultiHeadAttention self_;
  std::optional<MultiHeadAttention> cross_;
  Linear up_, down_;
};

}  // namespace attncheck::models
