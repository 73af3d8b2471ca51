// ggml_flash_attn_ext on the CPU, with GGML_PREC_F32 as in llama.cpp.
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <cmath>
#include <string>
#include <vector>

#include "attncheck/kernel.h"
#include "impl/ggml/blocks.h"
#include "impl/library_backend.h"

namespace {

constexpr const char* kTakes =
    "threads strides unaligned mixed_dtypes groups v_dim scale additive_mask mask_dtype "
    "broadcast_mask softcap sinks q8_0 q4_0 mixed_formats";

constexpr const char* kSupports =
    "dtype=f32 out_dtype=f32 k_dtype=f32,f16,bf16 v_dtype=f32,f16,bf16 "
    // The mask is contiguous float16, and broadcasts over the batch and heads only.
    "spelling=flags|mask_dtype=f16 mask_layout=bhld mask_shape=bhqk,b1qk,1hqk,11qk";

ggml_type get_ggml_type(const attncheck_tensor& tensor) {
  if (tensor.dtype == ATTNCHECK_F16) return GGML_TYPE_F16;
  return tensor.dtype == ATTNCHECK_BF16 ? GGML_TYPE_BF16 : GGML_TYPE_F32;
}

// ggml lists axes from the innermost, and counts strides in bytes. It expects an axis of size 1 to
// keep the stride that it was made with.
ggml_tensor* make_ggml_view(ggml_context* context, const attncheck_tensor& tensor) {
  const int64_t* shape = tensor.shape;
  ggml_tensor* view =
      ggml_new_tensor_4d(context, get_ggml_type(tensor), shape[3], shape[2], shape[1], shape[0]);
  view->data = tensor.data;
  for (int axis = 0; axis < 4; ++axis) {
    if (shape[axis] == 1) continue;
    view->nb[3 - axis] = tensor.stride[axis] * attncheck::element_bytes(tensor.dtype);
  }
  return view;
}

// The blocks of a quantized K or V are a contiguous copy, which `bytes` owns.
ggml_tensor* make_cache_tensor(ggml_context* context, const attncheck_tensor& codes,
                               const attncheck_tensor& descales, int32_t format,
                               std::vector<uint8_t>& bytes) {
  if (format == ATTNCHECK_FORMAT_NONE) return make_ggml_view(context, codes);
  const int64_t* shape = codes.shape;
  for (int64_t b = 0; b < shape[0]; ++b) {
    for (int64_t h = 0; h < shape[1]; ++h) {
      for (int64_t j = 0; j < shape[2]; ++j)
        attncheck::append_ggml_blocks(format, attncheck::row(codes, b, h, j),
                                      attncheck::row(descales, b, h, j), bytes);
    }
  }
  ggml_tensor* tensor = ggml_new_tensor_4d(context, attncheck::get_ggml_block_type(format),
                                           shape[3], shape[2], shape[1], shape[0]);
  tensor->data = bytes.data();
  return tensor;
}

int get_vector_float_count() {
  if (ggml_cpu_has_avx512()) return 16;
  if (ggml_cpu_has_avx()) return 8;
  return ggml_cpu_has_sse3() || ggml_cpu_has_neon() ? 4 : 1;
}

// ggml does not report which of its three kernels ran, so this replicates its dispatch logic. Two
// of them convert Q to K's dtype by design, so wrongly predicting "tiled" would cause a precision
// failure.
void report_kernel(const attncheck_call& call, attncheck_reply& reply) {
  const int64_t q_len = call.q.shape[2];
  const bool is_uniform_f16_or_f32 =
      call.k.dtype == call.v.dtype && call.k.dtype != ATTNCHECK_BF16 && !call.k_format;
  const bool tiled =
      is_uniform_f16_or_f32 && q_len >= 64 && call.v.shape[3] % get_vector_float_count() == 0;
  const bool split =
      is_uniform_f16_or_f32 && q_len == 1 && call.batch == 1 && call.k.shape[2] >= 512;
  attncheck::report_path(reply, tiled ? "tiled" : split ? "split keys" : "row by row");
  if (!tiled && call.k.dtype != ATTNCHECK_F32)
    reply.precision = call.k_format ? ATTNCHECK_INT8_Q : ATTNCHECK_ROUNDED_Q;
}

void compute_graph(ggml_context* context, ggml_tensor* result, int threads) {
  ggml_cgraph* graph = ggml_new_graph_custom(context, /*size=*/8, /*grads=*/false);
  ggml_build_forward_expand(graph, result);
  ggml_cplan plan = ggml_graph_plan(graph, threads, /*threadpool=*/nullptr);
  // Scratch memory is initialized to NaN, to detect reads of uninitialized values.
  std::vector<uint8_t> scratch(plan.work_size, 0xff);
  plan.work_data = scratch.data();
  const ggml_status status = ggml_graph_compute(graph, &plan);
  if (status != GGML_STATUS_SUCCESS) throw std::runtime_error(ggml_status_to_string(status));
}

// ggml's result is always [batch, q_len, heads, v_dim].
void store_output(const float* result, const attncheck_tensor& out) {
  for (int64_t b = 0; b < out.shape[0]; ++b) {
    for (int64_t i = 0; i < out.shape[2]; ++i) {
      for (int64_t h = 0; h < out.shape[1]; ++h, result += out.shape[3]) {
        attncheck::row(out, b, h, i).store(result);
      }
    }
  }
}

void run_attention(const attncheck_call& call, attncheck_reply& reply) {
  const ggml_context_ptr owner(ggml_init({.mem_size = 16 << 10, .no_alloc = true}));
  ggml_context* context = owner.get();
  std::vector<uint8_t> k_blocks, v_blocks;
  ggml_tensor* result = ggml_flash_attn_ext(
      context, make_ggml_view(context, call.q),
      make_cache_tensor(context, call.k, call.k_descale, call.k_format, k_blocks),
      make_cache_tensor(context, call.v, call.v_descale, call.v_format, v_blocks),
      call.mask.data ? make_ggml_view(context, call.mask) : nullptr, static_cast<float>(call.scale),
      /*max_bias=*/0, static_cast<float>(call.softcap));
  ggml_flash_attn_ext_set_prec(result, GGML_PREC_F32);
  if (call.sinks) {
    ggml_tensor* sinks = ggml_new_tensor_1d(context, GGML_TYPE_F32, call.q.shape[1]);
    sinks->data = const_cast<float*>(call.sinks);
    ggml_flash_attn_ext_add_sinks(result, sinks);
  }
  std::vector<float> values(ggml_nelements(result), NAN);
  result->data = values.data();
  report_kernel(call, reply);
  compute_graph(context, result, call.threads);
  store_output(values.data(), call.out);
}

attncheck_backend make_ggml_backend() {
  attncheck::disable_openmp_spin_wait();
  // Otherwise a failed assertion starts a debugger.
  setenv("GGML_NO_BACKTRACE", "1", /*overwrite=*/0);
  ggml_cpu_init();
  static const std::string version = std::string("ggml ") + ggml_version();
  attncheck_backend backend = attncheck::make_backend<run_attention>(kTakes, kSupports);
  backend.version = version.c_str();
  backend.copies = ATTNCHECK_COPIES_OUTPUT;
  backend.effort = 0.55;  // Two of its kernels process one row and one key at a time.
  return backend;
}

}  // namespace

extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  static const attncheck_backend backend = make_ggml_backend();
  return *name ? nullptr : &backend;
}
