// Arithmetic on key ranges, structured so that compilers vectorize it without reordering any sum.
// Key j always maps to SIMD lane j % kLanes, so trailing zeros leave the result bitwise unchanged.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "attncheck/half.h"

namespace attncheck::tiled {

// The start and the length of every key range are multiples of kLanes.
constexpr int64_t kLanes = 16;

template <class Real>
constexpr Real kMinusInfinity = -std::numeric_limits<Real>::infinity();

constexpr int64_t round_down(int64_t n, int64_t multiple) { return n / multiple * multiple; }
constexpr int64_t round_up(int64_t n, int64_t multiple) {
  return round_down(n + multiple - 1, multiple);
}

inline double compute_exp(double x) { return std::exp(x); }

// Returns e^x for x < 88, within 2 ulp. Propagates NaN, and flushes subnormal results to 0.
inline float compute_exp(float x) {
  constexpr float kMinArgument = -87.3F;
  constexpr float kRoundingBias = 0x1.8p23F;  // Rounds an addend to an integer in the low bits.
  const float clamped = x < kMinArgument ? kMinArgument : x;
  const float biased = clamped * 1.44269504F + kRoundingBias;
  const float n = biased - kRoundingBias;
  // ln 2 is split into two terms. The first has few enough bits that its product with n is exact.
  const float r = (clamped - n * 0.693359375F) + n * 2.12194440e-4F;
  const float tail = 1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)));
  const float series = 1 + (r + r * r * (0.5F + r * (1.F / 6 + r * tail)));
  const float power = detail::float_of((detail::bits_of(biased) + 127) << 23);
  return x < kMinArgument ? 0 : series * power;
}

// Reduces term(j, l), the term of key j + l, within each lane, and then across lanes as a tree.
template <class Real, class Term, class Combine>
Real reduce_lanes(int64_t count, Real identity, Term term, Combine combine) {
  Real lanes[kLanes];
  for (Real& lane : lanes) lane = identity;
  for (int64_t j = 0; j < count; j += kLanes) {
#pragma GCC unroll 16
    for (int64_t l = 0; l < kLanes; ++l) lanes[l] = combine(lanes[l], term(j, l));
  }
  Real partial_results[4];
  for (int l = 0; l < 4; ++l) {
    partial_results[l] =
        combine(combine(lanes[l], lanes[l + 4]), combine(lanes[l + 8], lanes[l + 12]));
  }
  return combine(combine(partial_results[0], partial_results[2]),
                 combine(partial_results[1], partial_results[3]));
}

// Ignores NaN values, which propagate to the output through compute_exp().
template <class Real>
Real compute_max(const Real* values, int64_t count) {
  return reduce_lanes(
      count, kMinusInfinity<Real>, [=](int64_t j, int64_t l) { return values[j + l]; },
      [](Real a, Real b) { return b > a ? b : a; });
}

template <class Real>
Real compute_sum(const Real* values, int64_t count) {
  return reduce_lanes(
      count, Real{0}, [=](int64_t j, int64_t l) { return values[j + l]; },
      [](Real a, Real b) { return a + b; });
}

// The keys or values of one head, as [key / kLanes, dim, key % kLanes]. Unset keys are zero.
template <class Real>
class Panel {
 public:
  void reset_storage(int64_t keys, int64_t dim) {
    dim_ = dim;
    data_.assign(round_up(keys, kLanes) * dim, 0);
  }

  Real& at(int64_t key, int64_t d) {
    return data_[round_down(key, kLanes) * dim_ + d * kLanes + key % kLanes];
  }

  std::vector<Real>& get_elements() { return data_; }

  // products[j] = factor * (query . key[first + j])
  void compute_key_products(const Real* query, Real factor, int64_t first, int64_t count,
                            Real* products) const {
    for (int64_t j = 0; j < count; j += kLanes) {
      const Real* block = data_.data() + (first + j) * dim_;
      Real lanes[kLanes] = {};
      for (int64_t d = 0; d < dim_; ++d) {
#pragma GCC unroll 16
        for (int64_t l = 0; l < kLanes; ++l) lanes[l] += query[d] * block[d * kLanes + l];
      }
      for (int64_t l = 0; l < kLanes; ++l) products[j + l] = factor * lanes[l];
    }
  }

  // out += the sum of weights[j] * value[first + j]
  void add_weighted_values(const Real* weights, int64_t first, int64_t count, Real* out) const {
    for (int64_t d = 0; d < dim_; ++d) {
      const Real* column = data_.data() + first * dim_ + d * kLanes;
      out[d] += reduce_lanes(
          count, Real{0},
          [&](int64_t j, int64_t l) { return weights[j + l] * column[j * dim_ + l]; },
          [](Real a, Real b) { return a + b; });
    }
  }

 private:
  int64_t dim_ = 0;
  std::vector<Real> data_;
};

}  // namespace attncheck::tiled
