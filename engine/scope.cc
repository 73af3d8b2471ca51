#include "engine/scope.h"

#include <algorithm>

#include "base/strings.h"
#include "spec/tensor_table.h"

namespace attncheck {
namespace {

using Sizes = Scope::Sizes;

void record_sizes(Scope& scope, const Sizes& maxima, const Sizes& shape) {
  for (int64_t Sizes::* axis :
       {&Sizes::batch, &Sizes::heads, &Sizes::q_len, &Sizes::kv_len, &Sizes::head_dim})
    scope.maxima.*axis = std::max(scope.maxima.*axis, maxima.*axis);
  // Ties are broken by the sizes, so that the order of cases and shards does not matter.
  scope.largest_shape = std::ranges::max(scope.largest_shape, shape, {}, [](const Sizes& s) {
    return std::pair(1.0 * s.batch * s.heads * s.q_len * s.kv_len * s.head_dim, s);
  });
}

std::string format_sizes(const Sizes& s) {
  return format_string("batch={} heads={} q_len={} kv_len={} head_dim={}", s.batch, s.heads,
                       s.q_len, s.kv_len, s.head_dim);
}

}  // namespace

void Scope::record_case(const Case& c) {
  static const Field& dtype = get_field("dtype");
  for (const Dtype input : {c.dtype, c.k_dtype, c.v_dtype})
    dtypes.insert(dtype.format_value(static_cast<double>(input)));
  for (const TensorInfo& info : kTensorTable) {
    if (info.role == TensorRole::kInputGradient && has_tensor(c, info)) gradients.insert(info.name);
  }
  dropout = dropout || c.dropout > 0;
  const Sizes sizes{c.batch, c.heads, c.q_len, c.kv_len, c.head_dim};
  record_sizes(*this, sizes, sizes);
}

void Scope::merge_scope(const Scope& other) {
  dtypes.insert(other.dtypes.begin(), other.dtypes.end());
  gradients.insert(other.gradients.begin(), other.gradients.end());
  dropout = dropout || other.dropout;
  record_sizes(*this, other.maxima, other.largest_shape);
}

std::string format_scope(const Scope& scope, TargetType target_type) {
  if (scope.dtypes.empty()) return "";
  const std::string dtypes = join_strings({scope.dtypes.begin(), scope.dtypes.end()}, ", ");
  if (target_type != TargetType::kKernel) {
    return format_string("{}in {}, with up to {} of up to {}",
                         target_type == TargetType::kModel ? "forward only, " : "", dtypes,
                         format_count(scope.maxima.batch, "sequence"),
                         format_count(std::max(scope.maxima.q_len, scope.maxima.kv_len), "token"));
  }
  const std::string passes =
      scope.gradients.empty()
          ? "forward only"
          : format_string("forward and backward ({})",
                          join_strings({scope.gradients.begin(), scope.gradients.end()}, ", "));
  return format_string("{}{}, in {}\nlargest shape: {}\nlargest of each size: {}", passes,
                       scope.dropout ? ", with dropout" : "", dtypes,
                       format_sizes(scope.largest_shape), format_sizes(scope.maxima));
}

}  // namespace attncheck
