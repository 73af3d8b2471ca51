// The formats of quantized tensors.
#pragma once

#include <array>
#include <cstdint>

#include "attncheck/backend.h"
#include "spec/case.h"

namespace attncheck {

static_assert(static_cast<int>(Format::kQ4) == ATTNCHECK_FORMAT_Q4_0 &&
              static_cast<int>(Descale::kToken) == ATTNCHECK_DESCALE_TOKEN &&
              static_cast<int>(Rotary::kHalf) == ATTNCHECK_ROTARY_HALF);

struct FormatInfo {
  uint32_t code_dtype;
  uint32_t descale_dtype;
  double min_code;
  double max_code;
};

// `format` must not be Format::kNone.
inline const FormatInfo& get_format_info(Format format) {
  static constexpr FormatInfo kFormatTable[] = {
      {ATTNCHECK_E4M3, ATTNCHECK_F32, -448, 448}, {ATTNCHECK_E5M2, ATTNCHECK_F32, -57344, 57344},
      {ATTNCHECK_I8, ATTNCHECK_F32, -128, 127},   {ATTNCHECK_E4M3, ATTNCHECK_E8M0, -448, 448},
      {ATTNCHECK_I8, ATTNCHECK_F16, -127, 127},   {ATTNCHECK_I8, ATTNCHECK_F16, -8, 7}};
  return kFormatTable[static_cast<int>(format) - 1];
}

inline bool is_block_format(Format format) { return format >= Format::kMxfp8; }

// The next three describe a tensor of `c` that has `format`.
inline bool has_descale(const Case& c, Format format) {
  return is_block_format(format) || (format != Format::kNone && c.descale != Descale::kNone);
}

inline bool has_descale_per_slot(const Case& c, Format format) {
  return is_block_format(format) || (format != Format::kNone && c.descale == Descale::kToken);
}

// `dim` is the size of the tensor's last axis.
inline std::array<int64_t, 4> get_descale_shape(const Case& c, Format format, int64_t dim) {
  if (is_block_format(format))
    return {c.batch, c.kv_heads(), c.kv_len, dim / ATTNCHECK_BLOCK_COLUMNS};
  if (c.descale == Descale::kTensor) return {1, 1, 1, 1};
  return {c.batch, c.kv_heads(), c.descale == Descale::kToken ? c.kv_len : 1, 1};
}

}  // namespace attncheck
