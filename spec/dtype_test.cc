#include "spec/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

#include "base/strings.h"
#include "spec/array.h"
#include "spec/fields.h"
#include "spec/noise.h"

namespace attncheck {
namespace {

double round_to_dtype(const DtypeInfo& info, double value) {
  uint64_t storage = 0;
  const Row element{&storage, info.code, 1, 1};
  element.set(0, value);
  return element[0];
}

TEST(DtypeTable, CodecsRoundWithinTheRoundoff) {
  Rng rng(1);
  for (const DtypeInfo& info : kFloatDtypes) {
    SCOPED_TRACE(info.name);
    double max_error = 0;
    for (int sample = 0; sample < 2000; ++sample) {
      const double value =
          std::ldexp(rng.sample_integer(1 << 28, 1 << 29), rng.sample_integer(-30, -26));
      const double rounded = round_to_dtype(info, value);
      max_error = std::max(max_error, std::abs(rounded - value) / value);
      ASSERT_EQ(round_to_dtype(info, rounded), rounded);
      ASSERT_EQ(round_to_dtype(info, -value), -rounded);
    }
    EXPECT_LE(max_error, info.roundoff);
    // The samples are exact in float64.
    EXPECT_TRUE(info.bit_count == 64 || max_error > info.roundoff / 2);
  }
}

TEST(DtypeTable, RangesAndSpecialValuesMatchTheCodecs) {
  for (const DtypeInfo& info : kDtypeTable) {
    SCOPED_TRACE(info.name);
    EXPECT_EQ(round_to_dtype(info, info.largest), info.largest);
    if (!info.is_float) continue;
    EXPECT_EQ(std::isnan(round_to_dtype(info, NAN)), info.has_nan);
    EXPECT_EQ(std::isinf(round_to_dtype(info, info.largest * (1 + 2 * info.roundoff))),
              info.has_infinity);
  }
}

TEST(DtypeTable, CanariesAreDistinctNans) {
  for (const DtypeInfo& info : kDtypeTable) {
    if (!info.has_nan) continue;
    SCOPED_TRACE(info.name);
    EXPECT_TRUE(info.input_canary != info.output_canary || !info.is_float);
    for (uint64_t canary : {info.input_canary, info.output_canary}) {
      const Row elements{&canary, info.code, 64 / info.bit_count, 1};
      for (int64_t i = 0; i < elements.size; ++i) EXPECT_TRUE(std::isnan(elements[i]));
    }
  }
}

TEST(DtypeTable, EveryNameSelectsItsRow) {
  for (const DtypeInfo& info : kFloatDtypes) {
    EXPECT_EQ(&get_dtype_info(to_dtype(info.code)), &info);
    for (const std::string& name : split_string(
             format_string("{} {} torch.{}", info.name, info.aliases, info.array_library_name)))
      EXPECT_EQ(static_cast<Dtype>(get_field("dtype").parse_value(name)), to_dtype(info.code))
          << name;
  }
}

TEST(DtypeTable, UnknownDtypeThrows) {
  constexpr uint32_t kComplex64 = 0x14005;
  uint64_t storage = 0;
  const Row element{&storage, kComplex64, 1, 1};
  EXPECT_EQ(find_dtype_info(kComplex64), nullptr);
  EXPECT_THROW(get_dtype_info(kComplex64), std::invalid_argument);
  EXPECT_THROW(get_dtype_info(static_cast<Dtype>(kFloatDtypes.size())), std::invalid_argument);
  EXPECT_THROW(to_dtype(ATTNCHECK_BOOL), std::invalid_argument);
  EXPECT_THROW(element[0], std::invalid_argument);
  EXPECT_THROW(element.set(0, 1), std::invalid_argument);
  EXPECT_THROW(fill_noise(element, 1, 0, {0, 1}), std::invalid_argument);
}

}  // namespace
}  // namespace attncheck
