// Quantities that are computed from a Case without building its tensors.
#pragma once

#include <array>
#include <cstdint>

#include "spec/case.h"

namespace attncheck {

inline bool has_mask_tensor(const Case& c) { return c.spelling != MaskEncoding::kFlags; }
inline bool has_finite_fill(const Case& c) { return c.spelling >= MaskEncoding::kFill; }
inline bool has_materialized_rules(const Case& c) {
  return has_mask_tensor(c) && c.fold == MaterializedRules::kAll;
}
inline bool has_materialized_padding(const Case& c) {
  return has_mask_tensor(c) && c.fold != MaterializedRules::kNone;
}
inline bool has_window(const Case& c) { return c.window_left >= 0 || c.window_right >= 0; }
inline bool has_position_rule(const Case& c) { return c.causal || has_window(c) || c.chunk > 0; }
inline bool has_key_pads(const Case& c) { return c.pad_right + c.pad_left + c.holes > 0; }
inline bool has_query_pads(const Case& c) { return c.q_pad_right + c.q_pad_left > 0; }

inline bool is_quantized(const Case& c) {
  return c.k_format != Format::kNone || c.v_format != Format::kNone;
}
// Returns whether the arrays of the problem differ from the Q, K and V of plain attention.
inline bool has_encoded_inputs(const Case& c) {
  return is_quantized(c) || c.latent != Latent::kNone || c.rotary != Rotary::kNone;
}

// Returns kv_len, rounded up to whole pages.
inline int64_t get_cache_capacity(const Case& c) {
  return c.page_size == 0 ? c.kv_len : (c.kv_len + c.page_size - 1) / c.page_size * c.page_size;
}

// Returns whether the backend must compute query positions.
inline bool passes_position(const Case& c) {
  return c.alibi || (has_position_rule(c) && !has_materialized_rules(c));
}

// Returns attncheck_call::gradients.
uint32_t get_gradient_bits(const Case& c);

// Returns `c` without its backward pass.
Case remove_backward_pass(Case c);

// The mask tensor's own shape, with size 1 along its broadcast axes.
std::array<int64_t, 4> get_mask_tensor_shape(const Case& c);

// Returns the MaskAxis bits along which the rules materialized in the mask tensor vary.
int64_t get_varying_mask_axes(const Case& c);

// Updates `c.mask_shape` and `c.mask_rank` to include every axis along which the rules vary.
void expand_mask_shape(Case& c);

// Returns the value of an additive mask at a hidden key.
double get_mask_fill(const Case& c);

// The far layout prefers a short axis for its large stride, since each index accesses a new page.
inline bool is_short_axis(int64_t size) { return size >= 2 && size <= 64; }

// Returns a rough estimate of the time for one call and its check, in nanoseconds.
double estimate_cost_ns(const Case& c);

// The two parts of estimate_cost_ns() for a symmetric case: a CPU kernel's, and the suite's own.
double estimate_kernel_cost_ns(const Case& c);
double estimate_symmetric_check_cost_ns(const Case& c);

// Returns an estimate of the peak memory needed to check `c`.
double estimate_memory_bytes(const Case& c);
inline constexpr double kMemoryLimit = 8.0 * (1 << 30);

}  // namespace attncheck
