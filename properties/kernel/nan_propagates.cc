#include "base/hash.h"
#include "base/strings.h"
#include "properties/comparison.h"
#include "properties/property.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

struct QueryKeyPair {
  int64_t b, h, i, j;
};

std::optional<QueryKeyPair> sample_visible_pair(const Problem& p, Rng& rng) {
  for (int attempt = 0; attempt < 64; ++attempt) {
    QueryKeyPair pair{rng.sample_integer(0, p.c.batch - 1), rng.sample_integer(0, p.c.heads - 1),
                      rng.sample_integer(0, p.c.q_len - 1), 0};
    const Span keys = p.mask.get_key_range(pair.b, pair.i);
    pair.j = rng.sample_integer(keys.begin, keys.end - 1);
    if (p.mask.is_visible(pair.b, pair.h, pair.i, pair.j)) return pair;
  }
  return std::nullopt;
}

Verdict check_nan_propagates(const Case& c, Backend& backend) {
  const Problem clean = backend.build_problem(c);
  Rng rng(compute_hash(c.seed, Stream::kProperty));
  const std::optional<QueryKeyPair> pair = sample_visible_pair(clean, rng);
  if (!pair) abort_property(Status::kVacuous, "no query sees a key");
  const QueryKeyPair nan_index = *pair;
  const int64_t kv_head = nan_index.h / c.group;
  Comparison comparison(backend.get_conventions());
  for (const char tensor_name : {'q', 'k', 'v'}) {
    const Problem problem = backend.build_problem(c);
    const Row nan_row = tensor_name == 'q'
                            ? problem.q.get_row(nan_index.b, nan_index.h, nan_index.i)
                            : (tensor_name == 'k' ? problem.k : problem.v)
                                  .get_row(nan_index.b, kv_head, nan_index.j);
    const int64_t column = rng.sample_integer(0, nan_row.size - 1);
    if (!get_dtype_info(nan_row.dtype).has_nan) continue;
    nan_row.set(column, NAN);
    if (tensor_name == 'k' && c.latent == Latent::kVInK && column < c.v_dim)
      problem.v.get_row(nan_index.b, kv_head, nan_index.j).set(column, NAN);
    const std::string context =
        format_string("with NaN at {}[b={}, h={}, {}={}, d={}]", tensor_name, nan_index.b,
                      tensor_name == 'q' ? nan_index.h : kv_head, tensor_name == 'q' ? "q" : "slot",
                      tensor_name == 'q' ? nan_index.i : nan_index.j, column);
    const Output output = backend.run_problem(problem);
    const auto is_same_key_head = [&](int64_t b, int64_t h, int64_t) {
      return b == nan_index.b && h / c.group == kv_head;
    };
    for_each_row(output.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      if (!is_same_key_head(b, h, i)) return;
      if (tensor_name == 'q' ? h != nan_index.h || i != nan_index.i
                             : !clean.mask.is_visible(b, h, i, nan_index.j))
        return;
      const Row out = output.out.get_row(b, h, i);
      for (int64_t d = 0; d < out.size; ++d) {
        if (std::isnan(out[d]) || (tensor_name == 'v' && d != column)) continue;
        fail_property(FailureType::kSwallowedNan,
                      format_string("{}, out[b={}, h={}, q={}, d={}] is {:.6g}, but should be NaN",
                                    context, b, h, i, d, out[d]));
      }
      comparison.count_row(true);
    });
    if (c.batch * c.kv_heads() > 1) {
      Comparison(backend.get_conventions())
          .compare_with_oracle(clean, output, context, std::not_fn(is_same_key_head));
    }
  }
  return comparison.get_verdict();
}

}  // namespace

extern const Property kNanPropagates = {
    .name = "nan-propagates",
    .claim = "an output that depends on a NaN is NaN, and other key heads are untouched",
    // A kernel may skip a key whose weight underflows, so the domain excludes such weights.
    .domain =
        "scores=normal,gentle with_scale=0 bias=none,normal alibi=0 shared=none real_keys>0 "
        "real_queries>0",
    .check_case = check_nan_propagates,
    .case_count = 300,
    .calls_per_case = 4};

}  // namespace attncheck
