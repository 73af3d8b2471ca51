#include "properties/kernel/key_markers.h"

#include <algorithm>

#include "base/hash.h"
#include "oracles/error_model.h"
#include "spec/quantization.h"
#include "spec/recipes.h"

namespace attncheck {

int64_t compute_markers_per_column(const Case& c, uint32_t precision) {
  // Half of the relative bound applies to each marker, and the other half to their small sum.
  const double relative = ErrorModel(c, precision).compute_relative_bound(c.kv_len);
  return static_cast<int64_t>(std::clamp(1 / relative, 1.0, 1024.0));
}

void set_one_hot_values(Problem& problem, Span keys) {
  clear_values(problem);
  const InputTensor v(problem, Stream::kV);
  for_each_row({problem.c.batch, problem.c.kv_heads(), keys.size()},
               [&](int64_t b, int64_t h, int64_t d) { v.set_value(b, h, keys.begin + d, d, 1); });
}

void mark_keys(Problem& problem, Span keys) {
  const Case& c = problem.c;
  clear_values(problem);
  const InputTensor v(problem, Stream::kV);
  for_each_row({c.batch, c.kv_heads(), 1}, [&](int64_t b, int64_t h, int64_t) {
    const uint64_t head_seed = hash_head(c, Stream::kProperty, Repeats::kV, b, h);
    for (int64_t j = keys.begin; j < std::min(keys.end, c.kv_len); ++j) {
      const auto column =
          static_cast<int64_t>((j + mix_bits(head_seed + j / c.v_dim) % c.v_dim) % c.v_dim);
      const bool is_negative = j >= c.v_dim && mix_bits(~head_seed + j) % 2 == 1;
      v.set_value(b, h, j, column, is_negative ? -1 : 1);
    }
  });
}

}  // namespace attncheck
