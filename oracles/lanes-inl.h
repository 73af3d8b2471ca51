// Vector arithmetic for the oracle. Highway includes this once for each instruction set.
#if defined(ATTNCHECK_ORACLES_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_ORACLES_LANES_INL_H
#undef ATTNCHECK_ORACLES_LANES_INL_H
#else
#define ATTNCHECK_ORACLES_LANES_INL_H
#endif

#include <cmath>
#include <cstdint>

#include "attncheck/tensor.h"
#include "base/aligned_vector.h"
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<double> kTag;
using Vec = hn::Vec<hn::ScalableTag<double>>;

using Buffer = AlignedVector<double>;

// The widest block of rows, in vectors.
inline constexpr int64_t kBlockVectors = 4;

HWY_INLINE int64_t get_lane_count() { return static_cast<int64_t>(hn::Lanes(kTag)); }
HWY_INLINE Vec broadcast_scalar(double value) { return hn::Set(kTag, value); }
HWY_INLINE Vec load_vector(const double* from) { return hn::LoadU(kTag, from); }
HWY_INLINE void store_vector(Vec value, double* to) { hn::StoreU(value, kTag, to); }

// Returns 0 for results below 1e-304, which are slow and far below every bound's underflow term.
HWY_INLINE Vec compute_exp_or_zero(Vec x) {
  const auto underflows = hn::Lt(x, broadcast_scalar(-700));
  return hn::IfThenZeroElse(underflows, hn::Exp(kTag, hn::IfThenZeroElse(underflows, x)));
}

// Converts `count` contiguous elements, starting at a row's first.
HWY_INLINE void convert_to_double(Row first, int64_t count, double* HWY_RESTRICT to) {
  visit_float_codec(first.dtype, [&]<class Codec>(Codec) HWY_ATTR {
    const auto* from = static_cast<const typename Codec::Storage*>(first.data);
    for (int64_t i = 0; i < count; ++i) to[i] = Codec::decode(from[i]);
  });
}

HWY_INLINE double compute_norm(const double* x, int64_t count) {
  double sum = 0;
  int64_t i = 0;
  if (count >= get_lane_count()) {
    Vec sums = broadcast_scalar(0);
    for (; i + get_lane_count() <= count; i += get_lane_count())
      sums = hn::MulAdd(load_vector(x + i), load_vector(x + i), sums);
    sum = hn::GetLane(hn::SumOfLanes(kTag, sums));
  }
  for (; i < count; ++i) sum += x[i] * x[i];
  return std::sqrt(sum);
}

// Adds each of `count` rows of `size` elements to `sums`.
HWY_INLINE void add_rows(const double* rows, int64_t count, int64_t size,
                         double* HWY_RESTRICT sums) {
  for (int64_t j = 0; j < count; ++j) {
    for (int64_t d = 0; d < size; ++d) sums[d] += rows[j * size + d];
  }
}

struct Matrix {
  const double* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

enum class WriteMode : uint8_t { kReplace, kAdd };

// Computes one kRows x kVectors tile of the product in registers.
template <WriteMode kMode, int kRows, int kVectors>
HWY_INLINE void multiply_tile(const Matrix& a, int64_t row, const double* b, int64_t width,
                              double* c) {
  Vec sums[kRows][kVectors];
  for (int i = 0; i < kRows; ++i) {
    for (int v = 0; v < kVectors; ++v) sums[i][v] = broadcast_scalar(0);
    // `c` is often outside the caches, and is needed only after the loop.
    if (kMode == WriteMode::kAdd) __builtin_prefetch(c + (row + i) * width, 1);
  }
  const double* column = a.data + row * a.row_stride;
  for (int64_t k = 0; k < a.columns; ++k, column += a.column_stride, b += width) {
    for (int i = 0; i < kRows; ++i) {
      const Vec factor = broadcast_scalar(column[i * a.row_stride]);
      for (int v = 0; v < kVectors; ++v)
        sums[i][v] = hn::MulAdd(factor, load_vector(b + v * get_lane_count()), sums[i][v]);
    }
  }
  for (int i = 0; i < kRows; ++i) {
    for (int v = 0; v < kVectors; ++v) {
      double* to = c + (row + i) * width + v * get_lane_count();
      store_vector(kMode == WriteMode::kAdd ? hn::Add(sums[i][v], load_vector(to)) : sums[i][v],
                   to);
    }
  }
}

// Computes kRows rows of the product. That part of `a` stays in the first-level cache meanwhile.
template <WriteMode kMode, int kRows>
HWY_INLINE void multiply_rows(const Matrix& a, int64_t row, const double* b, int64_t width,
                              double* c) {
  // Sized so that the accumulators fit in registers: AVX-512 has 32, and others may have 16.
  constexpr int kVectors = HWY_MAX_BYTES >= 64 ? 4 : 2;
  int64_t r = 0;
  for (; r + kVectors * get_lane_count() <= width; r += kVectors * get_lane_count())
    multiply_tile<kMode, kRows, kVectors>(a, row, b + r, width, c + r);
  for (; r < width; r += get_lane_count())
    multiply_tile<kMode, kRows, 1>(a, row, b + r, width, c + r);
}

// c = a * b or c += a * b, where the rows of b and c have `width` elements, a whole number of
// vectors.
template <WriteMode kMode>
HWY_NOINLINE void multiply_matrices(const Matrix a, const double* b, int64_t width, double* c) {
  int64_t row = 0;
  // With one vector in a row, more rows are needed to hide the latency of an addition.
  for (; width == get_lane_count() && row + 8 <= a.rows; row += 8)
    multiply_tile<kMode, 8, 1>(a, row, b, width, c);
  for (; row + 6 <= a.rows && a.rows - row != 8; row += 6)
    multiply_rows<kMode, 6>(a, row, b, width, c);
  for (; row + 4 <= a.rows; row += 4) multiply_rows<kMode, 4>(a, row, b, width, c);
  for (; row < a.rows; ++row) multiply_rows<kMode, 1>(a, row, b, width, c);
}

}  // namespace attncheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
