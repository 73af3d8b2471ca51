// One attention problem with all of its values, independent of memory layout and mask encoding.
#pragma once

#include <vector>

#include "spec/array.h"
#include "spec/case.h"
#include "spec/mask.h"

namespace attncheck {

// `mask` and the arrays define the computation. `c` provides the sizes, the scale, the softcap and
// the form in which the problem is passed to a backend.
struct Problem {
  Case c;
  Mask mask;
  Array q;                    // [batch, heads, q_len, head_dim]
  Array k;                    // [batch, kv_heads, kv_len, head_dim]
  Array v;                    // [batch, kv_heads, kv_len, v_dim]
  std::vector<float> slopes;  // [heads], or empty
  std::vector<float> sinks;   // [heads], or empty
  bool signed_alibi = false;  // slope * (j - pos), not -slope * |j - pos|

  // If `dout` is empty, the backward pass is not run, even if `c.backward` is set.
  Array dout;               // [batch, heads, q_len, v_dim]
  Array dlse;               // [batch, heads, q_len, 1], or empty
  bool lse_base_2 = false;  // `dlse` is the gradient of a base-2 logarithm

  // The backend chooses which weights to drop. The oracles apply dropout only once `keep` is known.
  uint64_t dropout_seed = 0;
  int32_t dropout_call = 0;
  Array keep;             // boolean [batch, heads, q_len, kv_len], or empty
  double keep_scale = 1;  // multiplies each kept weight

  // decode_inputs() applies the members below, which are empty where `c` does not use them.
  //
  // A tensor with a format holds codes. Its descales broadcast to [batch, kv_heads, kv_len,
  // blocks]. With latent=v_in_k, `v` overrides the first columns of `k`, and `k_descale` applies to
  // both.
  Array q_descale;
  Array k_descale;
  Array v_descale;
  Array qv;  // [batch, heads, q_len, v_dim]
  // [1, 1, at least kv_len, rotary_dim / 2]. No slot of `k` is rotated yet.
  Array rotary_cos;
  Array rotary_sin;
  bool rotates_each_query = false;  // at its own slot, even in a call with no causal rule or window
  bool is_decoded = false;          // set in the result of decode_inputs()
};

}  // namespace attncheck
