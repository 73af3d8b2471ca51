#include "generator/production_design.h"

#include <gtest/gtest.h>

#include "generator/generate.h"
#include "spec/test_support.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

std::vector<Case> generate_design(const char* property_name, const BackendDescription& backend,
                                  uint64_t seed = 1, int64_t count = 0) {
  const Property& p = get_property(property_name);
  const Constraint space = make_search_space(p, BackendCapabilities(backend), {});
  ProductionDesign design(p, space, seed, backend);
  std::vector<Case> cases;
  for (int64_t ordinal = 0; ordinal < (count > 0 ? count : p.case_count); ++ordinal) {
    cases.push_back(design.generate_nth_case(ordinal, space).value_or(Case{}));
    EXPECT_TRUE(space.is_satisfied_by(cases.back())) << describe_case(cases.back());
  }
  return cases;
}

bool has_case(const std::vector<Case>& cases, const Constraint& condition) {
  return std::ranges::any_of(cases, [&](const Case& c) { return condition.is_satisfied_by(c); });
}

TEST(ProductionDesign, DependsOnlyOnTheSeed) {
  const auto generate = [](uint64_t seed) {
    return generate_design("production-shapes", {.takes = "all"}, seed, 3);
  };
  EXPECT_EQ(generate(1), generate(1));
  EXPECT_NE(generate(1), generate(2));
}

TEST(ProductionDesign, CrossesEachPhaseWithEachDtypeAndHeadSizeWithinTheCpuBudget) {
  const std::vector<Case> cases = generate_design("production-shapes", {.takes = "all"});
  for (const char* phase :
       {"q_len=1", "q_len>1 q_len<=16", "q_len>16 q_len<kv_len", "q_len>16 q_len=kv_len"}) {
    for (const char* level : {"dtype=f16", "dtype=bf16", "dtype=f32", "head_dim=64", "head_dim=128",
                              "head_dim>128", "group>4", "batch>=8"})
      EXPECT_TRUE(has_case(cases, Constraint(phase) + Constraint(level))) << phase << " " << level;
  }
  EXPECT_TRUE(has_case(cases, Constraint("kv_len=131072")));
  EXPECT_TRUE(std::ranges::any_of(cases, [](const Case& c) {
    return c.q_len >= 128 && c.batch * c.heads * (c.q_len / 128) > 160;
  }));
  double total_cost_ns = 0;
  for (const Case& c : cases) total_cost_ns += estimate_cost_ns(c);
  EXPECT_LT(total_cost_ns, 6e9);
}

TEST(ProductionDesign, GivesAGpuFullSizesWithinTheMemoryLimit) {
  const std::vector<Case> cases =
      generate_design("production-shapes", {.takes = "all", .copies = ATTNCHECK_COPIES_TO_GPU});
  EXPECT_TRUE(has_case(cases, Constraint("heads>=32 q_len>=4096 kv_len>=4096 head_dim>=64")));
  EXPECT_TRUE(has_case(cases, Constraint("heads>=32 kv_len=131072")));
  EXPECT_TRUE(has_case(cases, Constraint("batch>=64 heads>=32 kv_len>=2048")));
  for (const Case& c : cases) EXPECT_LE(estimate_memory_bytes(c), kMemoryLimit);
}

TEST(ProductionDesign, GivesASlowBackendSmallCases) {
  for (const Case& c : generate_design("production-shapes", {.takes = "all", .effort = 0.02}, 1, 8))
    EXPECT_LT(estimate_cost_ns(c), 3e7) << describe_case(c);
}

TEST(ProductionDesign, GrowsWithinNarrowLimits) {
  const std::vector<Case> cases =
      generate_design("production-gradients",
                      {.takes = "causal top_left backward",
                       .supports = "q_len=kv_len kv_len%128=0 head_dim=64,128"},
                      1, 24);
  EXPECT_TRUE(has_case(cases, Constraint("q_len>=512")));
  EXPECT_TRUE(has_case(cases, Constraint("batch>=2 heads>=8")));
}

TEST(ProductionDesign, ShrinksAFullSizeCaseWithFewLargeRuns) {
  const Case large = make_case(
      "batch=8,heads=32,group=4,q_len=4096,kv_len=4096,head_dim=128,dtype=bf16,causal=1,"
      "pad_right=900,lse=1,symmetric=1,seed=7");
  const Constraint trigger("heads>=8 q_len>=512 kv_len>=512 head_dim>=64");
  double total_cost_ns = 0;
  const Case shrunk = shrink_case(large, get_well_formed_constraint() + Constraint("symmetric=1"),
                                  [&](const Case& c) {
                                    total_cost_ns += estimate_cost_ns(c);
                                    return trigger.is_satisfied_by(c);
                                  });
  EXPECT_EQ(shrunk, make_case("heads=8,q_len=512,kv_len=512,head_dim=64,symmetric=1"));
  EXPECT_LT(total_cost_ns, estimate_cost_ns(large));
}

}  // namespace
}  // namespace attncheck
