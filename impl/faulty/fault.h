// Base classes and utilities for the faulty kernels. Each is the tiled kernel with one fault.
//
// A description that ends in "[from QxK]" gives the minimum query and key counts that trigger the
// fault. If several pairs are minimal, it gives the one with the fewest queries.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "impl/variants/catalog.h"

namespace attncheck::catalog {

inline char* get_element_address(const Row& row, int64_t i) {
  return static_cast<char*>(row.data) + i * row.stride * element_bytes(row.dtype);
}

inline Row offset_row(Row row, int64_t element_count) {
  row.data = static_cast<char*>(row.data) + element_count * element_bytes(row.dtype);
  return row;
}

// Returns the offset of `row` from tensor.data, in elements.
inline int64_t get_row_offset(const attncheck_tensor& tensor, const Row& row) {
  return (get_element_address(row, 0) - static_cast<char*>(tensor.data)) /
         element_bytes(tensor.dtype);
}

// Returns `row`, or a row of zeros if it is outside tensor.storage. On an accelerator an
// out-of-bounds read rarely traps, and a crash would make the fault easier to detect than the real
// one.
inline Row zero_if_out_of_bounds(const attncheck_tensor& tensor, const Row& row) {
  static double zero = 0;
  const char* storage = static_cast<char*>(tensor.storage);
  const bool is_in_bounds = get_element_address(row, 0) >= storage &&
                            get_element_address(row, row.size - 1) + element_bytes(row.dtype) <=
                                storage + tensor.storage_bytes;
  return is_in_bounds ? row : Row{&zero, row.dtype, row.size, 0};
}

inline void set_contiguous_strides(attncheck_tensor& tensor) {
  tensor.stride[3] = 1;
  for (int axis = 2; axis >= 0; --axis) {
    tensor.stride[axis] = tensor.stride[axis + 1] * tensor.shape[axis + 1];
  }
}

inline bool has_additive_mask(const attncheck_call& call) {
  return call.mask.data && call.mask.dtype != ATTNCHECK_BOOL;
}

// A kernel that corrupts its arguments and then computes correctly.
struct ArgumentFault : Kernel {
  virtual void corrupt_arguments() = 0;

  void attend_batch() override {
    corrupt_arguments();
    Kernel::attend_batch();
  }
  Row get_mask_row(int64_t i) override {
    return zero_if_out_of_bounds(call.mask, Kernel::get_mask_row(i));
  }
};

// A kernel that reads rows of K and V from the addresses that get_faulty_row() returns.
struct KeyAddressFault : Kernel {
  virtual Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) = 0;

  Row get_key_row(const attncheck_tensor& tensor, int64_t j) override {
    return is_loading_panel ? zero_if_out_of_bounds(tensor, get_faulty_row(tensor, j))
                            : get_correct_row(tensor, j);
  }
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    is_loading_panel = true;
    Kernel::load_panel(tensor, keys, panel);
    is_loading_panel = false;
  }
  Row get_correct_row(const attncheck_tensor& tensor, int64_t j) {
    return Kernel::get_key_row(tensor, j);
  }

  bool is_loading_panel = false;
};

// A kernel that ignores the keys outside get_retained_keys().
struct DroppedKeysFault : Kernel {
  virtual Span get_retained_keys() = 0;

  Span get_visible_keys(int64_t i) override {
    return intersect_spans(Kernel::get_visible_keys(i), get_retained_keys());
  }
};

}  // namespace attncheck::catalog
