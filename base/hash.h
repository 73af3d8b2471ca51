// Integer hashing, the source of all randomness. Results are identical on every platform.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>

namespace attncheck {

inline constexpr uint64_t kGoldenGamma = 0x9e3779b97f4a7c15;

// The finalizer of SplitMix64.
constexpr uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

template <class... Parts>
constexpr uint64_t compute_hash(Parts... parts) {
  uint64_t state = 0;
  ((state = mix_bits(state + kGoldenGamma + static_cast<uint64_t>(parts))), ...);
  return state;
}

constexpr uint64_t compute_digest(std::string_view bytes) {
  uint64_t state = 0;
  for (const unsigned char byte : bytes) state = compute_hash(state, byte);
  return state;
}

class Rng {
 public:
  explicit Rng(uint64_t seed) : state_(seed) {}

  uint64_t generate_bits() { return mix_bits(state_ += kGoldenGamma); }
  bool sample_bernoulli(double probability) {
    return static_cast<double>(generate_bits() >> 11) * 0x1p-53 < probability;
  }

  // Uniform over [low, high]. Returns `low` if the range is empty.
  int64_t sample_integer(int64_t low, int64_t high) {
    return high <= low ? low : low + static_cast<int64_t>(generate_bits() % (high - low + 1));
  }

  // Approximately log-uniform over [1, high].
  int64_t sample_log_uniform(int64_t high) {
    const auto bit_count = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(high)));
    const int64_t low = int64_t{1} << sample_integer(0, bit_count - 1);
    return sample_integer(low, std::min(high, 2 * low - 1));
  }

  template <class T>
  T sample_choice(std::initializer_list<T> choices) {
    return choices.begin()[generate_bits() % choices.size()];
  }

  // Unlike std::shuffle, it gives the same order on every platform.
  template <class Range>
  void shuffle_elements(Range&& elements) {
    for (auto i = static_cast<int64_t>(elements.size()) - 1; i > 0; --i)
      std::swap(elements[i], elements[sample_integer(0, i)]);
  }

 private:
  uint64_t state_;
};

}  // namespace attncheck
