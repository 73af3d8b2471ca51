#include "base/hash.h"
#include "spec/dtype.h"
#include "spec/noise.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

// The mean number of non-zero rows in a head with dout=rows.
constexpr int64_t kSparseRowCount = 3;

// Keeps the products of dout and V, and their sums, within the range of the dtypes.
double get_gradient_magnitude(const Case& c) {
  if (c.values == Values::kLarge) return has_f16_tensor(c) ? 0x1p-11 : 0x1p-70;
  if (c.values != Values::kTiny) return 1;
  // A loss scale can take dout past the largest float16.
  return has_f16_tensor(c) ? 32 : 0x1p20;
}

void fill_gradient_row(const Case& c, std::array<int64_t, 3> index, const Row& row) {
  const auto is_repeated_along = [&](int64_t axis) {
    return c.dout == OutputGradient::kConstant ||
           (c.dout == OutputGradient::kRepeated && c.seed % 4 == axis);
  };
  for (int axis = 0; axis < 3; ++axis) index[axis] = is_repeated_along(axis) ? 0 : index[axis];
  const uint64_t bits = compute_hash(c.seed, Stream::kOutputGradient, index[0], index[1], index[2]);
  const double magnitude = get_gradient_magnitude(c);
  // A single element must not be small by chance.
  const double single = magnitude * (bits % 2 == 0 ? 1 : -1) * (0.5 + (bits >> 8 & 255) / 256.0);
  // The last row is in the tail of a tile, and sees the most keys under a causal mask.
  if (c.dout == OutputGradient::kRows && index[2] != c.q_len - 1 &&
      static_cast<int64_t>((bits >> 16) % c.q_len) >= kSparseRowCount - 1)
    return;
  if (c.dout == OutputGradient::kSparse) {
    row.set(static_cast<int64_t>((bits >> 16) % c.v_dim), single);
  } else if (is_repeated_along(3)) {
    fill_row(row, single);
  } else {
    fill_noise(row, 1, bits, {0, magnitude});
  }
}

}  // namespace

void add_output_gradients(Problem& problem, double value_magnitude) {
  const Case& c = problem.c;
  problem.dout = Array(get_dtype_info(c.out_dtype).code, {c.batch, c.heads, c.q_len, c.v_dim});
  for_each_row(problem.dout.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    fill_gradient_row(c, {b, h, i}, problem.dout.get_row(b, h, i));
  });
  if (!c.dlse) return;
  problem.dlse =
      Array(get_dtype_info(get_accumulator_dtype(c)).code, {c.batch, c.heads, c.q_len, 1});
  for_each_row({c.batch, c.heads, 1}, [&](int64_t b, int64_t h, int64_t) {
    fill_noise(problem.dlse.get_row(b, h, 0), c.q_len,
               compute_hash(c.seed, Stream::kOutputGradient, b, h),
               {0, get_gradient_magnitude(c) * value_magnitude});
  });
}

}  // namespace attncheck
