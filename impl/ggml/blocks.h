// Packs the codes and descales of a call into ggml's block types.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <vector>

#include "attncheck/tensor.h"

namespace attncheck {

inline ggml_type get_ggml_block_type(int32_t format) {
  return format == ATTNCHECK_FORMAT_Q8_0 ? GGML_TYPE_Q8_0 : GGML_TYPE_Q4_0;
}

// Appends the blocks of one row to `bytes`. A block is a float16 descale and its codes. In q4_0,
// byte d holds code d in its low half and code d + 16 in its high half, each with 8 added.
inline void append_ggml_blocks(int32_t format, const Row& codes, const Row& descales,
                               std::vector<uint8_t>& bytes) {
  constexpr int kColumns = ATTNCHECK_BLOCK_COLUMNS;
  for (int64_t block = 0; block < descales.size; ++block) {
    const uint16_t descale = to_f16(static_cast<float>(descales[block]));
    bytes.insert(bytes.end(), {static_cast<uint8_t>(descale), static_cast<uint8_t>(descale >> 8)});
    int8_t values[kColumns];
    codes.load(values, block * kColumns, kColumns);
    if (format == ATTNCHECK_FORMAT_Q8_0) {
      bytes.insert(bytes.end(), values, values + kColumns);
      continue;
    }
    for (int d = 0; d < kColumns / 2; ++d)
      bytes.push_back(((values[d] + 8) & 0xf) | ((values[d + kColumns / 2] + 8) & 0xf) << 4);
  }
}

}  // namespace attncheck
