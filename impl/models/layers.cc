#include "impl/models/layers.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>

#include <cmath>

#include "attncheck/torch.h"
#include "base/hash.h"

namespace attncheck::models {
namespace {

at::Tensor split_heads(const at::Tensor& x) {
  return x.view({x.size(0), x.size(1), kHeads, kHeadDim}).transpose(1, 2).contiguous();
}

}  // namespace

attncheck_tensor make_tensor_view(const at::Tensor& tensor) {
  attncheck_tensor view{.data = tensor.data_ptr(),
                        .rank = static_cast<int32_t>(tensor.dim()),
                        .shape = {1, 1, 1, 1},
                        .storage = tensor.data_ptr(),
                        .storage_bytes = tensor.nbytes()};
  for (const uint32_t dtype : {ATTNCHECK_F64, ATTNCHECK_F32, ATTNCHECK_F16}) {
    if (torch_dtype(dtype) == tensor.scalar_type()) view.dtype = dtype;
  }
  // The tensor is contiguous, but PyTorch allows an arbitrary stride for an axis of size 1.
  for (int64_t axis = 3, stride = 1; axis >= 0; stride *= view.shape[axis--]) {
    if (axis >= 4 - view.rank) view.shape[axis] = tensor.size(axis - 4);
    view.stride[axis] = stride;
  }
  return view;
}

at::Tensor ParameterInitializer::make_random_matrix(int64_t row_count, int64_t column_count,
                                                    double standard_deviation) {
  const at::Tensor values = at::empty({row_count, column_count}, at::kDouble);
  for (int64_t index = 0; index < row_count * column_count; ++index) {
    const double uniform_sample =
        static_cast<double>(compute_hash(sample_count_++) >> 11) * 0x1p-52 - 1;
    values.data_ptr<double>()[index] = uniform_sample * std::sqrt(3.0) * standard_deviation;
  }
  return values.to(torch_dtype(kernel.dtype));
}

Linear::Linear(ParameterInitializer& initializer, int64_t input_size, int64_t output_size)
    : weight(initializer.make_random_matrix(input_size, output_size, 1 / std::sqrt(input_size))),
      bias(initializer.make_random_matrix(1, output_size, 0.1)) {}

at::Tensor apply_layer_norm(const at::Tensor& x) { return at::layer_norm(x, {kWidth}); }

MultiHeadAttention::MultiHeadAttention(ParameterInitializer& initializer, int32_t role)
    : kernel_(initializer.kernel),
      role_(role),
      q_(initializer, kWidth, kWidth),
      k_(initializer, kWidth, kWidth),
      v_(initializer, kWidth, kWidth),
      out_(initializer, kWidth, kWidth) {}

void MultiHeadAttention::append_to_cache(const at::Tensor& x, KeysAndValues& cache) const {
  const auto append_heads = [](at::Tensor& cached, const at::Tensor& projected) {
    cached =
        cached.defined() ? at::cat({cached, split_heads(projected)}, 2) : split_heads(projected);
  };
  append_heads(cache.k, k_(x));
  append_heads(cache.v, v_(x));
}

at::Tensor MultiHeadAttention::operator()(const at::Tensor& x, const KeysAndValues& cache,
                                          const at::Tensor& mask, WeightLog& log) const {
  const at::Tensor q = split_heads(q_(x));
  const at::Tensor out = q.new_empty(q.sizes());
  const at::Tensor expanded_mask =
      mask.expand({-1, kHeads, -1, -1}).to(torch_dtype(kernel_.mask_dtype)).contiguous();
  attncheck_call call{.size = sizeof call,
                      .threads = 1,
                      .batch = static_cast<int32_t>(x.size(0)),
                      .q = make_tensor_view(q),
                      .k = make_tensor_view(cache.k),
                      .v = make_tensor_view(cache.v),
                      .out = make_tensor_view(out),
                      .scale = 1 / std::sqrt(kHeadDim),
                      .window_left = -1,
                      .window_right = -1,
                      .mask = make_tensor_view(expanded_mask)};
  if (log.is_enabled) {
    call.weights = make_tensor_view(log.tensors.emplace_back(q.new_empty(expanded_mask.sizes())));
    log.views.push_back({role_, call.weights});
  }
  kernel_.run_attention(call);
  return out_(out.transpose(1, 2).reshape(x.sizes()));
}

Layer::Layer(ParameterInitializer& initializer, int32_t role, bool has_cross_attention)
    : self_(initializer, role),
      up_(initializer, kWidth, 4 * kWidth),
      down_(initializer, 4 * kWidth, kWidth) {
  if (has_cross_attention) cross_.emplace(initializer, ATTNCHECK_CROSS);
}

at::Tensor Layer::apply_self_attention(const at::Tensor& x, const at::Tensor& mask,
                                       LayerCache& cache, WeightLog& log) const {
  self_.append_to_cache(x, cache.self);
  return self_(x, cache.self, mask, log);
}

at::Tensor Layer::operator()(at::Tensor x, const LayerContext& context, LayerCache& cache,
                             WeightLog& log) const {
  x = x + apply_self_attention(apply_layer_norm(x), context.mask, cache, log);
  if (cross_) {
    if (!cache.source.k.defined()) cross_->append_to_cache(context.encoded, cache.source);
    x = x + (*cross_)(apply_layer_norm(x), cache.source, context.cross_mask, log);
  }
  return x + down_(at::gelu(up_(apply_layer_norm(x))));
}

}  // namespace attncheck::models
