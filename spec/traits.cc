#include "spec/traits.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "attncheck/tensor.h"
#include "spec/dtype.h"
#include "spec/symmetry.h"

namespace attncheck {
namespace {

double count_scores(const Case& c) { return 1.0 * c.batch * c.heads * c.q_len * c.kv_len; }

bool has_score_grid(const Case& c) { return has_mask_tensor(c) || c.sparse != Sparse::kNone; }

double count_elements(const Case& c) {
  const double key_slots = c.kv_len + c.spare + 3 * c.page_size;
  return 1.0 * c.batch * (1.0 * c.heads * c.q_len + key_slots * c.kv_heads()) *
         (c.head_dim + c.v_dim);
}

double count_mask_elements(const Case& c) {
  const auto [batch, heads, queries, keys] = get_mask_tensor_shape(c);
  return has_mask_tensor(c) ? 1.0 * batch * heads * queries * keys : 0;
}

// Kernels and the oracle skip most tiles above the diagonal of a square causal mask.
double estimate_computed_fraction(const Case& c) {
  return c.causal && c.q_len == c.kv_len && !has_mask_tensor(c) ? 0.55 : 1;
}

// The oracle needs no mask tensor for the base problem.
Case make_oracle_case(const Case& c) {
  Case base = make_base_case(c);
  if (c.dense == Dense::kNone && c.bias == Bias::kNone) base.spelling = MaskEncoding::kFlags;
  return base;
}

double estimate_symmetric_memory_bytes(const Case& c) {
  const bool has_gaps = std::ranges::any_of(kLayoutFields, [&](Layout Case::* layout) {
    return c.*layout == Layout::kFused || c.*layout == Layout::kStepped;
  });
  // The problem and the staged call each hold the inputs, and packing or paging makes a third copy.
  const double copy_count = 2 + (c.packed || c.page_size > 0 ? 1 : 0) + (has_gaps ? 2 : 0);
  const double element_count =
      count_elements(c) * copy_count * (c.backward ? 2 : 1) + 2 * count_mask_elements(c);
  return element_count * element_bytes(get_dtype_info(c.dtype).code) +
         estimate_memory_bytes(make_oracle_case(c));
}

// Estimates the number of sparse memory pages that the tensors access.
double estimate_far_pages(const Case& c) {
  const auto count_pages = [](Layout layout, std::initializer_list<int64_t> sizes) -> int64_t {
    if (layout != Layout::kFar || std::ranges::any_of(sizes, is_short_axis)) return 0;
    return std::max(sizes);
  };
  const auto count_query_pages = [&](Layout layout) {
    return count_pages(layout, {c.batch, c.heads, c.q_len});
  };
  const auto count_key_pages = [&](Layout layout) {
    return c.page_size > 0 ? 0 : count_pages(layout, {c.batch, c.kv_heads(), c.kv_len});
  };
  return count_query_pages(c.q_layout) + count_query_pages(c.out_layout) +
         count_query_pages(c.mask_layout) + count_key_pages(c.k_layout) +
         count_key_pages(c.v_layout);
}

}  // namespace

uint32_t get_gradient_bits(const Case& c) {
  constexpr uint32_t kQ = ATTNCHECK_DQ, kK = ATTNCHECK_DK, kV = ATTNCHECK_DV;
  constexpr uint32_t kSubsets[] = {kQ | kK | kV, kQ, kK, kV, kQ | kK, kQ | kV, kK | kV, 0};
  if (!c.backward) return 0;
  return kSubsets[static_cast<int>(c.grads)] | (c.dmask ? ATTNCHECK_DMASK : 0) |
         (c.dsinks ? ATTNCHECK_DSINKS : 0);
}

Case remove_backward_pass(Case c) {
  c.backward = c.dmask = c.dsinks = c.dlse = false;
  c.grads = {};
  c.dout = {};
  c.dout_layout = {};
  return c;
}

std::array<int64_t, 4> get_mask_tensor_shape(const Case& c) {
  const auto get_axis_length = [&](MaskAxis axis, int64_t size) {
    return c.mask_shape & axis ? 1 : size;
  };
  return {get_axis_length(kMaskBatch, c.batch), get_axis_length(kMaskHeads, c.heads),
          get_axis_length(kMaskQueries, c.q_len), get_axis_length(kMaskKeys, c.kv_len)};
}

int64_t get_varying_mask_axes(const Case& c) {
  int64_t axes = 0;
  if (has_materialized_padding(c) && has_key_pads(c)) axes |= kMaskBatch | kMaskKeys;
  if (has_materialized_padding(c) && has_query_pads(c)) axes |= kMaskBatch | kMaskQueries;
  if (has_materialized_rules(c) && has_position_rule(c)) axes |= kMaskQueries | kMaskKeys;
  if (has_materialized_rules(c) && c.doc_len > 0) axes |= kMaskBatch | kMaskQueries | kMaskKeys;
  if (c.batch == 1) axes &= ~kMaskBatch;
  if (c.q_len == 1) axes &= ~kMaskQueries;
  return axes;
}

void expand_mask_shape(Case& c) {
  c.mask_shape &= ~get_varying_mask_axes(c);
  c.mask_rank = std::max<int64_t>(c.mask_rank, std::bit_width(~c.mask_shape & 15UL));
}

double get_mask_fill(const Case& c) {
  if (!has_finite_fill(c)) return -HUGE_VAL;
  return c.spelling == MaskEncoding::kFill ? -1e9 : -get_dtype_info(c.mask_dtype).largest;
}

double estimate_kernel_cost_ns(const Case& c) {
  const double per_pair =
      4 + (c.head_dim + c.v_dim) / 8.0 + (has_mask_tensor(c) ? 2 : 0) + (c.softcap > 0 ? 12 : 0);
  const double forward =
      count_scores(c) * estimate_computed_fraction(c) * per_pair + count_elements(c) * 1.5;
  return c.backward ? 4 * forward : forward;
}

double estimate_symmetric_check_cost_ns(const Case& c) {
  return count_elements(c) * (c.backward ? 4 : 1.5) + count_mask_elements(c) * 3 +
         estimate_far_pages(c) * 2000 +
         0.5 * estimate_computed_fraction(c) * estimate_cost_ns(make_oracle_case(c));
}

double estimate_cost_ns(const Case& c) {
  if (c.symmetric) return estimate_kernel_cost_ns(c) + estimate_symmetric_check_cost_ns(c);
  const double columns =
      c.head_dim + c.v_dim * (c.latent == Latent::kQv ? 2 : 1) + (c.weights ? c.kv_len : 0);
  const double per_pair = 12 + columns / 2 + (has_score_grid(c) ? 6 : 0) + (c.softcap > 0 ? 12 : 0);
  const double rows = 1.0 * c.batch * (1.0 * c.heads * c.q_len + 1.0 * c.kv_heads() * c.kv_len);
  const double forward =
      count_scores(c) * per_pair + count_elements(c) * (has_encoded_inputs(c) ? 10 : 4) +
      3.0 * c.batch * c.heads * c.q_len * c.top_k + rows * 60 + estimate_far_pages(c) * 2000;
  return c.backward ? 4 * forward + count_elements(c) * 10 : forward;
}

double estimate_memory_bytes(const Case& c) {
  if (c.symmetric) return estimate_symmetric_memory_bytes(c);
  // A property holds a few copies of the tensors, and a layout may triple one.
  const double per_pair = (has_score_grid(c) ? 24 : 0) + (c.weights ? 48 : 0) + (c.dmask ? 32 : 0);
  const double gradients = c.backward ? count_elements(c) * 48 : 0;
  const double outputs = 1.0 * c.batch * c.heads * c.q_len * (c.v_dim + 1);
  const double decoded = has_encoded_inputs(c) ? count_elements(c) * 16 : 0;
  const double index_lists = 8.0 * c.batch * c.kv_heads() * c.q_len * c.top_k;
  return decoded + index_lists +
         count_elements(c) * 6 * element_bytes(get_dtype_info(c.dtype).code) + outputs * 48 +
         gradients + count_scores(c) * per_pair + (c.weights ? 8.0 * c.kv_len * c.kv_len : 0);
}

}  // namespace attncheck
