// Derives a sequence of choices from one quantile in [0, 1).
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <iterator>

#include "base/hash.h"

namespace attncheck {

inline double map_to_unit_interval(uint64_t bits) {
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

// Evenly spaced quantiles give each combination of the first few choices a proportional frequency.
// A run has few large cases, so independent sampling would miss some combinations.
class StratifiedSampler {
 public:
  explicit StratifiedSampler(double quantile) : quantile_(quantile) {}
  explicit StratifiedSampler(Rng& rng) : quantile_(map_to_unit_interval(rng.generate_bits())) {}

  template <class Choices, class WeightFunction>
  const auto& sample_weighted(const Choices& choices, WeightFunction get_weight) {
    double total_weight = 0;
    for (const auto& choice : choices) total_weight += get_weight(choice);
    double remainder = std::clamp(quantile_, 0.0, 1 - 0x1p-40) * total_weight;
    auto chosen = std::begin(choices);
    while (remainder >= get_weight(*chosen)) remainder -= get_weight(*chosen++);
    quantile_ = remainder / get_weight(*chosen);
    return *chosen;
  }

  template <class T>
  T sample_uniform(std::initializer_list<T> choices) {
    return sample_weighted(choices, [](const T&) { return 1.0; });
  }

  bool sample_bernoulli(double probability) {
    constexpr bool kOutcomes[] = {true, false};
    return sample_weighted(kOutcomes,
                           [&](bool outcome) { return outcome ? probability : 1 - probability; });
  }

 private:
  double quantile_;
};

}  // namespace attncheck
