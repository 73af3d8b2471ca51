// Plain loops, which the compiler vectorizes once for each instruction set that Highway selects.
#include "spec/noise.h"

#include <algorithm>
#include <type_traits>

#include "base/hash.h"
#include "spec/simd_dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "spec/noise.cc"
#include "hwy/foreach_target.h"

// This must come after foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::HWY_NAMESPACE {

template <class Codec, class Element>
HWY_INLINE void fill_rows(Element* HWY_RESTRICT to, int64_t rows, int64_t columns, uint64_t stream,
                          NoiseDistribution distribution) {
  // Counters are gathered across rows, so that short rows fill whole vectors too.
  constexpr int64_t kChunkSize = 256;
  uint64_t counters[kChunkSize];
  int64_t count = 0;
  const auto flush_counters = [&]() HWY_ATTR {
    // Rounding to 16 bits gets a loop of its own, in which twice as many elements fit a vector.
    std::conditional_t<(sizeof(Element) < sizeof(float)), float, Element> wide[kChunkSize];
    for (int64_t e = 0; e < count; ++e)
      wide[e] =
          distribution.offset + distribution.stddev * convert_bits_to_normal(mix_bits(counters[e]));
    for (int64_t e = 0; e < count; ++e) to[e] = Codec::encode(wide[e]);
    to += count;
    count = 0;
  };
  for (int64_t i = 0; i < rows; ++i) {
    const uint64_t row = mix_bits(stream + i);
    for (int64_t d = 0; d < columns;) {
      const int64_t run = std::min(columns - d, kChunkSize - count);
      for (int64_t e = 0; e < run; ++e) counters[count + e] = row + (d + e) * kGoldenGamma;
      d += run;
      count += run;
      if (count == kChunkSize) flush_counters();
    }
  }
  flush_counters();
}

void fill_noise(const Row& first, int64_t rows, uint64_t stream, NoiseDistribution distribution) {
  visit_float_codec(first.dtype, [&]<class Codec>(Codec) HWY_ATTR {
    fill_rows<Codec>(static_cast<typename Codec::Storage*>(first.data), rows, first.size, stream,
                     distribution);
  });
}

}  // namespace attncheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace attncheck {
ATTNCHECK_SIMD_EXPORT(fill_noise)
}  // namespace attncheck

#if HWY_ONCE
namespace attncheck {

void fill_noise(const Row& first, int64_t rows, uint64_t stream, NoiseDistribution distribution) {
  ATTNCHECK_SIMD_DISPATCH(fill_noise)(first, rows, stream, distribution);
}

}  // namespace attncheck
#endif
