// Vectorized generation of hash-based pseudorandom values.
#pragma once

#include <cstdint>

#include "attncheck/tensor.h"

namespace attncheck {

inline constexpr double kNormalLimit = 3.5;

// Roughly N(0, 1), and always within kNormalLimit of 0: the sum of four uniform 16-bit numbers.
constexpr double convert_bits_to_normal(uint64_t bits) {
  const uint64_t pairs = (bits & 0x0000ffff0000ffff) + (bits >> 16 & 0x0000ffff0000ffff);
  const auto sum = static_cast<int32_t>((pairs + (pairs >> 32)) & 0xffffffff);
  return (sum - 131070) * (1.7320508075688772 / 65536);
}

struct NoiseDistribution {
  double offset;
  double stddev;
};

// Fills `rows` contiguous rows, from `first` on. Element d of row i is
// offset + stddev * convert_bits_to_normal(mix(mix(stream + i) + d * kGoldenGamma)) on every CPU.
void fill_noise(const Row& first, int64_t rows, uint64_t stream, NoiseDistribution distribution);

}  // namespace attncheck
