#include "generator/generate.h"

#include <gtest/gtest.h>

#include <set>
#include "base/strings.h"

#include "generator/case_generator.h"
#include "spec/test_support.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

Constraint make_test_space(const Property& p, const char* takes, const char* supports = "") {
  return make_search_space(p, BackendCapabilities({.takes = takes, .supports = supports}), {});
}

TEST(Generate, SatisfiesRestrictiveBackendConstraints) {
  for (const Property* p : get_properties(TargetType::kKernel)) {
    const Constraint space = make_test_space(*p,
                                             "causal bottom_right kv_lens bool_mask strides lse "
                                             "backward dropout additive_mask dmask broadcast_mask",
                                             "dtype=bf16 head_dim=64,128 kv_len%128=0");
    if (check_satisfiability(space) == Satisfiability::kUnsatisfiable) continue;
    for (int64_t ordinal = 0; ordinal < 6; ++ordinal) {
      const std::optional<Case> c = generate_nth_case(*p, space, 1, ordinal);
      ASSERT_TRUE(c && space.is_satisfied_by(*c)) << p->name;
    }
  }
}

TEST(Generate, DependsOnlyOnSeedAndOrdinal) {
  const Property& p = get_property("no-pad");
  const Constraint space = make_test_space(p, "all");
  EXPECT_EQ(generate_nth_case(p, space, 1, 5), generate_nth_case(p, space, 1, 5));
  EXPECT_NE(generate_nth_case(p, space, 1, 5), generate_nth_case(p, space, 2, 5));
  EXPECT_NE(generate_nth_case(p, space, 1, 5), generate_nth_case(p, space, 1, 6));
}

TEST(Generate, GeneratesLongCasesWithinCostLimit) {
  const Property& p = get_property("matches-oracle");
  const Constraint space = make_test_space(p, "causal top_left");
  std::set<std::string> covered;
  for (int64_t ordinal = 0; ordinal < 2000; ++ordinal) {
    const Case c = generate_nth_case(p, space, 1, ordinal).value_or(Case{});
    ASSERT_LT(estimate_cost_ns(c), 1e9);
    for (const char* condition : {"q_len>2048 kv_len>4096", "kv_len>65536", "q_len>65536"}) {
      if (c.q_len + c.kv_len > 4096 && Constraint(condition).is_satisfied_by(c))
        covered.insert(condition);
    }
  }
  EXPECT_EQ(covered.size(), 3U);
}

TEST(Generate, GeneratesRealModelShapes) {
  const Property& p = get_property("matches-oracle");
  const Constraint space = make_test_space(p, "causal top_left groups v_dim");
  std::vector<Constraint> missing = {
      Constraint("dtype=bf16 head_dim=128 group>=4 q_len=1 kv_len>256"),
      Constraint("dtype=f16,bf16 head_dim=64 q_len=kv_len q_len>128 causal=1"),
      Constraint("head_dim=192,576 v_dim=128,512 kv_len>64")};
  for (int64_t ordinal = 0; ordinal < p.case_count; ++ordinal) {
    const Case c = generate_nth_case(p, space, 1, ordinal).value_or(Case{});
    std::erase_if(missing,
                  [&](const Constraint& condition) { return condition.is_satisfied_by(c); });
  }
  for (const Constraint& condition : missing) ADD_FAILURE() << condition.to_string();
}

TEST(Generate, RespectsCostBudgetWithCoupledSizeConstraints) {
  const Property& p = get_property("matches-oracle");
  for (const char* supports : {"q_len=kv_len kv_len%128=0", "q_len>=kv_len q_len%100=0",
                               "heads=batch head_dim=128 kv_len%256=0"}) {
    const Constraint space = make_test_space(p, "causal top_left", supports);
    for (int64_t ordinal = 0; ordinal < 1000; ++ordinal)
      ASSERT_LT(estimate_cost_ns(generate_nth_case(p, space, 1, ordinal).value_or(Case{})), 1.3e9)
          << supports;
  }
}

TEST(FindCase, SolvesAnyConstraintThatAGeneratedCaseSatisfies) {
  const Property& p = get_property("matches-oracle");
  const Constraint space = make_test_space(p, "all");
  Rng rng(1);
  for (int64_t ordinal = 0; ordinal < 150; ++ordinal) {
    const Case witness = generate_nth_case(p, space, 1, ordinal).value_or(Case{});
    Constraint where;
    for (const Field& f : get_fields()) {
      const bool is_derived_count = !f.is_stored() && f.max > 1;
      if (!rng.sample_bernoulli(is_derived_count ? 0.4 : (f.is_default(witness) ? 0.02 : 0.2)))
        continue;
      where += Constraint(f.name + rng.sample_choice({"=", "=", ">=", "<="}) +
                          f.format_value(f.get_value(witness)));
    }
    EXPECT_TRUE(find_case(space + where, 2000)) << where.to_string();
  }
}

TEST(Shrink, FindsTheSmallestCase) {
  const Case initial_case = make_case(
      "batch=3,heads=4,group=2,q_len=77,kv_len=1500,head_dim=40,dtype=bf16,causal=1,pad_right=700,"
      "alibi=1,seed=99");
  const auto shrink_with_trigger = [&](const char* trigger, const char* where = "") {
    const Constraint failure_condition(trigger);
    return shrink_case(initial_case, get_well_formed_constraint() + Constraint(where),
                       [&](const Case& c) { return failure_condition.is_satisfied_by(c); });
  };
  EXPECT_EQ(shrink_with_trigger("kv_len>300 causal=1"), make_case("kv_len=301,causal=1"));
  EXPECT_EQ(shrink_case(make_case("q_len=66,kv_len=65,causal=1"), get_well_formed_constraint(),
                        [](const Case& c) {
                          return c.causal && c.kv_len > 64 &&
                                 (c.q_len > 65 || c.align == Align::kBottomRight);
                        }),
            make_case("kv_len=65,causal=1,align=bottom_right"));
  EXPECT_EQ(shrink_with_trigger("real_keys=800"), make_case("kv_len=800"));
  EXPECT_EQ(shrink_with_trigger("kv_heads=2 group=2"), make_case("heads=4,group=2"));
  EXPECT_EQ(shrink_with_trigger("", "head_dim%8=0 kv_len%100=0"),
            make_case("head_dim=8,kv_len=100"));
}

// An undecided core property makes the run of a correct kernel incomplete.
TEST(Applicability, IsDecidedForCorePropertiesUnderUsualLimits) {
  const std::vector<std::string> limits = split_string(
      "q_len=1 q_len=kv_len q_len<=kv_len kv_len=1 kv_len%64=0 q_len%128=0 batch=1 dtype=f16 "
      "causal=0 causal=1 padded=0 positional=0 packed=1 page_size=16 page_size=1 append=1 "
      "spelling=flags spelling!=flags head_dim=64,128 with_causal=0|spelling=flags steps=1 "
      "causal=0|q_len=kv_len mask_shape=b11k mask_shape=11qk,1111 mask_shape=bhqk,bhq1 mask_rank=2 "
      "past=0 past>0 kv_heads=1 heads=8 q_len<=8 kv_len<=128 q_len>=16 empty_rows=0 real_keys>0 "
      "real_queries=q_len");
  Rng rng(1);
  for (int round = 0; round < 100; ++round) {
    BackendDescription description{
        .takes = rng.sample_choice({"top_left", "bottom_right", "top_left bottom_right"})};
    const double density = rng.sample_choice({0.1, 0.3, 0.7});
    for (const Field& f : get_fields()) {
      if (f.role == Role::kArgument && rng.sample_bernoulli(density))
        description.takes += " " + f.name.substr(5);
    }
    for (const std::string& limit : limits)
      description.supports += rng.sample_bernoulli(0.08) ? limit + " " : "";
    const BackendCapabilities profile(description);
    if (check_satisfiability(profile.supported) != Satisfiability::kSatisfied) continue;
    for (const Property* p : get_properties()) {
      if (p->tier != Tier::kCore) continue;
      EXPECT_NE(check_satisfiability(make_search_space(*p, profile, {})), Satisfiability::kUnknown)
          << p->name << ": " << description.takes << "; " << description.supports;
    }
  }
}

TEST(Applicability, DoesNotTreatAnUnknownAnswerAsImpossible) {
  // heads%group=0 cannot hold, but the prover does not reason about a field as a modulus.
  const Constraint where("padded=0|heads=7 padded=0|group=2");
  const Applicability applicability =
      check_applicability(get_property("no-pad"), BackendCapabilities({.takes = "all"}), where);
  EXPECT_TRUE(applicability.applies);
  EXPECT_NE(applicability.reason, "");
}

}  // namespace
}  // namespace attncheck
