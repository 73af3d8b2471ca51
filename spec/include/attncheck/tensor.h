// Reading and writing the elements of an attncheck_tensor, whatever its dtype and strides.
#pragma once

#include <cstdint>

#include "attncheck/backend.h"
#include "attncheck/dtype.h"
#include "attncheck/half.h"

namespace attncheck {

inline int64_t element_bytes(uint32_t dtype) { return (dtype >> 8 & 0xff) / 8; }

// The last axis of a tensor, at fixed values of the other three.
struct Row {
  void* data;
  uint32_t dtype;
  int64_t size;
  int64_t stride;

  // Converts `count` elements, starting at `first`. Throws if `dtype` is unknown.
  template <class T>
  void load(T* to, int64_t first, int64_t count) const {
    if (count <= 0) return;  // An absent tensor has no dtype.
    visit_codec(dtype, [&](auto codec) {
      const auto* from = static_cast<typename decltype(codec)::Storage*>(data) + first * stride;
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<T>(codec.decode(from[i * stride]));
    });
  }

  template <class T>
  void store(const T* from, int64_t first, int64_t count) const {
    if (count <= 0) return;
    visit_codec(dtype, [&](auto codec) {
      auto* to = static_cast<typename decltype(codec)::Storage*>(data) + first * stride;
      for (int64_t i = 0; i < count; ++i) to[i * stride] = codec.encode(from[i]);
    });
  }

  template <class T>
  void load(T* to) const {
    load(to, 0, size);
  }

  template <class T>
  void store(const T* from) const {
    store(from, 0, size);
  }

  double operator[](int64_t i) const {
    double value = 0;
    load(&value, i, 1);
    return value;
  }

  void set(int64_t i, double value) const { store(&value, i, 1); }
};

// Row [a, b, c]. An axis of size 1 broadcasts: any index reads its one element.
inline Row row(const attncheck_tensor& tensor, int64_t a, int64_t b, int64_t c) {
  const auto stride = [&](int axis) { return tensor.shape[axis] == 1 ? 0 : tensor.stride[axis]; };
  const int64_t offset = a * stride(0) + b * stride(1) + c * stride(2);
  return {static_cast<char*>(tensor.data) + offset * element_bytes(tensor.dtype), tensor.dtype,
          tensor.shape[3], tensor.shape[3] == 1 ? 0 : tensor.stride[3]};
}

}  // namespace attncheck
