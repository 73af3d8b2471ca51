// Lets a backend written in CUDA C++ (17 or later) work on device pointers. See docs/cuda.md.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "attncheck/call_tensors.h"
#include "attncheck/cuda_copies.h"
#include "attncheck/kernel.h"

namespace attncheck::cuda {

namespace detail {

inline int64_t get_max_length(const attncheck_call& call, int64_t Sequence::* length) {
  int64_t max_length = 0;
  for (int64_t b = 0; b < call.batch; ++b)
    max_length = std::max(max_length, Sequence(call, b).*length);
  return max_length;
}

inline int64_t get_axis_size(const attncheck_call& call, TensorAxis axis) {
  switch (axis) {
    case TensorAxis::kOne:
      return 1;
    case TensorAxis::kBatch:
      return call.batch;
    case TensorAxis::kBatchPlusOne:
      return call.batch + 1;
    case TensorAxis::kHeads:
      return call.q.shape[1];
    case TensorAxis::kKvHeads:
      return call.k.shape[1];
    case TensorAxis::kQLen:
      return get_max_length(call, &Sequence::q_len);
    case TensorAxis::kKvLen:
      return get_max_length(call, &Sequence::kv_len);
    case TensorAxis::kHeadDim:
      return call.q.shape[3];
    case TensorAxis::kVDim:
      return call.v.shape[3];
    case TensorAxis::kPagesPerSequence:
      return call.pages_per_sequence;
    default:
      throw std::invalid_argument("no array of attncheck_call has this axis");
  }
}

// The buffers that one forward pass keeps for its backward pass.
struct SavedBuffers {
  struct Allocation {
    void* memory;
    size_t bytes;
  };

  std::deque<Buffer> buffers;
  std::vector<Allocation> allocations;
};

inline SavedBuffers& get_saved_buffers(int32_t step_slot) {
  // Never destroyed, since the CUDA runtime may be unloaded before static destructors run.
  static auto& slots = *new std::array<SavedBuffers, ATTNCHECK_STEP_SLOTS>;
  return slots.at(step_slot);
}

inline void* fill_with_nan(void* memory, size_t bytes) {
  check(cudaMemset(memory, 0xff, bytes), "filling scratch memory");
  check(cudaDeviceSynchronize(), "filling scratch memory");
  return memory;
}

}  // namespace detail

// One call, with a copy of its arguments on the device.
class Call {
 public:
  Call(const attncheck_call& call, attncheck_reply& answer, detail::DeviceCopies& copies)
      : host(call), device(call), reply(answer), copies_(copies) {
    copies.reset_copies();
    if (!call.is_backward) detail::get_saved_buffers(call.step_slot).allocations.clear();
    using A = TensorAxis;
#define ATTNCHECK_UPLOAD_TENSOR(member, ...) upload(device.member);
#define ATTNCHECK_UPLOAD_ARRAY(member, axes, ...) upload(device.member, TensorAxes axes);
    ATTNCHECK_FOR_EACH_CALL_TENSOR(ATTNCHECK_UPLOAD_TENSOR, ATTNCHECK_UPLOAD_ARRAY)
#undef ATTNCHECK_UPLOAD_ARRAY
#undef ATTNCHECK_UPLOAD_TENSOR
    copies.finish_uploads();
  }

  // Returns device memory for this call, filled with NaN to expose uninitialized reads.
  template <class T>
  T* scratch(size_t count) {
    return static_cast<T*>(
        detail::fill_with_nan(copies_.allocate_bytes(count * sizeof(T)), count * sizeof(T)));
  }

  // Like scratch(), but the memory lasts until the backward pass. There, the same requests in the
  // same order return it with its contents. No other device pointer outlives a call.
  template <class T>
  T* get_saved_buffer(size_t count) {
    auto& [buffers, allocations] = detail::get_saved_buffers(host.step_slot);
    const size_t index = saved_buffers_used_++, bytes = count * sizeof(T);
    if (!host.is_backward) {
      if (index == buffers.size()) buffers.emplace_back();
      allocations.push_back({detail::fill_with_nan(buffers[index].reserve(bytes), bytes), bytes});
    }
    if (index >= allocations.size() || allocations[index].bytes != bytes)
      throw std::logic_error("get_saved_buffer: the forward pass made no request of this size");
    return static_cast<T*>(allocations[index].memory);
  }

  const attncheck_call& host;  // For lengths that the launch depends on. Never write through it.
  attncheck_call device;       // The same, with device pointers. It fits in a kernel's parameters.
  attncheck_reply& reply;

 private:
  void upload(attncheck_tensor& tensor) {
    if (!tensor.data) return;
    char* storage = static_cast<char*>(tensor.storage);
    char* copy = copies_.upload_storage(storage, tensor.storage_bytes);
    tensor.data = copy + (static_cast<char*>(tensor.data) - storage);
    tensor.storage = copy;
  }

  template <class T>
  void upload(const T*& array, const TensorAxes& axes) {
    if (!array) return;
    size_t bytes = sizeof(T);
    for (const TensorAxis axis : axes) bytes *= detail::get_axis_size(host, axis);
    array = reinterpret_cast<const T*>(copies_.upload_array(array, bytes));
  }

  detail::DeviceCopies& copies_;
  size_t saved_buffers_used_ = 0;
};

// Uploads the tensors, calls `launch(Call&)`, downloads them, and converts errors to a status.
template <class Launch>
int32_t run(Launch&& launch, const attncheck_call& host, attncheck_reply& reply) {
  // Never destroyed, since the CUDA runtime may be unloaded before static destructors run.
  static auto& copies = *new detail::DeviceCopies;
  const auto on_device = [&](const attncheck_call&) {
    Call call(host, reply, copies);
    launch(call);
    check(cudaGetLastError(), "launching the kernel");
    check(cudaDeviceSynchronize(), "running the kernel");
    copies.download_changes();
  };
  const int32_t status = run_catching(on_device, host, reply);
  if (status == ATTNCHECK_OK) return status;
  // An error that persists after cudaGetLastError() is sticky: the context is no longer usable.
  cudaGetLastError();
  return cudaDeviceSynchronize() == cudaSuccess ? status : ATTNCHECK_FATAL;
}

// Returns a descriptor that runs `Launch`, or has `unavailable` set if there is no usable GPU. Set
// its other fields as needed.
template <auto Launch>
attncheck_backend make_backend(const char* takes, const char* supports = nullptr,
                               const char* declares = nullptr) {
  const auto keep = [](const std::string& text) {
    static std::deque<std::string> texts;
    return texts.emplace_back(text).c_str();
  };
  // The far layout spans gigabytes of sparse memory, which cannot be copied whole.
  const std::string copyable =
      "q_layout!=far k_layout!=far v_layout!=far out_layout!=far mask_layout!=far "
      "dout_layout!=far ";
  attncheck_backend backend = attncheck::make_backend<require_consistent>(  // Replaced below.
      takes, keep(copyable + (supports ? supports : "")),
      // While one worker waits for the device, the others generate and judge their cases.
      keep(std::string("workers=4 ") + (declares ? declares : "")));
  backend.run = [](void*, const attncheck_call* call, attncheck_reply* reply) {
    return run(Launch, *call, *reply);
  };
  backend.copies = ATTNCHECK_COPIES_INPUTS;
#ifndef ATTNCHECK_CUDA_EMULATOR
  backend.copies |= ATTNCHECK_COPIES_TO_GPU;
#endif
  cudaDeviceProp device{};
  const cudaError_t status = cudaGetDeviceProperties(&device, 0);
  if (status == cudaSuccess) {
    backend.version = keep(device.name);
  } else {
    backend.unavailable = keep(std::string("no usable GPU (") + cudaGetErrorString(status) + ")");
  }
  return backend;
}

}  // namespace attncheck::cuda

// ATTNCHECK_CUDA_BACKEND(launch, takes [, supports [, declares]]) makes this library a plugin.
#define ATTNCHECK_CUDA_BACKEND(launch, ...)                                                      \
  extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {                  \
    static const attncheck_backend backend = attncheck::cuda::make_backend<launch>(__VA_ARGS__); \
    return *name ? nullptr : &backend;                                                           \
  }
