// The weights of one query, for both passes of the naive backend.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "attncheck/kernel.h"
#include "base/hash.h"

namespace naive {

using attncheck::row;
using attncheck::Sequence;
using Vector = std::vector<double>;

inline constexpr double kHidden = -HUGE_VAL;

// Returns whether the sparse pattern, if the call has one, allows each key for query `i`.
inline std::vector<bool> list_selected_keys(const attncheck_call& call, int64_t b, int64_t h,
                                            int64_t i) {
  const Sequence s(call, b);
  std::vector<bool> is_selected(s.kv_len, !call.indices.data);
  if (call.indices.data) {
    const int64_t group = call.q.shape[1] / call.k.shape[1];
    const attncheck::Row list = s.query_row(call.indices, h / group, i);
    for (int64_t n = 0; n < list.size; ++n) {
      const auto j = static_cast<int64_t>(list[n]);
      if (j >= 0 && j < s.kv_len) is_selected[j] = true;
    }
  }
  for (int64_t j = 0; call.block_mask.data && j < s.kv_end; ++j)
    is_selected[j] = row(call.block_mask, b, h, i / call.q_block)[j / call.kv_block] != 0;
  for (int64_t n = 0; call.tree_mask.data && n < s.q_end; ++n)
    is_selected[s.kv_end - s.q_end + n] = row(call.tree_mask, b, 0, i)[n] != 0;
  return is_selected;
}

// Sets `bias` to the mask and ALiBi terms of each score of query `i`, or kHidden for a masked key.
inline void fill_bias(const attncheck_call& call, int64_t b, int64_t h, int64_t i, Vector& bias) {
  const Sequence s(call, b);
  bias.assign(s.kv_len, kHidden);
  if (i < s.q_begin || i >= s.q_end) return;
  const int64_t pos = call.bottom_right ? i + s.kv_end - s.q_end : i;
  Vector mask(call.mask.data ? s.kv_len : 0);
  if (call.mask.data) row(call.mask, b, h, i).load(mask.data(), 0, s.kv_len);
  const std::vector<bool> is_selected = list_selected_keys(call, b, h, i);
  int64_t real_key_count = 0;
  for (int64_t j = s.kv_begin; j < s.kv_end; ++j) {
    if (call.kv_hole && call.kv_hole[b * s.kv_len + j]) continue;
    const bool in_prefix = ++real_key_count <= call.prefix;
    if (!is_selected[j]) continue;
    if (call.causal && j > pos && !in_prefix) continue;
    if (call.window_left >= 0 && j < pos - call.window_left) continue;
    if (call.window_right >= 0 && j > pos + call.window_right) continue;
    if (call.chunk &&
        (pos < s.kv_begin || (j - s.kv_begin) / call.chunk != (pos - s.kv_begin) / call.chunk)) {
      continue;
    }
    if (call.q_document && call.q_document[b * s.q_len + i] != call.kv_document[b * s.kv_len + j]) {
      continue;
    }
    bias[j] = mask.empty() ? 0 : mask[j];
    if (call.mask.dtype == ATTNCHECK_BOOL) bias[j] = bias[j] != 0 ? 0 : kHidden;
    if (call.alibi_slopes) bias[j] -= call.alibi_slopes[h] * static_cast<double>(std::abs(pos - j));
  }
}

// Converts `scores` to weights in place, and returns their log-sum-exp.
inline double apply_softmax(Vector& scores, double sink) {
  double max_score = sink;
  for (const double score : scores) max_score = std::max(max_score, score);
  if (max_score == kHidden) max_score = 0;
  double sum = std::exp(sink - max_score);
  for (double& score : scores) sum += score = score == kHidden ? 0 : std::exp(score - max_score);
  if (sum == 0) return kHidden;
  for (double& score : scores) score /= sum;
  return max_score + std::log(sum);
}

// Returns what dropout multiplies a weight by.
inline double get_keep_factor(const attncheck_call& call, int64_t b, int64_t h, int64_t i,
                              int64_t j) {
  if (call.dropout == 0) return 1;
  attncheck::Rng rng(attncheck::compute_hash(call.dropout_seed, call.dropout_call, b, h, i, j));
  return rng.sample_bernoulli(call.dropout) ? 0 : 1 / (1 - call.dropout);
}

void run_backward(const attncheck_call& call);

}  // namespace naive
