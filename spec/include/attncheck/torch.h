// An attncheck_tensor as an at::Tensor over the same memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include "attncheck/backend.h"
#include "attncheck/dtype.h"

namespace attncheck {

inline at::ScalarType torch_dtype(uint32_t dtype) {
  switch (dtype) {
    case ATTNCHECK_F64:
      return at::kDouble;
    case ATTNCHECK_F32:
      return at::kFloat;
    case ATTNCHECK_F16:
      return at::kHalf;
    case ATTNCHECK_BF16:
      return at::kBFloat16;
    case ATTNCHECK_I32:
      return at::kInt;
    case ATTNCHECK_I8:
      return at::kChar;
    case ATTNCHECK_E4M3:
      return at::kFloat8_e4m3fn;
    case ATTNCHECK_E5M2:
      return at::kFloat8_e5m2;
    case ATTNCHECK_E8M0:
      return at::kFloat8_e8m0fnu;
    case ATTNCHECK_BOOL:
      return at::kBool;
    default:
      if (dtype == 0) return at::kBool;  // An absent tensor has no dtype.
      reject_dtype(dtype);
  }
}

// Returns a view of `tensor` with `tensor.rank` dimensions and the same strides.
inline at::Tensor as_torch(const attncheck_tensor& tensor) {
  return at::from_blob(tensor.data, at::IntArrayRef(tensor.shape).slice(4 - tensor.rank),
                       at::IntArrayRef(tensor.stride).slice(4 - tensor.rank),
                       at::TensorOptions(torch_dtype(tensor.dtype)));
}

}  // namespace attncheck
