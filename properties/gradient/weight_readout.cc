#include "properties/gradient/weight_readout.h"

#include <set>

#include "base/hash.h"
#include "spec/fields.h"
#include "spec/recipes.h"

namespace attncheck {

std::vector<GroupRow> sample_group_rows(const Case& c, uint64_t salt) {
  const int64_t row_count = c.q_len * c.group;
  std::set<int64_t> indices = {row_count - 1};
  Rng rng(compute_hash(c.seed, Stream::kProperty, salt));
  for (int64_t n = 0; n < row_count && row_count <= c.v_dim; ++n) indices.insert(n);
  for (int64_t attempt = 0; attempt < 4 * c.v_dim && std::ssize(indices) < c.v_dim; ++attempt)
    indices.insert(sample_length(0, c.q_len - 1, rng) * c.group +
                   rng.sample_integer(0, c.group - 1));
  std::vector<GroupRow> rows;
  rows.reserve(indices.size());
  for (const int64_t index : indices) rows.push_back({index % c.group, index / c.group});
  return rows;
}

void set_one_hot_gradient(Problem& problem, const std::vector<GroupRow>& rows) {
  const Case& c = problem.c;
  problem.dout = Array(problem.dout.get_dtype(), problem.dout.get_shape());
  if (c.dlse) problem.dlse = Array(problem.dlse.get_dtype(), problem.dlse.get_shape());
  for_each_row({c.batch, c.kv_heads(), std::ssize(rows)},
               [&](int64_t b, int64_t kv_head, int64_t d) {
                 const int64_t h = kv_head * c.group + rows[d].member;
                 if (problem.mask.count_visible(b, h, rows[d].query) > 0)
                   problem.dout.get_row(b, h, rows[d].query).set(d, 1);
               });
}

}  // namespace attncheck
