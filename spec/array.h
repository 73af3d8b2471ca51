// A contiguous four-axis array that owns its elements.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "attncheck/tensor.h"
#include "base/aligned_vector.h"

namespace attncheck {

using Shape = std::array<int64_t, 4>;

class Array {
 public:
  Array() = default;

  // Creates a zero-filled array. `dtype` is a dtype code from backend.h.
  Array(uint32_t dtype, const Shape& shape) : dtype_(dtype), shape_(shape) {
    const size_t byte_count = shape[0] * shape[1] * shape[2] * shape[3] * element_bytes(dtype);
    bytes_.reserve(byte_count);
    request_huge_pages(bytes_.data(), byte_count);
    bytes_.resize(byte_count);
  }

  bool empty() const { return bytes_.empty(); }
  uint32_t get_dtype() const { return dtype_; }
  const Shape& get_shape() const { return shape_; }
  const std::vector<uint8_t>& get_bytes() const { return bytes_; }

  // An axis of size 1 broadcasts. As with std::span, the Row is writable even if the Array is
  // const.
  Row get_row(int64_t a, int64_t b, int64_t c) const {
    const auto broadcast_index = [&](int axis, int64_t index) {
      return shape_[axis] == 1 ? 0 : index;
    };
    const int64_t index = (broadcast_index(0, a) * shape_[1] + broadcast_index(1, b)) * shape_[2] +
                          broadcast_index(2, c);
    return {const_cast<uint8_t*>(bytes_.data()) + index * shape_[3] * element_bytes(dtype_), dtype_,
            shape_[3], shape_[3] == 1 ? 0 : 1};
  }

  bool operator==(const Array&) const = default;

 private:
  uint32_t dtype_ = 0;
  Shape shape_{};
  std::vector<uint8_t> bytes_;
};

// `array` must be float64.
inline double* get_row_data(const Array& array, int64_t a, int64_t b, int64_t c) {
  return static_cast<double*>(array.get_row(a, b, c).data);
}

// Calls visit(a, b, c) for each row of an array of this shape.
template <class Visit>
void for_each_row(const Shape& shape, Visit&& visit) {
  for (int64_t a = 0; a < shape[0]; ++a) {
    for (int64_t b = 0; b < shape[1]; ++b) {
      for (int64_t c = 0; c < shape[2]; ++c) visit(a, b, c);
    }
  }
}

// Calls visit(Bits{}) with the unsigned type that is as wide as the dtype.
template <class Visit>
void visit_element_type(uint32_t dtype, Visit&& visit) {
  const int64_t bytes = element_bytes(dtype);
  if (bytes == 1) return visit(uint8_t{});
  if (bytes == 2) return visit(uint16_t{});
  if (bytes == 4) return visit(uint32_t{});
  if (bytes == 8) return visit(uint64_t{});
  reject_dtype(dtype);
}

// Copies the bits of one row into another of the same size and dtype.
inline void copy_row(const Row& from, const Row& to) {
  if (from.stride <= 1 && to.stride <= 1) {
    std::memcpy(to.data, from.data, from.size * element_bytes(from.dtype));
    return;
  }
  visit_element_type(from.dtype, [&]<class Bits>(Bits) {
    for (int64_t i = 0; i < from.size; ++i) {
      static_cast<Bits*>(to.data)[i * to.stride] = static_cast<Bits*>(from.data)[i * from.stride];
    }
  });
}

inline void fill_row(const Row& row, double value) {
  for (int64_t i = 0; i < row.size; ++i) row.set(i, value);
}

}  // namespace attncheck
