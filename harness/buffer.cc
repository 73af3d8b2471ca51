#include "harness/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "harness/checksum.h"
#include "harness/verdict.h"
#include "spec/traits.h"

// Present only in a process that runs under AddressSanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
__attribute__((weak, visibility("default"))) void __asan_poison_memory_region(const volatile void*,
                                                                              size_t);
__attribute__((weak, visibility("default"))) void __asan_unpoison_memory_region(
    const volatile void*, size_t);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace attncheck {
namespace {

constexpr size_t kGuardBytes = 1 << 16;  // a whole number of pages on any system
constexpr size_t kMarginBytes = 512;
constexpr size_t kAlignment = kChecksumLanes * sizeof(uint64_t);
constexpr size_t kMinReservedBytes = size_t{1} << 25;
constexpr size_t kMaxRetainedBytes = size_t{1} << 27;
// Above this size, page faults cost more than filling the tensor does.
constexpr size_t kMinHugePageBytes = size_t{1} << 23;
constexpr int64_t kMinSparseElements = int64_t{1} << 31;

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Dense strides with the axes in this order, outermost first.
Shape compute_dense_strides(const Shape& sizes, const std::array<int, 4>& order) {
  Shape strides{};
  int64_t step = 1;
  for (int i = 3; i >= 0; --i) {
    strides[order[i]] = step;
    step *= std::max<int64_t>(1, sizes[order[i]]);
  }
  return strides;
}

// Returns strides with which one outer axis spans just over 2^32 elements.
Shape compute_far_strides(const Shape& shape, uint64_t salt) {
  std::array<int, 4> order = {0, 1, 2, 3};
  for (int attempt = 0; attempt < 6; ++attempt) {
    const int axis = static_cast<int>((salt % 3 + attempt) % 3);
    if (attempt < 3 ? !is_short_axis(shape[axis]) : shape[axis] < 2) continue;
    std::rotate(order.begin(), order.begin() + axis, order.begin() + axis + 1);
    Shape strides = compute_dense_strides(shape, order);
    const int64_t min_stride = (int64_t{1} << 32) / (shape[axis] - 1) + 1;
    strides[axis] = static_cast<int64_t>(round_up(std::max(min_stride, strides[axis]), kAlignment));
    return strides;
  }
  return compute_dense_strides(shape, order);
}

}  // namespace

Shape compute_strides(Layout layout, const Shape& shape, int64_t spare, uint64_t salt) {
  Shape sizes = shape;
  sizes[2] += spare;
  switch (layout) {
    case Layout::kBhld:
    case Layout::kExpanded:
      break;
    case Layout::kBlhd:
      return compute_dense_strides(sizes, {0, 2, 1, 3});
    case Layout::kLbhd:
      return compute_dense_strides(sizes, {2, 0, 1, 3});
    case Layout::kPadded:
      sizes[3] += 8 * static_cast<int64_t>(1 + salt % 3);
      break;
    case Layout::kFused:
      sizes[1] *= 3;
      return compute_dense_strides(sizes, {0, 2, 1, 3});
    case Layout::kFar:
      return compute_far_strides(shape, salt);
    case Layout::kTransposed:
      return compute_dense_strides(sizes, {0, 1, 3, 2});
    case Layout::kStepped: {
      Shape strides = compute_dense_strides(sizes, {0, 1, 2, 3});
      for (int64_t& stride : strides) stride *= 2;
      return strides;
    }
  }
  return compute_dense_strides(sizes, {0, 1, 2, 3});
}

GuardedPages::GuardedPages(size_t min_bytes, size_t guard_before)
    : guard_before_(guard_before),
      size_(round_up(min_bytes, kGuardBytes)),
      mapping_(static_cast<char*>(mmap(nullptr, get_mapped_bytes(), PROT_NONE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (mapping_ != MAP_FAILED && mprotect(begin(), size_, PROT_READ | PROT_WRITE) == 0) return;
  if (mapping_ != MAP_FAILED) munmap(mapping_, get_mapped_bytes());
  abort_property(Status::kSkipped, "this process may not map that much memory");
}

GuardedPages::~GuardedPages() { munmap(mapping_, get_mapped_bytes()); }

size_t GuardedPages::get_mapped_bytes() const { return guard_before_ + size_ + kGuardBytes; }

attncheck_tensor GuardedBuffer::allocate_tensor(const Request& request) {
  attncheck_tensor tensor{.dtype = request.dtype, .rank = 4};
  int64_t span = 1;
  for (int axis = 0; axis < 4; ++axis) {
    tensor.shape[axis] = request.shape[axis];
    tensor.stride[axis] = request.strides[axis];
    span += std::max<int64_t>(0, request.shape[axis] - 1) * request.strides[axis];
  }
  const size_t element_size = element_bytes(request.dtype);
  const size_t bytes = span * element_size;
  const bool at_end = request.placement == Placement::kAgainstEnd;
  const bool at_start = request.placement == Placement::kAgainstStart;
  const size_t misalignment = request.unaligned && !at_start ? element_size : 0;
  const size_t total_bytes =
      round_up((at_start ? 0 : kMarginBytes) + misalignment + bytes, kAlignment) +
      (at_end ? 0 : kMarginBytes);
  const size_t data_offset = at_end && request.unaligned
                                 ? total_bytes - bytes
                                 : (at_start ? 0 : kMarginBytes) + misalignment;

  const bool sparse = span >= kMinSparseElements;
  sparse_pages_.reset();
  if (sparse) {
    // An offset that overflows to a negative int32 must fall in the leading guard pages.
    sparse_pages_.emplace(total_bytes, kMinSparseElements * element_size);
    madvise(sparse_pages_->begin(), sparse_pages_->size(), MADV_NOHUGEPAGE);
  } else if (!dense_pages_ || total_bytes > dense_pages_->size() ||
             (dense_pages_->size() > kMaxRetainedBytes && total_bytes < dense_pages_->size() / 4)) {
    // Over-reserve: untouched pages use no memory, and remapping repeats every page fault.
    dense_pages_.emplace(std::max(total_bytes, kMinReservedBytes), kGuardBytes);
  }
  if (!sparse && total_bytes >= kMinHugePageBytes)
    madvise(dense_pages_->begin(), dense_pages_->size(), MADV_HUGEPAGE);
  const GuardedPages& pages = sparse ? *sparse_pages_ : *dense_pages_;
  char* storage = at_start ? pages.begin() : pages.begin() + pages.size() - total_bytes;
  const DtypeInfo& dtype = get_dtype_info(request.dtype);
  canary_ = request.is_output ? dtype.output_canary : dtype.input_canary;
  words_ = reinterpret_cast<uint64_t*>(storage);
  word_count_ = sparse ? 0 : total_bytes / sizeof(uint64_t);
  std::fill_n(words_, word_count_, canary_);
  tensor_begin_ = storage + data_offset;
  tensor_end_ = tensor_begin_ + bytes;
  tensor.data = tensor_begin_;
  tensor.storage = storage;
  tensor.storage_bytes = total_bytes;
  return tensor;
}

void GuardedBuffer::poison_redzones() const {
  if (!__asan_poison_memory_region || sparse_pages_) return;
  __asan_poison_memory_region(words_, tensor_begin_ - reinterpret_cast<char*>(words_));
  __asan_poison_memory_region(tensor_end_,
                              reinterpret_cast<char*>(words_ + word_count_) - tensor_end_);
}

void GuardedBuffer::unpoison_redzones() const {
  if (__asan_unpoison_memory_region)
    __asan_unpoison_memory_region(words_, word_count_ * sizeof(uint64_t));
}

uint64_t GuardedBuffer::get_checksum() const { return compute_checksum(words_, word_count_); }

void GuardedBuffer::fill_with_canaries(const Row& row) const {
  visit_element_type(row.dtype, [&]<class Bits>(Bits) {
    auto* elements = static_cast<Bits*>(row.data);
    const auto canary = static_cast<Bits>(canary_);
    const int64_t size = row.size, stride = row.stride;
    for (int64_t d = 0; d < size; ++d) elements[d * stride] = canary;
  });
}

int64_t GuardedBuffer::find_canary(const Row& row) const {
  int64_t found = -1;
  visit_element_type(row.dtype, [&]<class Bits>(Bits) {
    const auto* elements = static_cast<const Bits*>(row.data);
    const auto canary = static_cast<Bits>(canary_);
    // Few rows have a canary, and this loop vectorizes, unlike the search.
    Bits has_canary = 0;
    for (int64_t d = 0; d < row.size; ++d) has_canary |= elements[d * row.stride] == canary ? 1 : 0;
    for (int64_t d = row.size - 1; has_canary != 0 && d >= 0; --d) {
      if (elements[d * row.stride] == canary) found = d;
    }
  });
  return found;
}

bool GuardedBuffer::has_only_canaries() const {
  uint64_t difference = 0;
  for (size_t i = 0; i < word_count_; ++i) difference |= words_[i] ^ canary_;
  return difference == 0;
}

}  // namespace attncheck
