// Attention as direct nested loops, supporting every argument of the C header. An example plugin.
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "impl/naive/weights.h"

namespace naive {
namespace {

void rotate_row(const attncheck_call& call, int64_t table_row, Vector& values) {
  const int64_t pair_count = call.rotary_cos.shape[3];
  const bool is_interleaved = call.rotary == ATTNCHECK_ROTARY_INTERLEAVED;
  for (int64_t pair = 0; pair < pair_count; ++pair) {
    double& x = values[is_interleaved ? 2 * pair : pair];
    double& y = values[is_interleaved ? 2 * pair + 1 : pair + pair_count];
    const double cosine = row(call.rotary_cos, 0, 0, table_row)[pair];
    const double sine = row(call.rotary_sin, 0, 0, table_row)[pair];
    y = std::exchange(x, x * cosine - y * sine) * sine + y * cosine;
  }
}

// Loads and dequantizes slot `j` of k or v.
void load_slot(const Sequence& sequence, const attncheck_tensor& cache,
               const attncheck_tensor& descale, int32_t format, int64_t kv_head, int64_t j,
               double* values) {
  sequence.key_row(cache, kv_head, j).load(values);
  if (!descale.data) return;
  const attncheck::Row descales = sequence.descale_row(descale, format, kv_head, j);
  const int64_t block_size = cache.shape[3] / descales.size;
  for (int64_t block = 0; block < descales.size; ++block) {
    const double factor = descales[block];
    for (double& value : std::span(values + block * block_size, block_size)) value *= factor;
  }
}

// Fills `values` with the dequantized and rotated row of q, followed by that of qv.
void load_query(const attncheck_call& call, int64_t b, int64_t h, int64_t i, Vector& values) {
  const Sequence sequence(call, b);
  sequence.query_row(call.q, h, i).load(values.data());
  if (call.qv.data) sequence.query_row(call.qv, h, i).load(&values[call.q.shape[3]]);
  if (call.q_descale.data) {
    const double descale = row(call.q_descale, b, h * call.k.shape[1] / call.q.shape[1], 0)[0];
    for (double& value : values) value *= descale;
  }
  const bool has_own_row = call.causal || call.window_left >= 0 || call.window_right >= 0;
  if (call.rotary)
    rotate_row(call, sequence.kv_end - sequence.q_len + (has_own_row ? i : 0), values);
}

void append_to_cache(const attncheck_call& call, const attncheck_tensor& rows,
                     const attncheck_tensor& cache, int64_t b) {
  const Sequence sequence(call, b);
  Vector values(rows.shape[3]);
  for (int64_t g = 0; g < rows.shape[1]; ++g) {
    for (int64_t i = 0; i < sequence.q_len; ++i) {
      row(rows, b, g, i).load(values.data());
      const int64_t slot = sequence.kv_end - sequence.q_len + i;
      if (call.rotary && &cache == &call.k) rotate_row(call, slot, values);
      sequence.key_row(cache, g, slot).store(values.data());
    }
  }
}

// The inputs and intermediate results of one query.
struct QueryState {
  int64_t h = 0, i = 0;
  Vector values, scores, out;
  double lse = 0;
};

// Processes the `queries` of one key head as a group only so that each key is converted once.
void attend_queries(const attncheck_call& call, int64_t b, int64_t kv_head,
                    std::span<QueryState> queries) {
  const Sequence sequence(call, b);
  Vector k(call.k.shape[3] + (call.qv.data ? call.v.shape[3] : 0));
  Vector v(call.v.shape[3]);
  for (QueryState& query : queries) {
    query.values.resize(k.size());
    query.out.assign(v.size(), 0);
    load_query(call, b, query.h, query.i, query.values);
    fill_bias(call, b, query.h, query.i, query.scores);
  }
  for (int64_t j = sequence.kv_begin; j < sequence.kv_end; ++j) {
    load_slot(sequence, call.k, call.k_descale, call.k_format, kv_head, j, k.data());
    if (call.qv.data)
      load_slot(sequence, call.v, call.v_descale, call.v_format, kv_head, j, &k[call.k.shape[3]]);
    for (QueryState& query : queries) {
      if (query.scores[j] == kHidden) continue;
      const double score =
          call.scale * std::transform_reduce(k.begin(), k.end(), query.values.begin(), 0.0);
      query.scores[j] += call.softcap != 0 ? call.softcap * std::tanh(score / call.softcap) : score;
    }
  }
  for (QueryState& query : queries)
    query.lse = apply_softmax(query.scores, call.sinks ? call.sinks[query.h] : kHidden);
  for (int64_t j = sequence.kv_begin; j < sequence.kv_end; ++j) {
    load_slot(sequence, call.v, call.v_descale, call.v_format, kv_head, j, v.data());
    for (QueryState& query : queries) {
      if (query.scores[j] == 0) continue;
      const double weight = query.scores[j] * get_keep_factor(call, b, query.h, query.i, j);
      for (size_t d = 0; d < v.size(); ++d) query.out[d] += weight * v[d];
    }
  }
  for (const QueryState& query : queries) {
    sequence.query_row(call.out, query.h, query.i).store(query.out.data());
    if (call.lse.data) sequence.query_row(call.lse, query.h, query.i).store(&query.lse);
    if (call.weights.data)
      sequence.query_row(call.weights, query.h, query.i).store(query.scores.data());
  }
}

void run_attention(const attncheck_call& call) {
  attncheck::require_consistent(call);
  if (call.is_backward) return run_backward(call);
  const int64_t group = call.q.shape[1] / call.k.shape[1];
  std::array<QueryState, 16> queries;
  for (int64_t b = 0; b < call.batch; ++b) {
    if (call.k_new.data) {
      append_to_cache(call, call.k_new, call.k, b);
      append_to_cache(call, call.v_new, call.v, b);
    }
    const int64_t row_count = Sequence(call, b).q_len * group;
    for (int64_t kv_head = 0; kv_head < call.k.shape[1]; ++kv_head) {
      size_t count = 0;
      for (int64_t r = 0; r < row_count; ++r) {
        queries[count].h = kv_head * group + r % group;
        queries[count].i = r / group;
        if (++count == queries.size() || r + 1 == row_count)
          attend_queries(call, b, kv_head, std::span(queries).first(std::exchange(count, 0)));
      }
    }
  }
}

}  // namespace
}  // namespace naive

// ATTNCHECK_BACKEND would suffice, but this kernel is too slow for the
// default case count.
extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  static attncheck_backend backend = attncheck::make_backend<naive::run_attention>(
      "all backward grad_subsets dout_strides dmask dsinks dlse dropout "
      "e4m3 e5m2 int8 mxfp8 q8_0 q4_0 mixed_formats fp8_q tensor_descale head_descale "
      "token_descale "
      "v_in_k qv indices large_indices block_mask tree_mask rotary_interleaved rotary_half "
      "cache_batch_idx");
  backend.effort = 0.7;
  return *name ? nullptr : &backend;
}
