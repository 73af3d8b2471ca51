#include "impl/ggml/blocks.h"

#include <ggml-cpu.h>
#include <gtest/gtest.h>

#include <cmath>

#include "spec/quantization.h"

namespace attncheck {
namespace {

// Every finite float16 descale, with every code in every column of a block.
TEST(GgmlBlocks, DequantizeToTheValuesOfTheSpec) {
  ggml_cpu_init();
  for (const Format format : {Format::kQ8, Format::kQ4}) {
    const FormatInfo& info = get_format_info(format);
    const auto code_count = static_cast<int>(info.max_code - info.min_code + 1);
    const Problem problem{.c = {.k_format = format},
                          .k = Array(info.code_dtype, {1, 1, 1, ATTNCHECK_BLOCK_COLUMNS}),
                          .k_descale = Array(info.descale_dtype, {1, 1, 1, 1})};
    const Row codes = problem.k.get_row(0, 0, 0), descales = problem.k_descale.get_row(0, 0, 0);
    for (int bits = 0; bits <= UINT16_MAX; ++bits) {
      if (!std::isfinite(from_f16(bits))) continue;
      descales.set(0, from_f16(bits));
      for (int d = 0; d < codes.size; ++d)
        static_cast<int8_t*>(codes.data)[d] = info.min_code + (bits + d + d / 16) % code_count;
      std::vector<uint8_t> bytes;
      append_ggml_blocks(static_cast<int32_t>(format), codes, descales, bytes);
      const ggml_type type = get_ggml_block_type(static_cast<int32_t>(format));
      ASSERT_EQ(bytes.size(), ggml_row_size(type, codes.size));
      float expected[ATTNCHECK_BLOCK_COLUMNS];
      double actual[ATTNCHECK_BLOCK_COLUMNS];
      ggml_get_type_traits(type)->to_float(bytes.data(), expected, codes.size);
      InputTensor(problem, Stream::kK).load_values(0, 0, 0, actual);
      ASSERT_TRUE(std::ranges::equal(actual, expected)) << ggml_type_name(type) << " " << bits;
    }
  }
}

}  // namespace
}  // namespace attncheck
