// Tensor memory, with guard pages on both sides and canaries in all bytes outside the elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "attncheck/backend.h"
#include "spec/array.h"
#include "spec/case.h"

namespace attncheck {

// The position of a tensor relative to its guard pages.
enum class Placement : uint8_t { kBetweenMargins, kAgainstEnd, kAgainstStart };

// Returns the strides of `shape` in `layout`, with `spare` unused rows after each head. `salt`
// selects the gap sizes.
Shape compute_strides(Layout layout, const Shape& shape, int64_t spare, uint64_t salt);

// A page-aligned mapping between two inaccessible guard regions.
class GuardedPages {
 public:
  GuardedPages(size_t min_bytes, size_t guard_before);
  GuardedPages(const GuardedPages&) = delete;
  GuardedPages& operator=(const GuardedPages&) = delete;
  ~GuardedPages();

  char* begin() const { return mapping_ + guard_before_; }
  size_t size() const { return size_; }

 private:
  size_t get_mapped_bytes() const;

  size_t guard_before_;
  size_t size_;
  char* mapping_;
};

// Stores one tensor at a time, and reuses the mapping for the next allocation.
class GuardedBuffer {
 public:
  struct Request {
    uint32_t dtype;
    Shape shape;
    Shape strides;
    Placement placement;
    bool unaligned;
    bool is_output;
  };

  // Allocates a tensor filled with canaries, which are NaN. A tensor that spans 2^31 elements or
  // more uses sparse memory and has no canaries.
  attncheck_tensor allocate_tensor(const Request& request);

  // Call before and after the backend runs. They mark the margins for AddressSanitizer.
  void poison_redzones() const;
  void unpoison_redzones() const;

  uint64_t get_checksum() const;
  void fill_with_canaries(const Row& row) const;
  // The first column of the row that still holds a canary, or -1.
  int64_t find_canary(const Row& row) const;
  bool has_only_canaries() const;

 private:
  // Separate mappings, so that a sparse tensor does not unmap the dense pages and cause page
  // faults.
  std::optional<GuardedPages> dense_pages_;
  std::optional<GuardedPages> sparse_pages_;  // set only while the tensor is sparse
  uint64_t canary_ = 0;                       // repeated to fill a word
  uint64_t* words_ = nullptr;
  size_t word_count_ = 0;
  char* tensor_begin_ = nullptr;
  char* tensor_end_ = nullptr;
};

}  // namespace attncheck
