#include <attncheck/kernel.h>

#include "attention.h"

static void attend(const attncheck_call& call) {
  for (int64_t b = 0; b < call.batch; ++b) {
    for (int64_t h = 0; h < call.q.shape[1]; ++h) {
      const auto head = [&](const attncheck_tensor& tensor) {
        return static_cast<float*>(attncheck::row(tensor, b, h, 0).data);
      };
      attention(head(call.q), head(call.k), head(call.v), head(call.out), call.q.shape[2],
                call.k.shape[2], call.q.shape[3], static_cast<float>(call.scale), call.causal != 0);
    }
  }
}

// The arguments that the kernel takes, and the cases that it supports.
ATTNCHECK_BACKEND(attend, "scale causal top_left", "dtype=f32")
