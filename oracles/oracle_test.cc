#include "oracles/oracle.h"

#include <gtest/gtest.h>

#include "oracles/error_model.h"
#include "oracles/grouped_sums.h"
#include "spec/recipes.h"
#include "spec/simd_dispatch.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

double get_first_element(const Array& array) { return array.get_row(0, 0, 0)[0]; }

// One query of 1, keys 0 and ln 3, values 8 and 4: the weights are 1/4 and 3/4.
Problem make_two_key_problem(const std::string& extra_settings = "") {
  const Problem p = make_problem(make_case("kv_len=2,dtype=f64" + extra_settings));
  p.q.get_row(0, 0, 0).set(0, 1);
  p.k.get_row(0, 0, 0).set(0, 0);
  p.k.get_row(0, 0, 1).set(0, std::log(3.0));
  p.v.get_row(0, 0, 0).set(0, 8);
  p.v.get_row(0, 0, 1).set(0, 4);
  return p;
}

TEST(Oracle, KnownAnswers) {
  EXPECT_NEAR(get_first_element(compute_reference(make_two_key_problem()).out), 5, 1e-14);
  EXPECT_NEAR(get_first_element(compute_reference(make_two_key_problem()).lse), std::log(4.0),
              1e-14);
  EXPECT_NEAR(get_first_element(compute_reference_weights(make_two_key_problem()).out), 0.25,
              1e-14);
  EXPECT_NEAR(get_first_element(compute_reference(make_two_key_problem(",scale=2")).out), 4.4,
              1e-14);
  EXPECT_EQ(get_first_element(compute_reference(make_two_key_problem(",causal=1")).out), 8);
  Problem with_sink = make_two_key_problem(",sinks=1");
  with_sink.sinks = {0};
  EXPECT_NEAR(get_first_element(compute_reference(with_sink).out), 4, 1e-14);
}

TEST(Oracle, AnEmptyRowIsExactlyZero) {
  const Reference exact = compute_reference(make_two_key_problem(",pad_right=2"));
  EXPECT_EQ(get_first_element(exact.out), 0);
  EXPECT_EQ(get_first_element(exact.bound), 0);
  EXPECT_EQ(get_first_element(exact.lse), -HUGE_VAL);
}

TEST(Oracle, TheBoundIsAFewRoundoffsAndGrowsWithEachClass) {
  const Problem p = make_problem(make_case("kv_len=16,head_dim=8,dtype=bf16,values=positive"));
  const Reference wide = compute_reference(p);
  EXPECT_NEAR(get_first_element(wide.bound) / get_first_element(wide.out) / 0x1p-8, 4.25, 0.15);
  for (const uint32_t precision : {ATTNCHECK_ROUNDED_Q, ATTNCHECK_ROUNDED_SCORES, ATTNCHECK_TF32,
                                   ATTNCHECK_NARROW_ACCUMULATOR}) {
    EXPECT_GT(get_first_element(compute_reference(p, precision).bound),
              1.1 * get_first_element(wide.bound));
  }
}

// LibTorch's fused kernel gives 0 for e^-87, which is a normal float32.
TEST(Oracle, AWeightJustAboveUnderflowMayBeZero) {
  Problem p = make_problem(make_case("scores=flat,sinks=1"));
  p.v.get_row(0, 0, 0).set(0, 1e30);
  p.sinks = {87};
  EXPECT_GT(get_first_element(compute_reference(p).bound),
            get_first_element(compute_reference(p).out));
  p.sinks = {80};
  EXPECT_LT(get_first_element(compute_reference(p).bound),
            0.01 * get_first_element(compute_reference(p).out));
}

double compute_bound_sum(const Reference& exact, int64_t i = 0) {
  const Row bound = exact.bound.get_row(0, 0, i);
  double sum = 0;
  for (int64_t d = 0; d < bound.size; ++d) sum += bound[d];
  return sum;
}

TEST(LongRowBound, IsFarBelowTheWorstCaseInEveryNarrowDtype) {
  for (const std::string dtype : {"bf16", "f16", "f32"}) {
    const Problem p = make_problem(make_case("kv_len=32768,head_dim=4,v_dim=8,dtype=" + dtype));
    EXPECT_LT(compute_bound_sum(compute_reference(p)),
              compute_bound_sum(compute_worst_case_reference(p)) / 8)
        << dtype;
  }
}

TEST(LongRowBound, LeavesShortRowsAndNarrowAccumulatorsAtTheWorstCase) {
  const Problem p = make_problem(make_case("q_len=600,kv_len=600,v_dim=4,dtype=bf16,causal=1"));
  const Reference exact = compute_reference(p), worst = compute_worst_case_reference(p);
  EXPECT_EQ(compute_bound_sum(exact, 510), compute_bound_sum(worst, 510));
  EXPECT_LT(compute_bound_sum(exact, 599), compute_bound_sum(worst, 599));
  EXPECT_EQ(compute_reference(p, ATTNCHECK_NARROW_ACCUMULATOR).bound,
            compute_worst_case_reference(p, ATTNCHECK_NARROW_ACCUMULATOR).bound);
}

// Comparisons tighten only some rows, and must give the same verdict as compute_reference().
TEST(LongRowBound, OfARowIsIndependentOfTheSelectionAndAboveItsLowerLimit) {
  const Problem p = make_problem(
      make_case("batch=2,heads=4,group=2,q_len=5,kv_len=1500,head_dim=3,v_dim=5,dtype=f16,causal=1,"
                "align=bottom_right,holes=9,pad_left=70,softcap=5,sinks=1"));
  const Reference exact = compute_reference(p), worst = compute_worst_case_reference(p);
  const RowFilter filter = [](int64_t b, int64_t h, int64_t i) { return (b + h + i) % 3 == 0; };
  Reference partial = worst;
  tighten_long_rows(p, 0, filter, partial);
  for_each_row(exact.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    for (int64_t d = 0; d < p.c.v_dim; ++d) {
      const double expected = (filter(b, h, i) ? exact : worst).bound.get_row(b, h, i)[d];
      EXPECT_NEAR(partial.bound.get_row(b, h, i)[d], expected, 1e-9 * expected);
      EXPECT_GE(exact.bound.get_row(b, h, i)[d], worst.min_bound.get_row(b, h, i)[d]);
      EXPECT_LT(exact.bound.get_row(b, h, i)[d], worst.bound.get_row(b, h, i)[d]);
    }
  });
}

TEST(WeightErrorGroups, AddsTermsOfEqualScoreBeforeSquaring) {
  constexpr int kKeyCount = 3072;
  std::vector<float> values(kKeyCount);
  // These signs cancel in every run and in every lane, but not among keys of equal j % 3.
  for (int j = 0; j < kKeyCount; ++j) values[j] = static_cast<float>(j % 3 - 1);
  const auto compute_bound = [&](int score_count) {
    WeightErrorGroups groups;
    for (int j = 0; j < kKeyCount; ++j) groups.add_key(j, (j % score_count) / 65536.0, 1);
    std::vector<double> bound(1);
    groups.add_bound(values.data(), bound);
    return bound[0];
  };
  EXPECT_DOUBLE_EQ(compute_bound(kKeyCount), kTailFactor * std::sqrt(2048));
  EXPECT_DOUBLE_EQ(compute_bound(192), kTailFactor * std::sqrt(128) * 16);
  EXPECT_DOUBLE_EQ(compute_bound(3), 2048);
}

TEST(PartialResultGroups, AddsEqualResultsBeforeSquaring) {
  std::vector<double> sums(1024), weights(1024, 1);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] = i % 2 == 0 ? 1 : -1;
  EXPECT_EQ(PartialResultGroups(0x1p-8).compute_bound(sums, weights), 1024);
}

TEST(Oracle, EveryInstructionSetAgrees) {
  const Problem p =
      make_problem(make_case("batch=2,heads=4,group=2,q_len=37,kv_len=150,head_dim=11,dtype=f64,"
                             "causal=1,holes=20,softcap=2,alibi=1"));
  const Reference best = compute_reference(p);
  for_each_simd_target([&] {
    const Reference other = compute_reference(p);
    for_each_row(best.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      EXPECT_NEAR(other.out.get_row(b, h, i)[10], best.out.get_row(b, h, i)[10],
                  best.bound.get_row(b, h, i)[10]);
    });
  });
}

}  // namespace
}  // namespace attncheck
