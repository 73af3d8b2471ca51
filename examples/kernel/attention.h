// The kernel under test. It knows nothing of attncheck.
#pragma once

#include <cstdint>

// One head. q and out are [queries, dim], and k and v are [keys, dim].
void attention(const float* q, const float* k, const float* v, float* out, int64_t queries,
               int64_t keys, int64_t dim, float scale, bool causal);

// Its backward pass, in training/. Each gradient has the shape of its tensor.
void attention_backward(const float* q, const float* k, const float* v, const float* out,
                        const float* dout, float* dq, float* dk, float* dv, int64_t queries,
                        int64_t keys, int64_t dim, float scale, bool causal);
