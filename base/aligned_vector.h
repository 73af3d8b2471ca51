// Storage for numerical loops.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <vector>

namespace attncheck {

// Requests huge pages for a large block that has not been touched yet, since its page faults would
// otherwise cost more than the arithmetic on it.
inline void request_huge_pages(void* memory, size_t bytes) {
  constexpr size_t kHugePageBytes = size_t{2} << 20;
  if (bytes < 2 * kHugePageBytes) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(memory) % kHugePageBytes;
  madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kHugePageBytes * kHugePageBytes,
          MADV_HUGEPAGE);
}

// Aligns to a cache line, so that no vector load spans two.
template <class T>
struct AlignedAllocator {
  using value_type = T;

  static constexpr std::align_val_t kAlignment{64};

  T* allocate(size_t count) {
    void* memory = ::operator new(count * sizeof(T), kAlignment);
    request_huge_pages(memory, count * sizeof(T));
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t) { ::operator delete(memory, kAlignment); }

  bool operator==(const AlignedAllocator&) const = default;
};

template <class T>
using AlignedVector = std::vector<T, AlignedAllocator<T>>;

}  // namespace attncheck
