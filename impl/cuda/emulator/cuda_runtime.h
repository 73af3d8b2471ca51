// The subset of CUDA required to run a kernel's source on the CPU, with CUDA's names and semantics.
// Grids and blocks are one-dimensional, a block's size is a multiple of the warp size, and warp
// operations involve every lane.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier)
#define ATTNCHECK_CUDA_EMULATOR
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
// Only `extern __shared__ float shared_memory[];` is emulated, at global scope.
#define __shared__

struct dim3 {
  dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorLaunchFailure
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaDeviceProp {
  const char* name;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
};

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemcpy(void* destination, const void* source, size_t bytes, cudaMemcpyKind kind);
// The transfer is delayed until the next launch or synchronous call, as it may be on a GPU.
cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes,
                            cudaMemcpyKind kind);
cudaError_t cudaMallocHost(void** memory, size_t bytes);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaMemset(void* memory, int byte, size_t bytes);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);

namespace emulator {

// The total that has been copied from the device.
size_t get_downloaded_bytes();

cudaError_t set_shared_memory_limit(const void* kernel, int bytes);
cudaError_t launch_grid(const cudaLaunchConfig_t& config, const void* kernel,
                        const std::function<void()>& thread);

// Synchronizes the warp. Returns each of the 32 lanes' `word`, then a bit mask of the nonzero ones.
const uint32_t* exchange_words(unsigned lanes, uint32_t word);

}  // namespace emulator

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::set_shared_memory_limit(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel,
                               const Arguments&... arguments) {
  return emulator::launch_grid(*config, reinterpret_cast<const void*>(kernel),
                               [&] { kernel(arguments...); });
}

int __syncthreads_or(int predicate);
inline void __syncthreads() { __syncthreads_or(0); }
[[noreturn]] void __trap();

inline int __any_sync(unsigned lanes, int predicate) {
  return emulator::exchange_words(lanes, predicate)[32] != 0;
}

inline float __shfl_xor_sync(unsigned lanes, float value, int distance) {
  uint32_t word = 0;
  std::memcpy(&word, &value, sizeof word);
  const uint32_t* words = emulator::exchange_words(lanes, word);
  std::memcpy(&value, &words[(threadIdx.x ^ distance) % 32], sizeof value);
  return value;
}
// NOLINTEND(bugprone-reserved-identifier)

// Threads never run concurrently.
template <class Number>
Number atomicAdd(Number* address, std::type_identity_t<Number> value) {
  return std::exchange(*address, *address + value);
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
