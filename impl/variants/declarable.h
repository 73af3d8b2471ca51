// Kernels that conform only with the declaration in their comment, and are faulty without it.
#pragma once

#include <algorithm>
#include <cmath>

#include "impl/variants/catalog.h"

namespace attncheck::catalog {

// precision=rounded_q
struct RoundedQ : Kernel {
  void load_query(int64_t i, float* values) override {
    Kernel::load_query(i, values);
    for (int64_t d = 0; d < get_head_dim(); ++d) {
      values[d] = round_to_dtype(values[d] * static_cast<float>(call.scale), call.q.dtype);
    }
  }
  void compute_dot_products(TileRow tile_row) override {
    k_panel.compute_key_products(get_query_state(tile_row.query).values, 1, tile_row.keys.begin,
                                 tile_row.keys.size(), tile_row.values);
  }
};

// precision=rounded_scores
struct RoundedScores : Kernel {
  void compute_scores(TileRow tile_row) override {
    Kernel::compute_scores(tile_row);
    for (float& value : tile_row) value = round_to_dtype(value, call.q.dtype);
  }
};

// precision=tf32
struct Tf32 : Kernel {
  static float round_to_tf32(float value) {
    if (!std::isfinite(value)) return value;
    return detail::float_of((detail::bits_of(value) + 0x1000) & ~0x1fffU);
  }
  void load_query(int64_t i, float* values) override {
    Kernel::load_query(i, values);
    for (int64_t d = 0; d < get_head_dim(); ++d) values[d] = round_to_tf32(values[d]);
  }
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    Kernel::load_panel(tensor, keys, panel);
    for (float& value : panel.get_elements()) value = round_to_tf32(value);
  }
  void accumulate_values(TileRow tile_row, PartialSoftmax& partial) override {
    partial.sum += tiled::compute_sum(tile_row.values, tile_row.keys.size());
    if (call.v.dtype == ATTNCHECK_F32) {
      for (float& value : tile_row) value = round_to_tf32(value);
    }
    v_panel.add_weighted_values(tile_row.values, tile_row.keys.begin, tile_row.keys.size(),
                                partial.out);
  }
};

// Base for kernels that round a normalized partial result to V's dtype.
struct RoundedPartialKernel : Kernel {
  void round_partial_to_v_dtype(PartialSoftmax& partial) const {
    for (int64_t d = 0; partial.sum != 0 && d < get_v_dim(); ++d) {
      partial.out[d] = round_to_dtype(partial.out[d] / partial.sum, call.v.dtype) * partial.sum;
    }
  }
};

// precision=narrow_accumulator
struct NarrowAccumulator : RoundedPartialKernel {
  NarrowAccumulator() { tiling = {.keys = 32, .split = 1 << 30}; }
  void accumulate_values(TileRow tile_row, PartialSoftmax& partial) override {
    Kernel::accumulate_values(tile_row, partial);
    if (is_16_bit(call.v.dtype)) round_partial_to_v_dtype(partial);
  }
};

// empty_rows=nan
struct NanEmptyRows : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    Kernel::write_output(i, {total.max, total.sum == 0 ? NAN : total.sum, total.out});
  }
  void write_weights(int64_t i, const PartialSoftmax& total) override {
    if (total.sum != 0) return Kernel::write_weights(i, total);
    const Row weights = get_query_row(call.weights, i);
    for (int64_t j = 0; j < weights.size; ++j) weights.set(j, NAN);
  }
};

// lse_base=2
struct Base2Lse : Kernel {
  void write_lse(int64_t i, const PartialSoftmax& total) override {
    get_query_row(call.lse, i).set(0, total.max / std::log(2.0) + std::log2(total.sum));
  }
};

// alibi=signed
struct SignedAlibi : Kernel {
  void add_alibi(TileRow tile_row) override {
    const int64_t query_position = get_position(tile_row.query);
    for (int64_t j = tile_row.keys.begin; j < tile_row.keys.end; ++j) {
      tile_row[j] += call.alibi_slopes[head] * static_cast<float>(j - query_position);
    }
  }
};

// nan_in_cache=leaks
struct LoadsWholeLanes : Kernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    const int64_t limit = call.page_table ? round_up(keys.end, tensor.shape[2]) : extent.kv_len;
    keys.end = std::min(round_up(keys.end, kLanes), limit);
    Kernel::load_panel(tensor, keys, panel);
  }
};

// Conforms without a declaration.
struct ReversedTiles : Kernel {
  ReversedTiles() { tiling.split = 1 << 30; }
  void attend_split(Span keys) override {
    for (int64_t end = round_up(keys.end, tiling.keys); end > keys.begin; end -= tiling.keys) {
      attend_tile(get_tile_keys(end - tiling.keys));
    }
  }
};

// repeatable=no
struct Unrepeatable : ReversedTiles {
  static inline uint32_t call_count = 0;
  const bool is_reversed = ++call_count % 2 == 0;
  void attend_split(Span keys) override {
    if (is_reversed) return ReversedTiles::attend_split(keys);
    Kernel::attend_split(keys);  // NOLINT(bugprone-parent-virtual-call): the forward order.
  }
};

}  // namespace attncheck::catalog
