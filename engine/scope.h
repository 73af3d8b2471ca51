// The dtypes and sizes of the cases that passed.
#pragma once

#include <set>
#include <string>

#include "harness/target_type.h"
#include "spec/case.h"

namespace attncheck {

struct Scope {
  struct Sizes {
    int64_t batch = 0;
    int64_t heads = 0;
    int64_t q_len = 0;
    int64_t kv_len = 0;
    int64_t head_dim = 0;

    auto operator<=>(const Sizes&) const = default;
  };

  std::set<std::string> dtypes;
  std::set<std::string> gradients;  // "dq" and so on
  bool dropout = false;
  Sizes maxima;         // of each axis independently
  Sizes largest_shape;  // by the product of its sizes

  void record_case(const Case& c);
  void merge_scope(const Scope& other);
};

// Such as "forward only, in f16 and f32; the largest shape was ...". Empty if nothing passed.
std::string format_scope(const Scope& scope, TargetType target_type);

}  // namespace attncheck
