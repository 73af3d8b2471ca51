// Host code for the fused kernel: its capabilities and its launch configuration.
#pragma once

#include <algorithm>
#include <cstdio>

#include "attncheck/cuda.h"
#include "backward.cuh"
#include "kernels.cuh"

namespace fused {

// Equivalent to CUDA's <<<block_count, thread_count, shared_bytes>>> launch, in standard C++.
template <class Kernel, class... Arguments>
void launch_kernel(Kernel kernel, int64_t block_count, int thread_count, size_t shared_bytes,
                   const Arguments&... arguments) {
  if (block_count == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(block_count);
  config.blockDim = dim3(thread_count);
  config.dynamicSmemBytes = shared_bytes;
  attncheck::cuda::check(cudaLaunchKernelEx(&config, kernel, arguments...), "cudaLaunchKernelEx");
}

inline Plan make_plan(const attncheck_call& call) {
  Plan plan{};
  plan.heads = call.q.shape[1];
  plan.head_dim = call.q.shape[3];
  plan.v_dim = call.v.shape[3];
  plan.tile_pitch = std::min(std::max(plan.head_dim, plan.v_dim), kTileColumns) | 1;
  int kv_end = 1;
  for (int b = 0; b < call.batch; ++b) {
    const attncheck::Sequence sequence(call, b);
    plan.q_len = std::max<int>(plan.q_len, sequence.q_len);
    kv_end = std::max<int>(kv_end, sequence.kv_end);
  }
  plan.row_blocks = (plan.q_len + kBlockRows - 1) / kBlockRows;
  // Decoding has too few queries to saturate a GPU, so its keys are also split across blocks.
  plan.splits = plan.row_blocks == 1 ? (kv_end + kSplitKeys - 1) / kSplitKeys : 1;
  return plan;
}

inline void run_forward_pass(attncheck::cuda::Call& call) {
  Plan plan = make_plan(call.host);
  const bool is_split = plan.splits > 1;
  std::snprintf(call.reply.path, sizeof call.reply.path, "%s", is_split ? "split keys" : "tiles");

  const int64_t total_head_count = int64_t{call.host.batch} * plan.heads;
  const int64_t row_count = total_head_count * plan.q_len;
  if (is_split) {
    plan.partials =
        call.scratch<float>(row_count * plan.splits * (Partial::kScalarCount + plan.v_dim));
  }
  if (const attncheck_tensor& new_keys = call.host.k_new; new_keys.data) {
    launch_kernel(append_to_cache, call.host.batch * new_keys.shape[1] * new_keys.shape[2], kLanes,
                  0, call.device);
  }
  // Over 48 KiB of shared memory requires an opt-in. The largest head sizes use 91 KiB.
  const int shared_bytes = plan.get_shared_float_count() * sizeof(float);
  attncheck::cuda::check(
      cudaFuncSetAttribute(attend_tiles, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "cudaFuncSetAttribute");
  launch_kernel(attend_tiles, total_head_count * plan.row_blocks * plan.splits, kThreads,
                shared_bytes, call.device, plan);
  if (is_split) launch_kernel(merge_splits, row_count, kLanes, 0, call.device, plan);
}

inline void run_backward_pass(attncheck::cuda::Call& call) {
  const attncheck_call& host = call.host;
  BackwardPlan plan{};
  plan.heads = host.q.shape[1];
  plan.kv_heads = host.k.shape[1];
  plan.head_dim = host.q.shape[3];
  plan.v_dim = host.v.shape[3];
  for (int b = 0; b < host.batch; ++b) {
    const attncheck::Sequence sequence(host, b);
    plan.q_len = std::max<int>(plan.q_len, sequence.q_len);
    plan.kv_len = std::max<int>(plan.kv_len, sequence.kv_len);
  }
  std::snprintf(call.reply.path, sizeof call.reply.path, "backward");

  const int64_t total_head_count = int64_t{host.batch} * plan.heads;
  const int row_blocks = (plan.q_len + kLanes - 1) / kLanes;
  const size_t shared_bytes = plan.get_shared_float_count() * sizeof(float);
  plan.deltas = call.scratch<float>(total_head_count * plan.q_len);
  launch_kernel(compute_deltas, total_head_count * row_blocks, kLanes, 0, call.device, plan,
                row_blocks);
  if (host.dq.data) {
    launch_kernel(compute_query_gradients, total_head_count * plan.q_len, kTilePairs, shared_bytes,
                  call.device, plan);
  }
  if (host.dk.data || host.dv.data) {
    launch_kernel(compute_key_gradients, int64_t{host.batch} * plan.kv_heads * plan.kv_len,
                  kTilePairs, shared_bytes, call.device, plan);
  }
  if (host.dsinks.data)
    launch_kernel(compute_sink_gradients, plan.heads, kLanes, 0, call.device, plan);
}

inline void run_attention(attncheck::cuda::Call& call) {
  attncheck::require_consistent(call.host);
  (call.host.is_backward ? run_backward_pass : run_forward_pass)(call);
}

template <auto Launch>
attncheck_backend make_backend() {
  attncheck_backend backend = attncheck::cuda::make_backend<Launch>(
      "all -weights -threads backward grad_subsets dout_strides dlse dsinks "
      "e4m3 e5m2 mixed_formats tensor_descale head_descale token_descale",
      "dtype!=f64 k_dtype!=f64 v_dtype!=f64 out_dtype!=f64 mask_dtype!=f64 "
      "head_dim<=576 v_dim<=576");
#ifdef __CUDACC__
  cudaFuncAttributes attributes{};
  if (!backend.unavailable &&
      cudaFuncGetAttributes(&attributes, attend_tiles) == cudaErrorNoKernelImageForDevice) {
    backend.unavailable = "no usable GPU (the kernel needs compute capability 8.0 or later)";
  }
#else
  // The emulator is slow, and each worker process has its own emulated device.
  backend.effort = 0.08;
  backend.timeout = 60;  // A small call of 65,536 one-token sequences runs 8 million threads.
  backend.declares = nullptr;
#endif
  return backend;
}

}  // namespace fused
