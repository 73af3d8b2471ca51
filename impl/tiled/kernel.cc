#include "impl/tiled/kernel.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "attncheck/kernel.h"

namespace attncheck::tiled {

// The loops.

template <class Real>
void Kernel<Real>::run_attention(const attncheck_call& arguments, attncheck_reply& reply) {
  call = arguments;
  validate_arguments();
  attend_batch();
  std::snprintf(reply.path, sizeof reply.path, "%s%s", merged_splits_ ? "split keys" : "one pass",
                skipped_tiles_ ? ", tiles skipped" : "");
}

template <class Real>
void Kernel<Real>::validate_arguments() {
  require_consistent(call);
}

template <class Real>
void Kernel<Real>::allocate_buffers() {
  const int64_t count = std::min(tiling.queries, call.q.shape[2]);
  query_storage_.resize(count * (get_head_dim() + 2 * get_v_dim()));
  scores_.resize(count * tiling.keys);
  row_buffer_.resize(std::max({get_head_dim(), call.k.shape[3], get_v_dim(), tiling.keys}));
  queries_.resize(count);
  Real* next = query_storage_.data();
  for (QueryState& entry : queries_) {
    entry.values = next;
    entry.split.out = entry.values + get_head_dim();
    entry.total.out = entry.split.out + get_v_dim();
    next = entry.total.out + get_v_dim();
  }
}

template <class Real>
void Kernel<Real>::attend_batch() {
  allocate_buffers();
  for (sequence = 0; sequence < call.batch; ++sequence) {
    extent = compute_extent();
    attend_sequence();
  }
}

template <class Real>
void Kernel<Real>::attend_sequence() {
  for (kv_head = 0; call.k_new.data && kv_head < get_kv_head_count(); ++kv_head) {
    append_to_cache(call.k_new, call.k);
    append_to_cache(call.v_new, call.v);
  }
  kv_head = -1;
  for (head = 0; head < get_head_count(); ++head) {
    if (const int64_t required_kv_head = get_kv_head(head); required_kv_head != kv_head) {
      kv_head = required_kv_head;
      load_panel(call.k, extent.keys, k_panel);
      load_panel(call.v, extent.keys, v_panel);
    }
    attend_head();
  }
}

template <class Real>
void Kernel<Real>::attend_head() {
  for (int64_t first = 0; first < extent.q_len; first += tiling.queries) {
    block = {first, std::min(first + tiling.queries, extent.q_len)};
    for (int64_t i = block.begin; i < block.end; ++i) {
      load_query(i, get_query_state(i).values);
      get_query_state(i).visible = get_visible_keys(i);
      reset_partial(get_query_state(i).total);
      if (call.sinks) add_sink(get_query_state(i).total);
    }
    attend_block();
  }
}

template <class Real>
void Kernel<Real>::attend_block() {
  const Span keys = get_block_key_range();
  skipped_tiles_ |= keys.begin >= tiling.keys || round_up(keys.end, tiling.keys) < extent.keys.end;
  for (int64_t first = round_down(keys.begin, tiling.split); first < keys.end;
       first += tiling.split) {
    merged_splits_ |= first > keys.begin;
    for (int64_t i = block.begin; i < block.end; ++i) reset_partial(get_query_state(i).split);
    attend_split(intersect_spans(keys, {first, first + tiling.split}));
    for (int64_t i = block.begin; i < block.end; ++i)
      merge_split(get_query_state(i).split, get_query_state(i).total);
  }
  for (int64_t i = block.begin; i < block.end; ++i) {
    write_output(i, get_query_state(i).total);
    if (call.lse.data) write_lse(i, get_query_state(i).total);
    if (call.weights.data) write_weights(i, get_query_state(i).total);
  }
}

template <class Real>
void Kernel<Real>::attend_split(Span keys) {
  for (int64_t first = round_down(keys.begin, tiling.keys); first < keys.end;
       first += tiling.keys) {
    attend_tile(get_tile_keys(first));
  }
}

template <class Real>
void Kernel<Real>::attend_tile(Span keys) {
  for (int64_t i = block.begin; i < block.end; ++i) {
    const TileRow tile_row = get_tile_row(i, keys);
    compute_scores(tile_row);
    update_softmax(tile_row, get_query_state(i).split);
  }
}

template <class Real>
Span Kernel<Real>::get_block_key_range() {
  Span key_range;
  for (int64_t i = block.begin; i < block.end; ++i) {
    const Span keys = get_query_state(i).visible;
    if (keys.empty()) continue;
    key_range = key_range.empty() ? keys
                                  : Span{std::min(key_range.begin, keys.begin),
                                         std::max(key_range.end, keys.end)};
  }
  return key_range;
}

// Memory addressing.

template <class Real>
Extent Kernel<Real>::compute_extent() {
  const Sequence s(call, sequence);
  Extent result{s.q_len, s.kv_len, {s.q_begin, s.q_end}, {s.kv_begin, s.kv_end}, s.kv_begin};
  for (int64_t remaining_count = call.prefix; remaining_count > 0 && result.prefix_end < s.kv_end;
       ++result.prefix_end) {
    if (!call.kv_hole || !call.kv_hole[sequence * s.kv_len + result.prefix_end]) --remaining_count;
  }
  return result;
}

template <class Real>
int64_t Kernel<Real>::get_kv_head(int64_t query_head) {
  return query_head * get_kv_head_count() / get_head_count();
}

template <class Real>
Row Kernel<Real>::get_query_row(const attncheck_tensor& tensor, int64_t i) {
  return Sequence(call, sequence).query_row(tensor, head, i);
}

template <class Real>
Row Kernel<Real>::get_key_row(const attncheck_tensor& tensor, int64_t j) {
  return Sequence(call, sequence).key_row(tensor, kv_head, j);
}

template <class Real>
Row Kernel<Real>::get_mask_row(int64_t i) {
  return row(call.mask, sequence, head, i);
}

template <class Real>
void Kernel<Real>::append_to_cache(const attncheck_tensor& rows, const attncheck_tensor& cache) {
  for (int64_t i = 0; i < extent.q_len; ++i) {
    row(rows, sequence, kv_head, i).load(row_buffer_.data());
    get_key_row(cache, extent.keys.end - extent.q_len + i).store(row_buffer_.data());
  }
}

// Slots outside `keys` are never read, so a NaN in them is never multiplied by a zero weight.
template <class Real>
void Kernel<Real>::load_panel(const attncheck_tensor& tensor, Span keys, Panel<Real>& panel) {
  panel.reset_storage(std::max(keys.end, extent.keys.end), tensor.shape[3]);
  for (int64_t j = keys.begin; j < keys.end; ++j) {
    get_key_row(tensor, j).load(row_buffer_.data());
    Real* column = &panel.at(j, 0);
    for (int64_t d = 0; d < tensor.shape[3]; ++d) column[d * kLanes] = row_buffer_[d];
  }
}

template <class Real>
void Kernel<Real>::load_query(int64_t i, Real* values) {
  get_query_row(call.q, i).load(values);
}

// Scores.

template <class Real>
int64_t Kernel<Real>::get_position(int64_t i) {
  return call.bottom_right ? extent.keys.end - (extent.queries.end - i) : i;
}

template <class Real>
Span Kernel<Real>::get_visible_keys(int64_t i) {
  if (!extent.queries.contains(i)) return {};
  const int64_t query_position = get_position(i);
  Span keys = extent.keys;
  if (call.causal) keys.end = std::min(keys.end, std::max(query_position + 1, extent.prefix_end));
  // Distances are compared first, since the edge of a huge window would overflow.
  if (call.window_left >= 0 && call.window_left < query_position - keys.begin) {
    keys.begin = query_position - call.window_left;
  }
  if (call.window_right >= 0 && call.window_right < keys.end - query_position) {
    keys.end = query_position + call.window_right + 1;
  }
  if (call.chunk > 0) {
    if (query_position < extent.keys.begin) return {};
    const int64_t first = query_position - (query_position - extent.keys.begin) % call.chunk;
    keys = intersect_spans(keys, {first, first + std::min(call.chunk, extent.kv_len)});
  }
  return keys;
}

// A masked score is overwritten with kHidden, not biased, so the key's data cannot affect it.
template <class Real>
void Kernel<Real>::compute_scores(TileRow tile_row) {
  compute_dot_products(tile_row);
  if (call.softcap != 0) apply_softcap(tile_row);
  if (call.alibi_slopes) add_alibi(tile_row);
  if (call.mask.data) apply_mask(tile_row);
  if (call.kv_hole || call.q_document) mask_keys_by_label(tile_row);
  mask_keys_by_position(tile_row);
}

template <class Real>
void Kernel<Real>::compute_dot_products(TileRow tile_row) {
  k_panel.compute_key_products(get_query_state(tile_row.query).values,
                               static_cast<Real>(call.scale), tile_row.keys.begin,
                               tile_row.keys.size(), tile_row.values);
}

template <class Real>
void Kernel<Real>::apply_softcap(TileRow tile_row) {
  const auto limit = static_cast<Real>(call.softcap);
  for (Real& value : tile_row) value = limit * std::tanh(value / limit);
}

template <class Real>
void Kernel<Real>::add_alibi(TileRow tile_row) {
  const Real slope = call.alibi_slopes[head];
  const auto first_key_distance =
      static_cast<int32_t>(get_position(tile_row.query) - tile_row.keys.begin);
  const auto count = static_cast<int32_t>(tile_row.keys.size());
  for (int32_t j = 0; j < count; ++j) {
    tile_row.values[j] -= slope * static_cast<Real>(std::abs(first_key_distance - j));
  }
}

template <class Real>
void Kernel<Real>::apply_mask(TileRow tile_row) {
  const Row mask = get_mask_row(tile_row.query);
  const int64_t count = std::min(tile_row.keys.end, extent.keys.end) - tile_row.keys.begin;
  Real* entries = row_buffer_.data();
  Real* scores = tile_row.values;
  mask.load(entries, tile_row.keys.begin, count);
  if (mask.dtype == ATTNCHECK_BOOL) {
    for (int64_t j = 0; j < count; ++j) entries[j] = entries[j] != 0 ? 0 : kHidden;
  }
  for (int64_t j = 0; j < count; ++j) {
    const Real biased = scores[j] + entries[j];
    scores[j] = entries[j] == kHidden ? kHidden : biased;
  }
}

template <class Real>
void Kernel<Real>::mask_keys_by_label(TileRow tile_row) {
  const Span keys = intersect_spans(tile_row.keys, extent.keys);
  if (call.kv_hole) {
    const uint8_t* holes = call.kv_hole + sequence * extent.kv_len;
    for (int64_t j = keys.begin; j < keys.end; ++j) tile_row[j] = holes[j] ? kHidden : tile_row[j];
  }
  if (call.q_document) {
    const int32_t query_document = call.q_document[sequence * extent.q_len + tile_row.query];
    const int32_t* ids = call.kv_document + sequence * extent.kv_len;
    for (int64_t j = keys.begin; j < keys.end; ++j)
      tile_row[j] = ids[j] == query_document ? tile_row[j] : kHidden;
  }
}

template <class Real>
void Kernel<Real>::mask_keys_by_position(TileRow tile_row) {
  const Span visible = get_query_state(tile_row.query).visible;
  const Span before = intersect_spans(tile_row.keys, {0, visible.begin});
  const Span after = intersect_spans(tile_row.keys, {visible.end, tile_row.keys.end});
  for (int64_t j = before.begin; j < before.end; ++j) tile_row[j] = kHidden;
  for (int64_t j = after.begin; j < after.end; ++j) tile_row[j] = kHidden;
}

// Softmax and results.

template <class Real>
void Kernel<Real>::reset_partial(PartialSoftmax& partial) {
  partial.max = kHidden;
  partial.sum = 0;
  std::fill_n(partial.out, get_v_dim(), Real{0});
}

template <class Real>
void Kernel<Real>::add_sink(PartialSoftmax& total) {
  total.max = call.sinks[head];
  total.sum = total.max == kHidden ? 0 : 1;
}

template <class Real>
void Kernel<Real>::update_softmax(TileRow tile_row, PartialSoftmax& partial) {
  update_max(partial, compute_max(tile_row.values, tile_row.keys.size()));
  // Before the first visible key, partial.max is -inf, and -inf - -inf would be NaN.
  exponentiate_scores(tile_row, partial.max == kHidden ? 0 : partial.max);
  accumulate_values(tile_row, partial);
}

template <class Real>
void Kernel<Real>::update_max(PartialSoftmax& partial, Real score) {
  if (score <= partial.max) return;
  const Real factor = compute_exp(partial.max - score);
  partial.max = score;
  partial.sum *= factor;
  for (int64_t d = 0; d < get_v_dim(); ++d) partial.out[d] *= factor;
}

template <class Real>
void Kernel<Real>::exponentiate_scores(TileRow tile_row, Real max) {
  for (Real& value : tile_row) value = compute_exp(value - max);
}

template <class Real>
void Kernel<Real>::accumulate_values(TileRow tile_row, PartialSoftmax& partial) {
  partial.sum += compute_sum(tile_row.values, tile_row.keys.size());
  v_panel.add_weighted_values(tile_row.values, tile_row.keys.begin, tile_row.keys.size(),
                              partial.out);
}

template <class Real>
void Kernel<Real>::merge_split(PartialSoftmax& split, PartialSoftmax& total) {
  update_max(total, split.max);
  update_max(split, total.max);
  total.sum += split.sum;
  for (int64_t d = 0; d < get_v_dim(); ++d) total.out[d] += split.out[d];
}

template <class Real>
void Kernel<Real>::write_output(int64_t i, const PartialSoftmax& total) {
  for (int64_t d = 0; d < get_v_dim(); ++d)
    row_buffer_[d] = total.sum == 0 ? 0 : total.out[d] / total.sum;
  get_query_row(call.out, i).store(row_buffer_.data());
}

template <class Real>
void Kernel<Real>::write_lse(int64_t i, const PartialSoftmax& total) {
  const Real lse = total.max + std::log(total.sum);
  get_query_row(call.lse, i).store(&lse);
}

// Recomputes the scores in a second pass, since normalization needs the final total.sum.
template <class Real>
void Kernel<Real>::write_weights(int64_t i, const PartialSoftmax& total) {
  const Row weights = get_query_row(call.weights, i);
  for (int64_t first = 0; first < weights.size; first += tiling.keys) {
    const TileRow tile_row = get_tile_row(i, get_tile_keys(first));
    std::fill_n(tile_row.values, tiling.keys, Real{0});
    if (total.sum != 0 && !tile_row.keys.empty()) {
      compute_scores(tile_row);
      exponentiate_scores(tile_row, total.max);
      for (Real& value : tile_row) value /= total.sum;
    }
    weights.store(tile_row.values, first, std::min(tiling.keys, weights.size - first));
  }
}

template class Kernel<float>;
template class Kernel<double>;

}  // namespace attncheck::tiled
