#include "impl/tiled/serving_kernel.h"

#include <algorithm>

#include "attncheck/kernel.h"

namespace attncheck::tiled {

template <class Real>
void ServingKernel<Real>::append_to_cache(const attncheck_tensor& rows,
                                          const attncheck_tensor& cache) {
  if (!call.rotary || &cache != &call.k) return Base::append_to_cache(rows, cache);
  std::vector<Real> values(rows.shape[3]);
  for (int64_t i = 0; i < extent.q_len; ++i) {
    row(rows, sequence, kv_head, i).load(values.data());
    rotate_row(get_key_table_row(i), values);
    get_key_row(cache, get_first_new_slot() + i).store(values.data());
  }
}

template <class Real>
void ServingKernel<Real>::load_panel(const attncheck_tensor& tensor, Span keys,
                                     Panel<Real>& panel) {
  const Cache cache = get_cache(&panel == &k_panel);
  if (cache.format == ATTNCHECK_FORMAT_NONE) return Base::load_panel(tensor, keys, panel);
  panel.reset_storage(std::max(keys.end, extent.keys.end), tensor.shape[3]);
  std::vector<Real> values(tensor.shape[3]);
  for (int64_t j = keys.begin; j < keys.end; ++j) {
    load_codes(cache, j, values);
    if (cache.descale.data) apply_descales(cache, j, values);
    for (int64_t d = 0; d < tensor.shape[3]; ++d) panel.at(j, d) = values[d];
  }
}

template <class Real>
void ServingKernel<Real>::load_query(int64_t i, Real* values) {
  Base::load_query(i, values);
  const Values query(values, call.q.shape[3]);
  if (call.q_descale.data) {
    const Real descale = get_query_descale();
    for (Real& value : query) value *= descale;
  }
  if (call.rotary) rotate_row(get_query_table_row(i), query);
  if (call.qv.data) {
    qv_rows_.resize(block.size() * get_v_dim());
    load_qv(i, get_qv(i));
  }
  if (!is_sparse()) return;
  selections_.resize(block.size() * extent.kv_len);
  std::ranges::fill(get_selection(i), 0);
  if (call.indices.data) select_listed_keys(i, get_selection(i));
  if (call.block_mask.data) select_blocks(i, get_selection(i));
  if (call.tree_mask.data) select_ancestors(i, get_selection(i));
}

template <class Real>
void ServingKernel<Real>::compute_dot_products(TileRow tile_row) {
  Base::compute_dot_products(tile_row);
  if (call.qv.data) add_qv_products(tile_row);
}

template <class Real>
void ServingKernel<Real>::mask_keys_by_position(TileRow tile_row) {
  Base::mask_keys_by_position(tile_row);
  if (!is_sparse()) return;
  const Selection selection = get_selection(tile_row.query);
  const Span keys = intersect_spans(tile_row.keys, extent.keys);
  for (int64_t j = keys.begin; j < keys.end; ++j)
    tile_row[j] = selection[j] ? tile_row[j] : kHidden;
}

// Quantized inputs.

template <class Real>
void ServingKernel<Real>::load_codes(const Cache& cache, int64_t j, Values values) {
  get_key_row(cache.codes, j).load(values.data());
}

template <class Real>
void ServingKernel<Real>::apply_descales(const Cache& cache, int64_t j, Values values) {
  const Row descales = get_descale_row(cache, j);
  const int64_t column_count = std::ssize(values) / descales.size;
  for (int64_t index = 0; index < descales.size; ++index) {
    const auto descale = static_cast<Real>(descales[index]);
    for (Real& value : values.subspan(index * column_count, column_count)) value *= descale;
  }
}

template <class Real>
Row ServingKernel<Real>::get_descale_row(const Cache& cache, int64_t j) {
  return Sequence(call, sequence).descale_row(cache.descale, cache.format, kv_head, j);
}

template <class Real>
Real ServingKernel<Real>::get_query_descale() {
  return static_cast<Real>(row(call.q_descale, sequence, kv_head, 0)[0]);
}

// Latent attention.

template <class Real>
void ServingKernel<Real>::load_qv(int64_t i, Values values) {
  get_query_row(call.qv, i).load(values.data());
  const Real descale = call.q_descale.data ? get_query_descale() : 1;
  for (Real& value : values) value *= descale;
}

template <class Real>
void ServingKernel<Real>::add_qv_products(TileRow tile_row) {
  qv_products_.resize(tiling.keys);
  v_panel.compute_key_products(get_qv(tile_row.query).data(), static_cast<Real>(call.scale),
                               tile_row.keys.begin, tile_row.keys.size(), qv_products_.data());
  for (int64_t j = 0; j < tile_row.keys.size(); ++j) tile_row.values[j] += qv_products_[j];
}

// Sparse patterns.

template <class Real>
Row ServingKernel<Real>::get_index_list(int64_t i) {
  return Sequence(call, sequence).query_row(call.indices, kv_head, i);
}

template <class Real>
void ServingKernel<Real>::select_listed_keys(int64_t i, Selection selection) {
  const Row list = get_index_list(i);
  for (int64_t n = 0; n < list.size; ++n) {
    const int32_t j = static_cast<const int32_t*>(list.data)[n * list.stride];
    if (j >= 0 && j < extent.kv_len) selection[j] = 1;
  }
}

template <class Real>
void ServingKernel<Real>::select_blocks(int64_t i, Selection selection) {
  const Row flags = row(call.block_mask, sequence, head, i / call.q_block);
  for (int64_t first = 0; first < extent.keys.end; first += call.kv_block) {
    if (flags[first / call.kv_block] != 0)
      std::fill_n(&selection[first], std::min(call.kv_block, extent.keys.end - first), 1);
  }
}

template <class Real>
void ServingKernel<Real>::select_ancestors(int64_t i, Selection selection) {
  const int64_t root = extent.keys.end - extent.queries.end;
  std::fill_n(selection.begin(), root, 1);
  row(call.tree_mask, sequence, 0, i).load(selection.data() + root, 0, extent.queries.end);
}

// Rotary embeddings.

template <class Real>
void ServingKernel<Real>::rotate_row(int64_t table_row, Values values) {
  const Row cosines = row(call.rotary_cos, 0, 0, table_row);
  const Row sines = row(call.rotary_sin, 0, 0, table_row);
  for (int64_t pair = 0; pair < get_pair_count(); ++pair) {
    const auto [x, y] = get_pair_columns(pair);
    rotate_pair(static_cast<Real>(cosines[pair]), static_cast<Real>(sines[pair]), values[x],
                values[y]);
  }
}

template <class Real>
void ServingKernel<Real>::rotate_pair(Real cosine, Real sine, Real& x, Real& y) {
  const Real rotated_x = x * cosine - y * sine;
  y = x * sine + y * cosine;
  x = rotated_x;
}

template <class Real>
std::pair<int64_t, int64_t> ServingKernel<Real>::get_pair_columns(int64_t pair) {
  if (call.rotary == ATTNCHECK_ROTARY_INTERLEAVED) return {2 * pair, 2 * pair + 1};
  return {pair, pair + get_pair_count()};
}

template <class Real>
int64_t ServingKernel<Real>::get_query_table_row(int64_t i) {
  const bool has_own_row = call.causal || call.window_left >= 0 || call.window_right >= 0;
  return get_first_new_slot() + (has_own_row ? i : 0);
}

template <class Real>
int64_t ServingKernel<Real>::get_key_table_row(int64_t i) {
  return get_first_new_slot() + i;
}

template class ServingKernel<float>;
template class ServingKernel<double>;

}  // namespace attncheck::tiled
