// The transfers between host and device for cuda.h. Only check() is public.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

// Present only in a process that runs under AddressSanitizer.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" __attribute__((weak, visibility("default"))) void __asan_unpoison_memory_region(
    const volatile void*, size_t);

namespace attncheck::cuda {

// Throws unless `status` is success. The call then fails, with `what` in its message.
inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

namespace detail {

constexpr size_t kAlignment = 256;  // That of cudaMalloc.

// A sanitizer detects an overrun only outside the allocation, so buffers must have the exact size.
inline bool wants_exact_buffers() {
#if defined(__SANITIZE_ADDRESS__)
  return true;
#else
  static const bool wanted = std::getenv("ATTNCHECK_CUDA_EXACT_BUFFERS") != nullptr;
  return wanted;
#endif
}

// Device memory that is reused across calls.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  char* reserve(size_t bytes) {
    bytes = std::max<size_t>(bytes, 1);  // An empty tensor needs a non-null pointer.
    if (bytes > capacity_ || wants_exact_buffers()) {
      check(cudaFree(data_), "cudaFree");
      data_ = nullptr;
      capacity_ = 0;
      const size_t capacity = wants_exact_buffers() ? bytes : bytes + bytes / 2;
      check(cudaMalloc(&data_, capacity), "cudaMalloc");
      capacity_ = capacity;
    }
    return static_cast<char*>(data_);
  }

 private:
  void* data_ = nullptr;
  size_t capacity_ = 0;
};

// Page-locked host memory that is reused across calls, so that transfers need not wait.
class PinnedBuffer {
 public:
  // A larger transfer is limited by bandwidth, and would lock too much memory.
  static constexpr size_t kMaxBytes = size_t{8} << 20;

  PinnedBuffer() = default;
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;
  ~PinnedBuffer() { cudaFreeHost(data_); }

  // Returns nullptr if `bytes` exceeds kMaxBytes.
  char* reserve(size_t bytes) {
    if (bytes > kMaxBytes) return nullptr;
    if (bytes >= capacity_) {
      check(cudaFreeHost(data_), "cudaFreeHost");
      data_ = nullptr;
      capacity_ = 0;
      check(cudaMallocHost(&data_, 2 * bytes + kAlignment), "cudaMallocHost");
      capacity_ = 2 * bytes + kAlignment;
    }
    return static_cast<char*>(data_);
  }

 private:
  void* data_ = nullptr;
  size_t capacity_ = 0;
};

// A file that the host compiler builds cannot define a kernel, so it copies every buffer back.
#if defined(__CUDACC__) || defined(ATTNCHECK_CUDA_EMULATOR)
#define ATTNCHECK_CUDA_CHECKSUMS

// Adds a hash of each word and its index to `checksum`.
template <class Word>
__global__ void add_checksum(const Word* words, size_t word_count, Word* checksum) {
  Word sum = 0;
  for (size_t n = size_t{blockIdx.x} * blockDim.x + threadIdx.x; n < word_count;
       n += size_t{gridDim.x} * blockDim.x) {
    Word x = (words[n] + n * 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 32)) * 0x94d049bb133111eb;
    sum += x ^ (x >> 32);
  }
  atomicAdd(checksum, sum);
}
#endif

// The device's copies of one call's buffers. Its memory is reused by the next call.
class DeviceCopies {
 public:
  void reset_copies() {
    copies_.clear();
    used_buffer_count_ = 0;
  }

  char* allocate_bytes(size_t bytes) {
    if (used_buffer_count_ == buffers_.size()) buffers_.emplace_back();
    return buffers_[used_buffer_count_++].device.reserve(bytes);
  }

  // Starts to copy an array that is not copied back.
  const char* upload_array(const void* host, size_t bytes) {
    return start_upload(const_cast<char*>(static_cast<const char*>(host)), bytes, 0).device;
  }

  // Starts to copy the storage of a tensor. Tensors that share it on the host share the copy.
  char* upload_storage(char* host, size_t bytes) {
    for (const Copy& copy : copies_) {
      if (copy.host == host) return copy.device;
    }
    // The suite marks a buffer's margins as out of bounds, but they must be copied too.
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(host, bytes);
    copies_.push_back(start_upload(host, bytes, reinterpret_cast<uintptr_t>(host) % kAlignment));
    return copies_.back().device;
  }

  void finish_uploads() {
    const size_t bytes = 2 * copies_.size() * sizeof(Checksum);
    checksums_ = reinterpret_cast<Checksum*>(allocate_bytes(bytes));
    check(cudaMemset(checksums_, 0, bytes), "clearing the checksums");
    compute_checksums(checksums_);
    // A non-blocking stream would not wait for the copies.
    check(cudaDeviceSynchronize(), "copying to the device");
  }

  // Copies back each storage that changed, so the suite also sees writes to inputs and canaries.
  void download_changes() {
    std::vector<Checksum> checksums(2 * copies_.size());
    const bool has_checksums = compute_checksums(checksums_ + copies_.size());
    check(cudaMemcpy(checksums.data(), checksums_, checksums.size() * sizeof(Checksum),
                     cudaMemcpyDeviceToHost),
          "copying from the device");
    std::vector<Copy> changed;
    for (size_t n = 0; n < copies_.size(); ++n) {
      if (!has_checksums || checksums[n] != checksums[copies_.size() + n])
        changed.push_back(copies_[n]);
    }
    for (const Copy& copy : changed) {
      check(cudaMemcpyAsync(copy.pinned ? copy.pinned : copy.host, copy.device, copy.bytes,
                            cudaMemcpyDeviceToHost),
            "copying from the device");
    }
    check(cudaDeviceSynchronize(), "copying from the device");
    for (const Copy& copy : changed) {
      if (copy.pinned) std::memcpy(copy.host, copy.pinned, copy.bytes);
    }
  }

 private:
  using Checksum = unsigned long long;  // the 64-bit type that atomicAdd takes

  struct Copy {
    char* host;
    char* pinned;  // or nullptr
    char* device;
    size_t bytes;
  };
  struct BufferPair {
    Buffer device;
    PinnedBuffer pinned;
  };

  // The device's copy has the same `misalignment` as the source.
  Copy start_upload(char* host, size_t bytes, size_t misalignment) {
    char* device = allocate_bytes(misalignment + bytes) + misalignment;
    char* pinned = buffers_[used_buffer_count_ - 1].pinned.reserve(bytes);
    if (pinned) std::memcpy(pinned, host, bytes);
    check(cudaMemcpyAsync(device, pinned ? pinned : host, bytes, cudaMemcpyHostToDevice),
          "copying to the device");
    return {host, pinned, device, bytes};
  }

  // Starts a checksum of each storage, which consists of whole words. Returns false if it cannot.
  bool compute_checksums([[maybe_unused]] Checksum* checksums) const {
#ifdef ATTNCHECK_CUDA_CHECKSUMS
    constexpr size_t kThreadCount = 32, kWordsPerThread = 64, kMaxBlockCount = 4096;
    for (const Copy& copy : copies_) {
      const size_t word_count = copy.bytes / sizeof(Checksum);
      cudaLaunchConfig_t config{};
      config.blockDim = kThreadCount;
      config.gridDim = static_cast<unsigned>(
          std::min(kMaxBlockCount, word_count / (kThreadCount * kWordsPerThread) + 1));
      check(cudaLaunchKernelEx(&config, add_checksum<Checksum>,
                               reinterpret_cast<const Checksum*>(copy.device), word_count,
                               checksums++),
            "computing a checksum");
    }
    return true;
#else
    return false;
#endif
  }

  std::deque<BufferPair> buffers_;
  size_t used_buffer_count_ = 0;
  std::vector<Copy> copies_;
  Checksum* checksums_ = nullptr;  // of each copy before the call, and then after it
};

}  // namespace detail
}  // namespace attncheck::cuda
