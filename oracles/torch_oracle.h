// An independent reference implementation for tests and benchmarks. It uses plain LibTorch float64
// operations, shares no mask or softmax code with the oracle, and materializes all scores.
#pragma once

#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck {

// All in float64.
struct TorchReference {
  Array out;      // [batch, heads, q_len, v_dim]
  Array lse;      // [batch, heads, q_len, 1]
  Array weights;  // [batch, heads, q_len, kv_len]
};

// Dropout affects only `out`.
TorchReference compute_torch_reference(const Problem& problem);

// Returns dq, dk, dv, dmask and dsinks in float64, from autograd. dmask and dsinks are empty unless
// the case asks for them.
Output compute_torch_gradients(const Problem& problem);

}  // namespace attncheck
