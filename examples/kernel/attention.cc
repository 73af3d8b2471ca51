#include "attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

void attention(const float* q, const float* k, const float* v, float* out, int64_t queries,
               int64_t keys, int64_t dim, float scale, bool causal) {
  std::vector<float> scores(keys);
  for (int64_t i = 0; i < queries; ++i, q += dim, out += dim) {
    const int64_t visible = causal ? std::min(keys, i + 1) : keys;
    float top = -INFINITY;
    for (int64_t j = 0; j < visible; ++j) {
      float dot = 0;
      for (int64_t d = 0; d < dim; ++d) dot += q[d] * k[j * dim + d];
      scores[j] = dot * scale;
      top = std::max(top, scores[j]);
    }
    float sum = 0;
    std::fill_n(out, dim, 0.0F);
    for (int64_t j = 0; j < visible; ++j) {
      const float weight = std::exp(scores[j] - top);
      sum += weight;
      for (int64_t d = 0; d < dim; ++d) out[d] += weight * v[j * dim + d];
    }
    for (int64_t d = 0; d < dim; ++d) out[d] /= sum;
  }
}
