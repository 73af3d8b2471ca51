// The host API of the emulated device: memory allocation, kernel launches and error reporting.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "block.h"
#include "cuda_runtime.h"

namespace {

constexpr size_t kDefaultSharedBytes = size_t{48} * 1024;
constexpr unsigned kMaxThreads = 1024;

std::map<const char*, size_t, std::greater<>> allocations;
std::map<const void*, size_t> shared_limits;
cudaError_t last_error = cudaSuccess;
// As on a GPU, a kernel fault is a sticky error: subsequent calls all report it.
const char* kernel_fault = nullptr;

size_t downloaded_bytes = 0;

struct Transfer {
  void* destination;
  const void* source;
  size_t bytes;
};
std::vector<Transfer> pending_transfers;

void complete_transfers() {
  for (const Transfer& transfer : std::exchange(pending_transfers, {}))
    std::memcpy(transfer.destination, transfer.source, transfer.bytes);
}

cudaError_t set_last_error(cudaError_t error) { return last_error = error; }

bool is_on_device(const void* memory, size_t bytes) {
  const char* begin = static_cast<const char*>(memory);
  const auto allocation = allocations.lower_bound(begin);
  return allocation != allocations.end() && begin + bytes <= allocation->first + allocation->second;
}

}  // namespace

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  properties->name = "emulated on the CPU";
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (kernel_fault) return set_last_error(cudaErrorLaunchFailure);
  if (posix_memalign(memory, 256, bytes) != 0) return set_last_error(cudaErrorMemoryAllocation);
  allocations[static_cast<char*>(*memory)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  complete_transfers();
  if (memory && allocations.erase(static_cast<char*>(memory)) == 0) {
    return set_last_error(cudaErrorInvalidValue);
  }
  std::free(memory);
  return cudaDeviceSynchronize();
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes,
                            cudaMemcpyKind kind) {
  if (kernel_fault) return set_last_error(cudaErrorLaunchFailure);
  if (!is_on_device(kind == cudaMemcpyHostToDevice ? destination : source, bytes)) {
    return set_last_error(cudaErrorInvalidValue);
  }
  if (kind == cudaMemcpyDeviceToHost) downloaded_bytes += bytes;
  pending_transfers.push_back({destination, source, bytes});
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(destination, source, bytes, kind);
  complete_transfers();
  return status;
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  *memory = std::malloc(bytes);
  return *memory ? cudaSuccess : set_last_error(cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void* memory) {
  complete_transfers();
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* memory, int byte, size_t bytes) {
  if (kernel_fault) return set_last_error(cudaErrorLaunchFailure);
  if (!is_on_device(memory, bytes)) return set_last_error(cudaErrorInvalidValue);
  complete_transfers();
  std::memset(memory, byte, bytes);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  complete_transfers();
  return kernel_fault ? set_last_error(cudaErrorLaunchFailure) : cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    default:
      return kernel_fault ? kernel_fault : "unspecified launch failure";
  }
}

namespace emulator {

size_t get_downloaded_bytes() { return downloaded_bytes; }

cudaError_t set_shared_memory_limit(const void* kernel, int bytes) {
  if (bytes < 0 || static_cast<size_t>(bytes) > kMaxSharedBytes)
    return set_last_error(cudaErrorInvalidValue);
  shared_limits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch_grid(const cudaLaunchConfig_t& config, const void* kernel,
                        const std::function<void()>& thread) {
  const unsigned thread_count = config.blockDim.x;
  if (config.gridDim.x == 0 || thread_count == 0 || thread_count > kMaxThreads ||
      thread_count % kWarpSize != 0) {
    return set_last_error(cudaErrorInvalidConfiguration);
  }
  const size_t shared_limit = shared_limits.try_emplace(kernel, kDefaultSharedBytes).first->second;
  if (config.dynamicSmemBytes > shared_limit) return set_last_error(cudaErrorInvalidValue);
  complete_transfers();
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  // As on a GPU, the order of blocks differs between launches, and so does that of their atomics.
  static std::minstd_rand generator;  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  std::vector<unsigned> block_order(gridDim.x);
  std::iota(block_order.begin(), block_order.end(), 0);
  std::shuffle(block_order.begin(), block_order.end(), generator);
  for (size_t n = 0; n < block_order.size() && !kernel_fault; ++n) {
    blockIdx.x = block_order[n];
    kernel_fault = run_block(thread, config.dynamicSmemBytes);
  }
  return cudaSuccess;
}

}  // namespace emulator
