// Encodes a problem's mask for a backend: as flags and lengths, as a tensor, or as both.
#pragma once

#include <vector>

#include "attncheck/backend.h"
#include "spec/problem.h"

namespace attncheck {

// Owns the small arrays that a call points to.
class MaskRuleEncoder {
 public:
  // Sets the fields of `call` for each rule that is not materialized in the mask tensor.
  void encode_rules(const Problem& problem, attncheck_call& call);

 private:
  std::vector<int32_t> kv_begin_, kv_end_, q_begin_, q_end_, q_offsets_, kv_offsets_;
};

uint32_t get_mask_tensor_dtype(const Case& c);
void write_mask_tensor(const Problem& problem, const attncheck_tensor& tensor);

}  // namespace attncheck
