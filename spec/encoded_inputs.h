// Reduces quantized inputs, latent attention and rotary embeddings to plain attention.
#pragma once

#include <vector>

#include "spec/problem.h"
#include "spec/traits.h"

namespace attncheck {

inline bool needs_decoding(const Problem& problem) {
  return !problem.is_decoded && has_encoded_inputs(problem.c);
}

// Returns a problem with the same answer, whose q, k and v are dequantized and rotated float64
// values. With qv, the rows of q and k are [q, qv] and [k, v]. `c` keeps the fields that the error
// model reads, so the result is for the oracles, and cannot be staged.
Problem decode_inputs(const Problem& problem);

// Returns K as the backend receives it. With latent=v_in_k its first columns are V. With a rotary
// embedding, the keys that are already in the cache are rotated and rounded.
Array make_stored_keys(const Problem& problem);

// Returns the rotation of slot `j` of `problem.k`.
std::vector<double> rotate_key(const Problem& problem, int64_t b, int64_t h, int64_t j);

// Returns the column that the rotary embedding pairs with `d`, which is below c.rotary_dim.
int64_t get_paired_column(const Case& c, int64_t d);

}  // namespace attncheck
