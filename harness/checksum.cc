#include "harness/checksum.h"

#include "base/hash.h"
#include "spec/simd_dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "harness/checksum.cc"
#include "hwy/foreach_target.h"

// This must come after foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::HWY_NAMESPACE {

// A Fletcher sum in each lane.
uint64_t compute_checksum(const uint64_t* words, size_t count) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::CappedTag<uint64_t, kChecksumLanes> tag;
  auto sums = hn::Zero(tag);
  auto sums_of_sums = hn::Zero(tag);
  for (size_t i = 0; i < count; i += hn::Lanes(tag)) {
    const auto next = hn::LoadU(tag, words + i);
    // The xorshift prevents pairs of flipped sign bits from cancelling.
    sums = hn::Add(sums, hn::Xor(next, hn::ShiftRight<37>(next)));
    sums_of_sums = hn::Add(sums_of_sums, sums);
  }
  uint64_t lanes[2 * kChecksumLanes] = {};
  hn::StoreU(sums, tag, lanes);
  hn::StoreU(sums_of_sums, tag, lanes + kChecksumLanes);
  uint64_t total = 0;
  for (const uint64_t lane : lanes) total = total * kGoldenGamma + lane;
  return total;
}

}  // namespace attncheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace attncheck {
ATTNCHECK_SIMD_EXPORT(compute_checksum)
}  // namespace attncheck

#if HWY_ONCE
namespace attncheck {

uint64_t compute_checksum(const uint64_t* words, size_t count) {
  return ATTNCHECK_SIMD_DISPATCH(compute_checksum)(words, count);
}

}  // namespace attncheck
#endif
