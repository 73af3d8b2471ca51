#include "impl/variants/tensor_core.h"

#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "oracles/error_model.h"
#include "oracles/oracle.h"
#include "spec/recipes.h"
#include "spec/test_support.h"

namespace attncheck::catalog {
namespace {

constexpr float kRoundoff = 0x1p-24F;
constexpr float kMinNormalBf16 = 0x1p-126F;
constexpr float kBelowOne = 1 - 0x1p-8F;  // the bfloat16 predecessor of 1

double compute_unit_dot(const TensorCore& unit, const std::vector<float>& a,
                        const std::vector<float>& b) {
  std::vector<float> columns;
  for (const float value : b) columns.insert(columns.end(), kTensorColumns, value);
  std::array<float, kTensorColumns> sums{};
  accumulate_products(unit, kMinNormalBf16, a.data(), columns.data(), kTensorColumns, std::ssize(a),
                      sums.data());
  return sums[0];
}

double compute_exact_dot(const std::vector<float>& a, const std::vector<float>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus<>(),
                            std::multiplies<double>());
}

TEST(TensorCore, TruncatesProductsAndSumsTowardsZero) {
  const std::vector<float> ones(5, 1);
  const float half = kRoundoff / 2;
  EXPECT_EQ(compute_unit_dot(kA100, ones, {1, half, half, half, half}), 1);
  EXPECT_EQ(compute_unit_dot(kH100, ones, {1, half, half, half, half}), 1 + 2 * kRoundoff);
  EXPECT_EQ(compute_unit_dot(kA100, {1, 1}, {1, 3 * kRoundoff}), 1 + 2 * kRoundoff);
  EXPECT_EQ(compute_unit_dot(kA100, {1, 1}, {-1, -3 * kRoundoff}), -1 - 2 * kRoundoff);
  EXPECT_TRUE(std::isnan(compute_unit_dot(kH100, {1, 0}, {1, NAN})));
}

// After a product of 1, each block has one product just below 2u, which is truncated to 0.
TEST(TensorCore, DotProductExceedsOneRoundoffPerProductButNotTheModel) {
  for (const TensorCore& unit : {kA100, kH100}) {
    constexpr int64_t kHeadDim = 256;
    std::vector<float> q(kHeadDim), k(kHeadDim);
    for (int64_t d = 0; d < kHeadDim; d += unit.block_size) {
      q[d] = d == 0 ? 1 : 0x1p-11F;
      k[d] = d == 0 ? 1 : 0x1p-12F * kBelowOne;
    }
    const int64_t product_count = kHeadDim / unit.block_size;
    const double q_norm = std::sqrt(compute_exact_dot(q, q));
    const double k_norm = std::sqrt(compute_exact_dot(k, k));
    const double error = compute_exact_dot(q, k) - compute_unit_dot(unit, q, k);
    const auto get_error_limit = [&](const char* dtype) {
      const ErrorModel model(make_case(std::string("head_dim=256,scale=1,dtype=") + dtype), 0);
      return model.compute_row_error(q_norm, product_count, 1, 0).per_key_norm * k_norm;
    };
    // Float32 inputs get the term for rounding to nearest.
    EXPECT_GT(error, get_error_limit("f32"));
    EXPECT_LT(error, get_error_limit("bf16"));
  }
}

// The first value is 1. The later ones are just too small to change the accumulator, so the error
// has one sign and grows with the number of keys.
TEST(TensorCore, BiasedSumOverKeysIsWithinTheBound) {
  constexpr int64_t kKeyCount = 1 << 18;
  std::vector<float> values(kKeyCount, kRoundoff * kBelowOne);
  for (int64_t j = 0; j < kKeyCount; j += kA100.block_size) values[j] *= 2;
  values[0] = 1;
  const Problem problem =
      make_problem(make_case("kv_len=" + std::to_string(kKeyCount) + ",dtype=bf16,scores=flat"));
  for (int64_t j = 0; j < kKeyCount; ++j) problem.v.get_row(0, 0, j).set(0, values[j]);
  const Reference expected = compute_reference(problem);
  const double actual = compute_unit_dot(kA100, std::vector<float>(kKeyCount, 1), values);
  const double error = expected.out.get_row(0, 0, 0)[0] - actual / kKeyCount;
  EXPECT_GT(error, 1.1 * kKeyCount * kRoundoff * expected.out.get_row(0, 0, 0)[0]);
  EXPECT_LT(error, expected.bound.get_row(0, 0, 0)[0]);
}

}  // namespace
}  // namespace attncheck::catalog
