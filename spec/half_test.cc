#include "attncheck/half.h"

#include <gtest/gtest.h>

#include <cmath>

namespace attncheck {
namespace {

// Checks every number of the format, and both sides of every midpoint.
void check_format(float (*decode)(uint16_t), uint16_t (*encode)(float), uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const auto next = static_cast<uint16_t>(bits + 1);
    const float midpoint = decode(bits) + (decode(next) - decode(bits)) / 2;
    ASSERT_EQ(encode(decode(bits)), bits);
    ASSERT_EQ(encode(-decode(bits)), bits | 0x8000);
    ASSERT_EQ(encode(std::nextafter(midpoint, 0.0F)), bits);
    ASSERT_EQ(encode(midpoint), bits % 2 == 0 ? bits : next);
    ASSERT_EQ(encode(std::nextafter(midpoint, INFINITY)), next);
  }
  EXPECT_EQ(decode(infinity), INFINITY);
  EXPECT_EQ(encode(INFINITY), infinity);
  EXPECT_TRUE(std::isnan(decode(encode(NAN))));
}

TEST(Half, Float16RoundsToNearestEven) {
  check_format(from_f16, to_f16, 0x7c00);
  EXPECT_EQ(from_f16(0x0001), 0x1p-24F);
  EXPECT_EQ(from_f16(0x7bff), 65504);
  EXPECT_EQ(to_f16(65519), 0x7bff);
  EXPECT_EQ(to_f16(65520), 0x7c00);
}

TEST(Half, Bfloat16RoundsToNearestEven) {
  check_format(from_bf16, to_bf16, 0x7f80);
  EXPECT_EQ(from_bf16(0x3f80), 1);
}

}  // namespace
}  // namespace attncheck
