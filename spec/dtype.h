// The rows of the dtype table for the dtypes of a Case.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "attncheck/dtype.h"
#include "spec/case.h"

namespace attncheck {

static_assert(std::ranges::is_partitioned(kDtypeTable, &DtypeInfo::is_float));

// The value of a Dtype is an index into these rows.
inline constexpr std::span<const DtypeInfo> kFloatDtypes(kDtypeTable,
                                                         std::ranges::count(kDtypeTable, true,
                                                                            &DtypeInfo::is_float));

// Throws if `dtype` has no row.
constexpr const DtypeInfo& get_dtype_info(Dtype dtype) {
  const auto index = static_cast<uint32_t>(dtype);
  if (index >= kFloatDtypes.size()) reject_dtype(index);
  return kFloatDtypes[index];
}

// Throws unless `code` is a floating-point dtype.
constexpr Dtype to_dtype(uint32_t code) {
  const DtypeInfo& info = get_dtype_info(code);
  if (!info.is_float) reject_dtype(code);
  return static_cast<Dtype>(&info - kDtypeTable);
}

static_assert(to_dtype(ATTNCHECK_F32) == Dtype::kF32 && to_dtype(ATTNCHECK_F64) == Dtype::kF64 &&
              to_dtype(ATTNCHECK_F16) == Dtype::kF16 && to_dtype(ATTNCHECK_BF16) == Dtype::kBf16);

constexpr bool is_narrower_than_f32(Dtype dtype) { return get_dtype_info(dtype).bit_count < 32; }

// The type in which a kernel of the default precision class keeps scores and sums.
constexpr Dtype get_accumulator_dtype(const Case& c) {
  return c.dtype == Dtype::kF64 ? Dtype::kF64 : Dtype::kF32;
}

// Value recipes and bounds cover two ranges: float16's, and bfloat16's or more. Throws for others.
constexpr bool has_f16_range(Dtype dtype) {
  const DtypeInfo& info = get_dtype_info(dtype);
  if (info.largest >= get_dtype_info(Dtype::kBf16).largest) return false;
  if (dtype != Dtype::kF16) reject_dtype(info.code);
  return true;
}

// Whether values must stay within float16's small range.
constexpr bool has_f16_tensor(const Case& c) {
  bool found = false;
  for (const Dtype dtype : {c.dtype, c.k_dtype, c.v_dtype, c.out_dtype})
    found = has_f16_range(dtype) || found;
  return found;
}

}  // namespace attncheck
