// Compares the 8-bit codecs with PyTorch's, on every code point and at every rounding boundary.
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e8m0fnu.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "attncheck/dtype.h"

namespace attncheck {
namespace {

template <class TorchType, uint32_t Code>
void expect_equal_decoding() {
  for (int bits = 0; bits < 256; ++bits) {
    const float expected = TorchType(bits, TorchType::from_bits());
    const float actual = DtypeCodec<Code>::decode(bits);
    ASSERT_EQ(std::isnan(actual), std::isnan(expected)) << bits;
    if (std::isnan(expected)) continue;
    ASSERT_EQ(std::bit_cast<uint32_t>(actual), std::bit_cast<uint32_t>(expected)) << bits;
    ASSERT_EQ(DtypeCodec<Code>::encode(actual), bits);
  }
  EXPECT_TRUE(std::isnan(DtypeCodec<Code>::decode(DtypeCodec<Code>::encode(NAN))));
}

// Each midpoint of two codes is a float16 value. Libraries differ on values that overflow.
template <class TorchType, uint32_t Code>
void expect_equal_rounding() {
  for (int bits = 0; bits <= UINT16_MAX; ++bits) {
    const float half = from_f16(bits);
    if (!(std::abs(half) <= get_dtype_info(Code).largest)) continue;
    for (const float value :
         {std::nextafter(half, -HUGE_VALF), half, std::nextafter(half, HUGE_VALF)})
      ASSERT_EQ(DtypeCodec<Code>::encode(value), TorchType(value).x) << value;
  }
}

TEST(Fp8Codecs, DecodeEveryCodePointAsPyTorchDoes) {
  expect_equal_decoding<c10::Float8_e4m3fn, ATTNCHECK_E4M3>();
  expect_equal_decoding<c10::Float8_e5m2, ATTNCHECK_E5M2>();
  expect_equal_decoding<c10::Float8_e8m0fnu, ATTNCHECK_E8M0>();
}

TEST(Fp8Codecs, RoundAsPyTorchDoes) {
  expect_equal_rounding<c10::Float8_e4m3fn, ATTNCHECK_E4M3>();
  expect_equal_rounding<c10::Float8_e5m2, ATTNCHECK_E5M2>();
}

TEST(Int8Codec, RoundsToEvenAndSaturates) {
  for (int quarters = -600; quarters <= 600; ++quarters) {
    const float value = quarters / 4.0F;
    ASSERT_EQ(to_int8(value), std::fmin(127, std::fmax(-128, std::nearbyint(value)))) << value;
  }
}

}  // namespace
}  // namespace attncheck
