// oneDNN's fused attention: the graphs that its manual gives for scaled dot-product attention, with
// float32 intermediates.
#include <omp.h>
#include <oneapi/dnnl/dnnl_common.h>

#include <algorithm>
#include <cmath>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "attncheck/kernel.h"
#include "impl/library_backend.h"
#include "impl/onednn/graph.h"

namespace attncheck::onednn {
namespace {

constexpr const char* kTakes =
    "threads strides inner_strides unaligned groups v_dim scale causal top_left bottom_right "
    "bool_mask additive_mask mask_dtype broadcast_mask softcap lse backward dout_strides dropout";

constexpr const char* kSupports =
    "mask_dtype=f32|mask_dtype=dtype "
    // oneDNN fuses a softcap with no mask or a boolean one.
    "softcap=0|spelling=flags,bool softcap=0|with_causal=0 "
    // Its training graphs have no softcap, and the backward one takes only an explicit mask.
    "softcap=0|backward=0 softcap=0|dropout=0 with_causal=0|backward=0";

Type get_dnnl_type(const attncheck_tensor& tensor) {
  switch (tensor.dtype) {
    case ATTNCHECK_F16:
      return Type::f16;
    case ATTNCHECK_BF16:
      return Type::bf16;
    case ATTNCHECK_BOOL:
      return Type::boolean;
    default:
      return Type::f32;
  }
}

class Attention {
 public:
  explicit Attention(const attncheck_call& call) : call_(call) {}

  void run_forward_graph() {
    const Value scores = compute_scores(bind_tensor(call_.q), bind_tensor(call_.k));
    const attncheck_tensor lse = get_statistics_tensor();
    const bool has_dropout = call_.dropout > 0;
    std::vector<Value> softmax = {graph_.add_temporary(has_dropout ? Type::f32 : input_type_)};
    if (lse.data) softmax.push_back(bind_tensor(lse));
    graph_.add_operation(Op::kind::SoftMax, {scores}, softmax)
        .set_attr<int64_t>(Op::attr::axis, -1)
        .set_attr<std::string>(Op::attr::mode, "inf_as_zero");
    const Value weights = has_dropout ? cast_to_input_type(apply_dropout(softmax[0])) : softmax[0];
    graph_.add_operation(Op::kind::MatMul, {weights, bind_tensor(call_.v)},
                         {bind_tensor(call_.out)});
    graph_.compile_and_execute();
    if (call_.gradients == 0 || !call_.lse.data) return;
    std::copy_n(static_cast<const float*>(lse.data), lse.shape[0] * lse.shape[1] * lse.shape[2],
                static_cast<float*>(call_.lse.data));
  }

  void run_backward_graph() {
    const Value q = bind_tensor(call_.q), k = bind_tensor(call_.k), dout = bind_tensor(call_.dout);
    const Value shifted_scores = graph_.apply_operation(
        Op::kind::Subtract, {compute_scores(q, k), bind_tensor(call_.saved_lse)});
    const Value weights = graph_.apply_operation(Op::kind::Exp, {shifted_scores});
    add_key_gradient(cast_to_input_type(apply_dropout(weights)), dout, call_.dv);

    const Value dp = apply_dropout(multiply_by_transpose(dout, bind_tensor(call_.v)));
    const Value delta = graph_.add_temporary(Type::f32);
    add_sum(graph_.apply_operation(Op::kind::Multiply, {bind_tensor(call_.out), dout}),
            is_grouped_ ? 4 : 3, delta);
    Value ds = graph_.apply_operation(Op::kind::Subtract, {dp, delta});
    ds = graph_.apply_operation(Op::kind::Multiply, {weights, ds});
    ds = cast_to_input_type(
        graph_.apply_operation(Op::kind::Multiply, {ds, graph_.add_scalar(&scale_)}));
    add_key_gradient(ds, q, call_.dk);
    graph_.add_operation(Op::kind::MatMul, {ds, k}, {bind_tensor(call_.dq)});
    graph_.compile_and_execute();
  }

 private:
  // A training graph must return the log-sum-exp, even if the caller has no use for it.
  attncheck_tensor get_statistics_tensor() {
    if (call_.gradients != 0) return call_.saved_lse;
    if (call_.lse.data || dropout_ == 0) return call_.lse;
    const int64_t batch = call_.q.shape[0], heads = call_.q.shape[1];
    unused_lse_.resize(batch * heads * q_len_);
    return {.data = unused_lse_.data(),
            .dtype = ATTNCHECK_F32,
            .rank = 4,
            .shape = {batch, heads, q_len_, 1},
            .stride = {heads * q_len_, q_len_, 1, 1}};
  }

  Value multiply_by_transpose(const Value& left, const Value& right) {
    const Value product = graph_.add_temporary(Type::f32);
    graph_.add_operation(Op::kind::MatMul, {left, right}, {product})
        .set_attr(Op::attr::transpose_b, true);
    return product;
  }

  Value compute_scores(const Value& q, const Value& k) {
    Value scores = multiply_by_transpose(q, k);
    scores = graph_.apply_operation(Op::kind::Multiply, {scores, graph_.add_scalar(&scale_)});
    if (softcap_ != 0) {
      scores = graph_.apply_operation(Op::kind::Tanh, {scores});
      scores = graph_.apply_operation(Op::kind::Multiply, {scores, graph_.add_scalar(&softcap_)});
    }
    if (call_.causal) scores = apply_bool_mask(make_causal_mask(scores), scores);
    if (!call_.mask.data) return scores;
    const Value mask = bind_tensor(call_.mask);
    return call_.mask.dtype == ATTNCHECK_BOOL
               ? apply_bool_mask(mask, scores)
               : graph_.apply_operation(Op::kind::Add, {scores, mask});
  }

  Value cast_to_input_type(const Value& value) {
    if (input_type_ == Type::f32) return value;
    return graph_.apply_operation(Op::kind::TypeCast, {value}, input_type_);
  }

  Value apply_dropout(const Value& value) {
    if (dropout_ == 0) return value;
    return graph_.apply_operation(Op::kind::Dropout,
                                  {value, graph_.add_host_scalar(&dropout_seed_, Type::s64),
                                   graph_.add_host_scalar(&dropout_offset_, Type::s64),
                                   graph_.add_host_scalar(&dropout_, Type::f32)});
  }

  void add_sum(const Value& terms, int64_t axis, const Value& sum) {
    graph_.add_operation(Op::kind::ReduceSum, {terms}, {sum})
        .set_attr<std::vector<int64_t>>(Op::attr::axes, {axis})
        .set_attr(Op::attr::keep_dims, true);
  }

  // Stores transpose(factors) * rows in `gradient`, summed over each group of query heads.
  void add_key_gradient(const Value& factors, const Value& rows, const attncheck_tensor& gradient) {
    const Value product = is_grouped_ ? graph_.add_temporary(input_type_) : bind_tensor(gradient);
    graph_.add_operation(Op::kind::MatMul, {factors, rows}, {product})
        .set_attr(Op::attr::transpose_a, true);
    if (is_grouped_) add_sum(product, 2, bind_tensor(gradient));
  }

  // Preserves the rank and strides of `tensor`. For grouped heads, oneDNN requires the head axis to
  // be split into [kv_heads, group].
  Value bind_tensor(const attncheck_tensor& tensor) {
    Value::dims shape(tensor.shape + 4 - tensor.rank, tensor.shape + 4);
    Value::dims strides(tensor.stride + 4 - tensor.rank, tensor.stride + 4);
    const int64_t heads = call_.q.shape[1];
    const int64_t kv_heads = call_.k.shape[1];
    if (is_grouped_ && tensor.rank >= 3) {
      const int axis = tensor.rank - 3;
      const int64_t group = shape[axis] == heads ? heads / kv_heads : 1;
      shape[axis] /= group;
      shape.insert(shape.begin() + axis + 1, group);
      strides.insert(strides.begin() + axis, tensor.stride[1] * group);
    }
    return graph_.add_tensor(tensor.data, get_dnnl_type(tensor), shape, strides);
  }

  Value make_axis_index(int64_t axis, const Value& scores) {
    const Value index = graph_.add_temporary(Type::s32);
    graph_.add_operation(Op::kind::GenIndex, {scores}, {index}).set_attr(Op::attr::axis, axis);
    return index;
  }

  Value make_causal_mask(const Value& scores) {
    Value position = make_axis_index(-2, scores);
    if (call_.bottom_right) {
      position =
          graph_.apply_operation(Op::kind::Add, {position, graph_.add_scalar(&kv_len_)}, Type::s32);
      position = graph_.apply_operation(Op::kind::Subtract, {position, graph_.add_scalar(&q_len_)},
                                        Type::s32);
    }
    return graph_.apply_operation(Op::kind::GreaterEqual, {position, make_axis_index(-1, scores)},
                                  Type::boolean);
  }

  Value apply_bool_mask(const Value& visible, const Value& scores) {
    return graph_.apply_operation(Op::kind::Select,
                                  {visible, scores, graph_.add_scalar(&hidden_score_)});
  }

  const attncheck_call& call_;
  Graph graph_;
  std::vector<float> unused_lse_;
  Type input_type_ = get_dnnl_type(call_.q);
  bool is_grouped_ = call_.q.shape[1] != call_.k.shape[1];
  // Storage for the graph's scalar inputs.
  float softcap_ = static_cast<float>(call_.softcap);
  float scale_ = static_cast<float>(softcap_ != 0 ? call_.scale / call_.softcap : call_.scale);
  float hidden_score_ = -INFINITY;
  int32_t q_len_ = static_cast<int32_t>(call_.q.shape[2]);
  int32_t kv_len_ = static_cast<int32_t>(call_.k.shape[2]);
  float dropout_ = static_cast<float>(call_.dropout);
  int64_t dropout_seed_ = static_cast<int64_t>(call_.dropout_seed);
  // The generator advances by one for each weight.
  int64_t dropout_offset_ =
      call_.dropout_call * call_.q.shape[0] * call_.q.shape[1] * q_len_ * kv_len_;
};

// oneDNN reports its kernel only in its verbose log, so this replicates its dispatch logic.
// onednn_test.cc checks the prediction against the log.
const char* predict_kernel_name(const attncheck_call& call) {
  const bool has_enough_heads = call.q.shape[0] * call.q.shape[1] > 2 * int64_t{call.threads};
  const bool has_statistics = call.lse.data || call.gradients != 0 || call.dropout > 0;
  return has_enough_heads && !call.causal && !has_statistics ? "sdp_decomp_kernel_t"
                                                             : "larger_partition_kernel_t";
}

void run_attention(const attncheck_call& call, attncheck_reply& reply) {
  omp_set_num_threads(call.threads);
  report_path(reply, predict_kernel_name(call));
  Attention attention(call);
  call.is_backward ? attention.run_backward_graph() : attention.run_forward_graph();
}

// Once oneDNN has failed to generate a kernel's code, it fails for every later one in the process.
int32_t run_and_classify_error(void*, const attncheck_call* call, attncheck_reply* reply) {
  const int32_t status = run_catching(run_attention, *call, *reply);
  const bool is_permanent = std::string_view(reply->message) == "could not create a primitive";
  return status == ATTNCHECK_ERROR && is_permanent ? ATTNCHECK_FATAL : status;
}

std::string make_supports_constraint() {
  std::string dtypes = "dtype=f32";
  if (has_matmul(Type::f16)) dtypes += ",f16";
  if (has_matmul(Type::bf16)) dtypes += ",bf16";
  return dtypes + " " + kSupports;
}

attncheck_backend make_onednn_backend() {
  disable_openmp_spin_wait();
  // Shapes repeat only within a case, and the default caches would retain 1 GB of stale entries.
  dnnl::set_primitive_cache_capacity(96);
  dnnl::graph::set_compiled_partition_cache_capacity(16);
  const dnnl_version_t& library = *dnnl_version();
  static const std::string version = "oneDNN " + std::to_string(library.major) + "." +
                                     std::to_string(library.minor) + "." +
                                     std::to_string(library.patch);
  static const std::string supports = make_supports_constraint();
  attncheck_backend backend = make_backend<run_attention>(kTakes, supports.c_str(), "empty_lse=0");
  backend.run = run_and_classify_error;
  backend.version = version.c_str();
  backend.effort = 0.09;  // Each new shape requires a compilation.
  return backend;
}

}  // namespace
}  // namespace attncheck::onednn

extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  static const attncheck_backend backend = attncheck::onednn::make_onednn_backend();
  return *name ? nullptr : &backend;
}
