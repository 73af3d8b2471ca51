#include "spec/encoded_inputs.h"

#include <algorithm>

#include "spec/quantization.h"

namespace attncheck {
namespace {

void rotate_row(const Problem& problem, int64_t table_row, double* values) {
  const Case& c = problem.c;
  const Row cosines = problem.rotary_cos.get_row(0, 0, table_row);
  const Row sines = problem.rotary_sin.get_row(0, 0, table_row);
  for (int64_t pair = 0; pair < c.rotary_dim / 2; ++pair) {
    const int64_t first = c.rotary == Rotary::kInterleaved ? 2 * pair : pair;
    const int64_t second = get_paired_column(c, first);
    const double x = values[first], y = values[second];
    const double cosine = cosines[pair], sine = sines[pair];
    values[first] = x * cosine - y * sine;
    values[second] = x * sine + y * cosine;
  }
}

int64_t get_first_new_slot(const Problem& problem, int64_t b) {
  return problem.mask.sequences[b].keys.end - problem.c.q_len;
}

Array decode_queries(const Problem& problem, int64_t width) {
  const Case& c = problem.c;
  const bool has_own_rows = problem.rotates_each_query || c.causal || has_window(c);
  Array queries(ATTNCHECK_F64, {c.batch, c.heads, c.q_len, width});
  const InputTensor q(problem, Stream::kQ), qv(problem, Stream::kQv);
  for_each_row(queries.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    double* values = get_row_data(queries, b, h, i);
    q.load_values(b, h, i, values);
    if (c.latent == Latent::kQv) qv.load_values(b, h, i, values + c.head_dim);
    if (c.rotary != Rotary::kNone)
      rotate_row(problem, get_first_new_slot(problem, b) + (has_own_rows ? i : 0), values);
  });
  return queries;
}

}  // namespace

int64_t get_paired_column(const Case& c, int64_t d) {
  return c.rotary == Rotary::kInterleaved ? d ^ 1 : (d + c.rotary_dim / 2) % c.rotary_dim;
}

std::vector<double> rotate_key(const Problem& problem, int64_t b, int64_t h, int64_t j) {
  std::vector<double> values(problem.c.head_dim);
  problem.k.get_row(b, h, j).load(values.data());
  rotate_row(problem, j, values.data());
  return values;
}

Array make_stored_keys(const Problem& problem) {
  const Case& c = problem.c;
  Array keys = problem.k;
  for_each_row(keys.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    if (c.latent == Latent::kVInK) copy_row(problem.v.get_row(b, h, j), keys.get_row(b, h, j));
    if (c.rotary != Rotary::kNone && j < get_first_new_slot(problem, b))
      keys.get_row(b, h, j).store(rotate_key(problem, b, h, j).data());
  });
  return keys;
}

Problem decode_inputs(const Problem& problem) {
  if (!needs_decoding(problem)) return problem;
  const Case& c = problem.c;
  const int64_t width = c.head_dim + (c.latent == Latent::kQv ? c.v_dim : 0);
  Problem decoded{.c = c,
                  .mask = problem.mask,
                  .q = decode_queries(problem, width),
                  .k = Array(ATTNCHECK_F64, {c.batch, c.kv_heads(), c.kv_len, width}),
                  .v = Array(ATTNCHECK_F64, problem.v.get_shape()),
                  .slopes = problem.slopes,
                  .sinks = problem.sinks,
                  .signed_alibi = problem.signed_alibi,
                  .lse_base_2 = problem.lse_base_2,
                  .is_decoded = true};
  decoded.c.head_dim = width;
  const Array stored_keys = c.rotary != Rotary::kNone ? make_stored_keys(problem) : Array();
  const InputTensor k(problem, Stream::kK), v(problem, Stream::kV);
  for_each_row(decoded.k.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    double* key = get_row_data(decoded.k, b, h, j);
    double* value = get_row_data(decoded.v, b, h, j);
    v.load_values(b, h, j, value);
    if (c.rotary == Rotary::kNone) {
      k.load_values(b, h, j, key);
    } else {
      stored_keys.get_row(b, h, j).load(key);
      if (j >= get_first_new_slot(problem, b)) rotate_row(problem, j, key);
    }
    if (c.latent != Latent::kNone)
      std::copy_n(value, c.v_dim, c.latent == Latent::kQv ? key + c.head_dim : key);
  });
  return decoded;
}

}  // namespace attncheck
