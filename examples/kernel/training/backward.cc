#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "../attention.h"

void attention_backward(const float* q, const float* k, const float* v, const float* out,
                        const float* dout, float* dq, float* dk, float* dv, int64_t queries,
                        int64_t keys, int64_t dim, float scale, bool causal) {
  const auto compute_dot = [&](const float* a, const float* b) {
    return std::inner_product(a, a + dim, b, 0.0F);
  };
  std::fill_n(dq, queries * dim, 0.0F);
  std::fill_n(dk, keys * dim, 0.0F);
  std::fill_n(dv, keys * dim, 0.0F);
  std::vector<float> weights;
  for (int64_t i = 0; i < queries; ++i, q += dim, out += dim, dout += dim, dq += dim) {
    const int64_t visible = causal ? std::min(keys, i + 1) : keys;
    weights.resize(visible);
    for (int64_t j = 0; j < visible; ++j) weights[j] = compute_dot(q, k + j * dim) * scale;
    const float max_score = *std::max_element(weights.begin(), weights.end());
    float sum = 0;
    for (float& weight : weights) sum += weight = std::exp(weight - max_score);
    const float delta = compute_dot(dout, out);
    for (int64_t j = 0; j < visible; ++j) {
      const float weight = weights[j] / sum;
      const float ds = weight * (compute_dot(dout, v + j * dim) - delta) * scale;
      for (int64_t d = 0; d < dim; ++d) {
        dq[d] += ds * k[j * dim + d];
        dk[j * dim + d] += ds * q[d];
        dv[j * dim + d] += weight * dout[d];
      }
    }
  }
}
