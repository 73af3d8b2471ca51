#include <attncheck/kernel.h>

#include "../attention.h"

static void run_pass(const attncheck_call& call) {
  const int64_t queries = call.q.shape[2], keys = call.k.shape[2], dim = call.q.shape[3];
  const auto scale = static_cast<float>(call.scale);
  for (int64_t b = 0; b < call.batch; ++b) {
    for (int64_t h = 0; h < call.q.shape[1]; ++h) {
      const auto get_head = [&](const attncheck_tensor& tensor) {
        return static_cast<float*>(attncheck::row(tensor, b, h, 0).data);
      };
      const float *q = get_head(call.q), *k = get_head(call.k), *v = get_head(call.v);
      if (call.is_backward) {
        attention_backward(q, k, v, get_head(call.out), get_head(call.dout), get_head(call.dq),
                           get_head(call.dk), get_head(call.dv), queries, keys, dim, scale,
                           call.causal != 0);
      } else {
        attention(q, k, v, get_head(call.out), queries, keys, dim, scale, call.causal != 0);
      }
    }
  }
}

ATTNCHECK_BACKEND(run_pass, "scale causal top_left backward", "dtype=f32")
