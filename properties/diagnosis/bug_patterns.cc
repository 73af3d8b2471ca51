#include "properties/diagnosis/bug_patterns.h"

#include <algorithm>

#include "spec/traits.h"

namespace attncheck {
namespace {

// Replaces all mask rules with a dense mask whose elements are compute_bias(b, h, i, j).
template <class BiasFunction>
void replace_with_dense_mask(Problem& p, BiasFunction compute_bias) {
  Array dense(ATTNCHECK_F64, {p.c.batch, p.c.heads, p.c.q_len, p.c.kv_len});
  for_each_row(dense.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    for (int64_t j = 0; j < p.c.kv_len; ++j)
      dense.get_row(b, h, i).set(j, compute_bias(b, h, i, j));
  });
  p.mask.drop_position_rules();
  p.mask.drop_documents();
  if (p.slopes.empty()) p.mask.drop_padding();
  p.mask.dense = std::move(dense);
}

double get_bias(const Mask& mask, int64_t b, int64_t h, int64_t i, int64_t j) {
  double added = 0;
  mask.write_bias(b, h, i, {j, j + 1}, &added);
  return added;
}

// Replaces the causal rule with `j <= get_last_key(mask, b, i)`.
template <class LastKeyFunction>
void move_diagonal(Problem& p, LastKeyFunction get_last_key) {
  if (!p.mask.rules.causal || p.mask.rules.prefix > 0) return;
  Mask non_causal_mask = p.mask;
  non_causal_mask.rules.causal = false;
  replace_with_dense_mask(p, [&](int64_t b, int64_t h, int64_t i, int64_t j) {
    return j <= get_last_key(non_causal_mask, b, i) ? get_bias(non_causal_mask, b, h, i, j)
                                                    : kHidden;
  });
}

void shift_diagonal(Problem& p, int64_t offset) {
  move_diagonal(p, [&](const Mask& mask, int64_t b, int64_t i) {
    return mask.get_query_position(b, i) + offset;
  });
}

void widen_window(Problem& p, int64_t left, int64_t right) {
  PositionRules& rules = p.mask.rules;
  if (rules.window_left >= 0 && rules.window_left + left < 0) {
    const Mask original_mask = p.mask;
    return replace_with_dense_mask(p, [&](int64_t b, int64_t h, int64_t i, int64_t j) {
      return j > original_mask.get_query_position(b, i) ? get_bias(original_mask, b, h, i, j)
                                                        : kHidden;
    });
  }
  if (rules.window_left >= 0) rules.window_left += left;
  if (rules.window_right >= 0) rules.window_right += right;
}

// Applies `transform_range` to each sequence's range of real keys. Query positions are unchanged.
void transform_key_ranges(Problem& p, Span (*transform_range)(Span keys, int64_t kv_len)) {
  Mask changed_mask = p.mask;
  for (SequenceExtent& extent : changed_mask.sequences)
    extent.keys = transform_range(extent.keys, p.c.kv_len);
  const Mask original_mask = p.mask;
  changed_mask.drop_position_rules();
  replace_with_dense_mask(p, [&](int64_t b, int64_t h, int64_t i, int64_t j) {
    const int64_t offset = j - original_mask.get_query_position(b, i);
    const PositionRules& r = original_mask.rules;
    const bool is_hidden_by_rules = (r.causal && offset > 0) ||
                                    (r.window_left >= 0 && -offset > r.window_left) ||
                                    (r.window_right >= 0 && offset > r.window_right);
    if (changed_mask.is_pad_key(b, j)) return kHidden;
    if (!original_mask.is_pad_key(b, j)) return get_bias(original_mask, b, h, i, j);
    return is_hidden_by_rules ? kHidden : get_bias(changed_mask, b, h, i, j);
  });
}

void ignore_mask_tensor(Problem& p) {
  if (has_materialized_padding(p.c)) p.mask.drop_padding();
  if (has_materialized_rules(p.c)) p.mask.drop_position_rules();
  if (has_materialized_rules(p.c)) p.mask.drop_documents();
  p.mask.dense = {};
}

template <class BiasFunction>
void transform_mask_tensor(Problem& p, BiasFunction compute_bias) {
  if (!has_mask_tensor(p.c) || (!has_materialized_rules(p.c) && has_position_rule(p.c))) return;
  const Mask original_mask = p.mask;
  replace_with_dense_mask(p, [&](int64_t b, int64_t h, int64_t i, int64_t j) {
    return compute_bias(original_mask, b, h, i, j);
  });
}

void unmask_empty_rows(Problem& p, bool is_uniform) {
  const Mask original_mask = p.mask;
  Array is_empty_row(ATTNCHECK_BOOL, {p.c.batch, p.c.heads, p.c.q_len, 1});
  for_each_row(is_empty_row.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (original_mask.count_visible(b, h, i) > 0) return;
    is_empty_row.get_row(b, h, i).set(0, 1);
    if (is_uniform) fill_row(p.q.get_row(b, h, i), 0);
  });
  replace_with_dense_mask(p, [&](int64_t b, int64_t h, int64_t i, int64_t j) {
    if (is_empty_row.get_row(b, h, i)[0] == 0) return get_bias(original_mask, b, h, i, j);
    return has_materialized_padding(p.c) || original_mask.sequences[b].keys.contains(j) ||
                   original_mask.sequences[b].keys.size() == 0
               ? 0
               : kHidden;
  });
}

void force_causal_rule(Problem& p, bool is_bottom_right) {
  if (p.mask.rules.causal) return;
  p.mask.rules.causal = true;
  p.mask.rules.bottom_right = is_bottom_right;
}

// The values keep their dtype. Only the bound changes.
void apply_float32_bounds(Problem& p) {
  if (p.c.dtype == Dtype::kF64) p.c.dtype = p.c.k_dtype = p.c.v_dtype = p.c.out_dtype = Dtype::kF32;
}

template <class KeyHeadFunction>
void remap_heads(Problem& p, KeyHeadFunction get_key_head) {
  for (Array* array : {&p.k, &p.v}) {
    Array expanded(array->get_dtype(), {p.c.batch, p.c.heads, p.c.kv_len, array->get_shape()[3]});
    for_each_row(expanded.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
      copy_row(array->get_row(b, get_key_head(h), j), expanded.get_row(b, h, j));
    });
    *array = std::move(expanded);
  }
  p.c.group = 1;
}

}  // namespace

const std::vector<BugPattern>& list_bug_patterns() {
  using P = Problem&;
  using M = const Mask&;
  using I = int64_t;
  // clang-format off
  static const std::vector<BugPattern> patterns = {
      {"the mask is ignored", ignore_mask_tensor},
      {"the mask is inverted", [](P p) { transform_mask_tensor(p, [](M m, I b, I h, I i, I j) { return m.is_visible(b, h, i, j) ? kHidden : 0; }); }},
      {"a boolean mask is added to the scores as 0 and 1", [](P p) { if (p.c.spelling == MaskEncoding::kBool) transform_mask_tensor(p, [](M m, I b, I h, I i, I j) { return m.is_visible(b, h, i, j) ? 1.0 : 0.0; }); }},
      {"the mask's bias is dropped: it is read as boolean", [](P p) { transform_mask_tensor(p, [](M m, I b, I h, I i, I j) { return m.is_visible(b, h, i, j) ? 0 : kHidden; }); }},
      {"the mask's bias is multiplied by the scale", [](P p) { transform_mask_tensor(p, [&](M m, I b, I h, I i, I j) { return m.is_visible(b, h, i, j) ? p.c.scale * get_bias(m, b, h, i, j) : kHidden; }); }},
      {"every sequence gets the first one's mask", [](P p) { transform_mask_tensor(p, [](M m, I, I h, I i, I j) { return get_bias(m, 0, h, i, j); }); }},
      {"every head gets the first one's mask", [](P p) { transform_mask_tensor(p, [](M m, I b, I, I i, I j) { return get_bias(m, b, 0, i, j); }); }},
      {"positions are aligned top-left where bottom-right was asked for", [](P p) { p.mask.rules.bottom_right = false; }},
      {"positions are aligned bottom-right where top-left was asked for", [](P p) { p.mask.rules.bottom_right = true; }},
      {"bottom-right alignment counts from the padded lengths, not from each sequence's own", [](P p) {
         if (p.mask.rules.bottom_right) move_diagonal(p, [](M mask, I, I i) { return i + mask.kv_len - mask.q_len; });
       }},
      {"the causal mask is off by one: a query sees the next key", [](P p) { shift_diagonal(p, 1); }},
      {"the causal mask is off by one: a query does not see its own key", [](P p) { shift_diagonal(p, -1); }},
      {"the prefix is ignored", [](P p) { p.mask.rules.prefix = 0; }},
      {"the causal mask is ignored", [](P p) { p.mask.rules.causal = false; }},
      {"the kernel is always causal, aligned top-left", [](P p) { force_causal_rule(p, false); }},
      {"the kernel is always causal, aligned bottom-right", [](P p) { force_causal_rule(p, true); }},
      {"the window is one too wide on the left", [](P p) { widen_window(p, 1, 0); }},
      {"the window is one too wide on the right", [](P p) { widen_window(p, 0, 1); }},
      {"the window is one too wide", [](P p) { widen_window(p, 1, 1); }},
      {"the window is one too narrow on the left", [](P p) { widen_window(p, -1, 0); }},
      {"the window is one too narrow on the right", [](P p) { widen_window(p, 0, p.mask.rules.window_right > 0 ? -1 : 0); }},
      {"the window is ignored", [](P p) { p.mask.rules.window_left = p.mask.rules.window_right = -1; }},
      {"the chunk size is ignored", [](P p) { p.mask.rules.chunk = 0; }},
      {"document boundaries are ignored", [](P p) { p.mask.drop_documents(); }},
      {"an empty row gives the mean of V, as if hidden keys had a finite score", [](P p) { unmask_empty_rows(p, true); }},
      {"an empty row attends to its hidden keys, as if a finite number were added to them", [](P p) { unmask_empty_rows(p, false); }},
      {"the first pad key is visible: a length is off by one", [](P p) { transform_key_ranges(p, [](Span keys, I n) { return Span{keys.begin, std::min(n, keys.end + 1)}; }); }},
      {"the last key is dropped", [](P p) { transform_key_ranges(p, [](Span keys, I) { return Span{keys.begin, keys.end - 1}; }); }},
      {"key lengths are ignored", [](P p) { transform_key_ranges(p, [](Span keys, I n) { return Span{keys.begin, n}; }); }},
      {"key lengths are ignored", [](P p) { for (SequenceExtent& e : p.mask.sequences) e.keys.end = p.c.kv_len; }},
      {"left pads are ignored", [](P p) { for (SequenceExtent& e : p.mask.sequences) e.keys.begin = 0; }},
      {"pads among the keys are ignored", [](P p) { p.mask.holes.clear(); }},
      {"every sequence gets the first one's lengths", [](P p) { std::ranges::fill(p.mask.sequences, SequenceExtent(p.mask.sequences[0])); }},
      {"the head mapping is wrong: query head h uses key head h % kv_heads, not h / group", [](P p) { remap_heads(p, [n = p.c.kv_heads()](I h) { return h % n; }); }},
      {"the head mapping is wrong: every query head uses the first key head", [](P p) { remap_heads(p, [](I) { return 0; }); }},
      {"the scale is missing", [](P p) { p.c.scale = 1; }},
      {"the scale is ignored, and 1/sqrt(head_dim) is used", [](P p) { p.c.scale = 1 / std::sqrt(p.c.head_dim); }},
      {"the scale is applied twice", [](P p) { p.c.scale *= p.c.scale; }},
      {"the softcap is ignored", [](P p) { p.c.softcap = 0; }},
      {"ALiBi is ignored", [](P p) { p.slopes.clear(); }},
      {"sinks are ignored", [](P p) { p.sinks.clear(); }},
      {"an extra key with score 0 and value 0 takes weight, as a zero-padded tile would", [](P p) { if (p.sinks.empty()) p.sinks.assign(p.c.heads, 0); }},
      {kFloat32ArithmeticCause, apply_float32_bounds},
  };
  // clang-format on
  return patterns;
}

}  // namespace attncheck
