// Alternative steps of the backward pass. The base class is virtual, so that a kernel can inherit
// several. A kernel whose comment names a declaration is faulty without it.
#pragma once

#include <algorithm>
#include <cmath>

#include "impl/variants/declarable.h"

namespace attncheck::catalog {

// The tests and benchmarks run kernels of these kinds only on cases with gradients or dropout.
inline constexpr const char* kBackwardKind = "backward";
inline constexpr const char* kDropoutKind = "dropout";

template <class Range>
void round_elements(Range&& values, uint32_t dtype) {
  if (!is_16_bit(dtype)) return;
  for (float& value : values) value = round_to_dtype(value, dtype);
}

// Rounds `sums` as if they were stored in `dtype` after a multiplication by `scale`.
inline void round_scaled_sums(float* sums, int64_t count, double scale, uint32_t dtype) {
  if (!is_16_bit(dtype) || scale == 0) return;
  const auto factor = static_cast<float>(scale);
  for (int64_t n = 0; n < count; ++n) sums[n] = round_to_dtype(sums[n] * factor, dtype) / factor;
}

// P and dS are rounded to an input type before their matrix products, and before the scale.
struct RoundedOperands : virtual TrainingKernel {
  void multiply_values(TileRow weights, float* out) override {
    round_elements(weights, call.v.dtype);
    TrainingKernel::multiply_values(weights, out);
  }
  void differentiate_row(int64_t i, Span keys) override {
    TrainingKernel::differentiate_row(i, keys);
    round_elements(get_tile_row(i, keys), call.v.dtype);
    round_score_gradients(get_gradient_row(i, keys));
  }
  virtual void round_score_gradients(TileRow gradients) { round_elements(gradients, call.q.dtype); }
};

// delta is the sum of P * dP, from one more pass over the keys.
struct DeltaFromWeights : virtual TrainingKernel {
  float compute_delta(int64_t i) override {
    const Span visible = get_query_state(i).visible;
    float delta = 0;
    for (int64_t first = round_down(visible.begin, tiling.keys);
         !visible.empty() && first < visible.end; first += tiling.keys) {
      const Span keys = get_tile_keys(first);
      const TileRow weights = get_tile_row(i, keys), gradients = get_gradient_row(i, keys);
      recompute_weights(weights);
      compute_weight_gradients(gradients);
      if (call.dropout > 0) {
        const TileRow factors = compute_keep_factors(i, keys);
        for (int64_t j = keys.begin; j < keys.end; ++j) gradients[j] *= factors[j];
      }
      for (int64_t j = keys.begin; j < keys.end; ++j) delta += weights[j] * gradients[j];
    }
    return delta;
  }
};

// precision=rounded_dp
struct RoundedWeightGradients : virtual TrainingKernel {
  void compute_weight_gradients(TileRow gradients) override {
    TrainingKernel::compute_weight_gradients(gradients);
    round_elements(gradients, call.v.dtype);
  }
};

// precision=rounded_q. As in Triton's tutorial, only the backward pass multiplies K by
// scale * log2(e) and rounds it.
struct RoundedKInBackward : virtual TrainingKernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    TrainingKernel::load_panel(tensor, keys, panel);
    if (!call.is_backward || &panel != &k_panel) return;
    round_scaled_sums(panel.get_elements().data(), std::ssize(panel.get_elements()),
                      call.scale * kLog2E, tensor.dtype);
  }
};

// precision=tf32, for the products of the backward pass only.
struct Tf32InBackward : virtual TrainingKernel {
  static void round_to_tf32(float* values, int64_t count) {
    std::transform(values, values + count, values, Tf32::round_to_tf32);
  }
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    TrainingKernel::load_panel(tensor, keys, panel);
    if (call.is_backward)
      round_to_tf32(panel.get_elements().data(), std::ssize(panel.get_elements()));
  }
  void load_query_gradient(int64_t i) override {
    TrainingKernel::load_query_gradient(i);
    round_to_tf32(get_query_state(i).values, get_head_dim());
    round_to_tf32(get_query_gradient(i).query, get_head_dim());
    round_to_tf32(get_query_gradient(i).dout, get_v_dim());
  }
  void differentiate_row(int64_t i, Span keys) override {
    TrainingKernel::differentiate_row(i, keys);
    round_to_tf32(get_tile_row(i, keys).values, keys.size());
    round_to_tf32(get_gradient_row(i, keys).values, keys.size());
  }
};

// precision=narrow_accumulator. The `Gradients` are stored in their own types after each tile.
template <uint32_t Gradients>
struct NarrowGradientSums : virtual TrainingKernel {
  void differentiate_tile(Span keys) override {
    TrainingKernel::differentiate_tile(keys);
    for (int64_t i = block.begin; (Gradients & ATTNCHECK_DQ) && i < block.end; ++i)
      round_scaled_sums(get_query_gradient(i).dq, get_head_dim(), call.scale, call.q.dtype);
    if (Gradients & ATTNCHECK_DK) {
      round_scaled_sums(&dk_panel.at(keys.begin, 0), keys.size() * get_head_dim(), call.scale,
                        call.k.dtype);
    }
    if (Gradients & ATTNCHECK_DV)
      round_scaled_sums(&dv_panel.at(keys.begin, 0), keys.size() * get_v_dim(), 1, call.v.dtype);
  }
};

// unrepeatable=dq,dmask. Like atomic additions, the tiles of keys arrive in a varying order.
struct VaryingTileOrder : virtual TrainingKernel {
  void differentiate_batch() override {
    static uint32_t call_count = 0;
    is_reversed = ++call_count % 2 == 0;
    TrainingKernel::differentiate_batch();
  }
  void differentiate_block() override {
    if (!is_reversed) return TrainingKernel::differentiate_block();
    const Span keys = get_block_key_range();
    for (int64_t end = round_up(keys.end, tiling.keys); end > keys.begin; end -= tiling.keys)
      differentiate_tile(get_tile_keys(end - tiling.keys));
  }
  bool is_reversed = false;
};

}  // namespace attncheck::catalog
