#include "spec/constraint.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "base/strings.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

bool is_satisfied(const char* constraint, const char* settings) {
  return Constraint(constraint).is_satisfied_by(make_case(settings));
}

TEST(Constraint, ParsesEachOperator) {
  EXPECT_TRUE(is_satisfied("", ""));
  EXPECT_TRUE(is_satisfied("dtype=f16,bf16 head_dim=64,128", "dtype=bf16,head_dim=128"));
  EXPECT_FALSE(is_satisfied("dtype!=f16,bf16", "dtype=bf16"));
  EXPECT_TRUE(is_satisfied("kv_len%128=0 q_len<kv_len", "kv_len=256"));
  EXPECT_FALSE(is_satisfied("kv_len%128=0", "kv_len=257"));
  EXPECT_TRUE(is_satisfied("causal=1|kv_len>=2", "kv_len=2"));
  EXPECT_FALSE(is_satisfied("causal=1|kv_len>2", "kv_len=2"));
  EXPECT_FALSE(is_satisfied("layout=bhld", "v_layout=blhd"));
}

TEST(Constraint, DistinguishesRuleFromArgument) {
  EXPECT_TRUE(is_satisfied("causal=1 with_causal=0", "causal=1,spelling=bool"));
  EXPECT_TRUE(is_satisfied("with_causal=1", "causal=1,spelling=bool,fold=padding"));
}

TEST(Constraint, IgnoresQuotesAndWhitespace) {
  EXPECT_EQ(Constraint("\uFEFF\u201Cdtype = f16, bf16\r\n kv_len % 8 == 0\u201D").to_string(),
            "dtype=f16,bf16 kv_len%8=0");
}

TEST(Constraint, RejectsInvalidInput) {
  for (const char* invalid_source :
       {"kvlen=1", "dtype=f8", "causal", "=1", "kv_len=", "kv_len=>1", "kv_len%0=0", "kv_len=0",
        "kv_len=1.5", "kv_len<1,2", "batch=1,heads=2", "|"}) {
    EXPECT_THROW(Constraint{invalid_source}, InputError) << invalid_source;
  }
}

const char* const kExamples[] = {
    "dtype=bf16 batch=2 heads=2 head_dim=64,128 kv_len%128=0 q_len=kv_len",
    "causal=1|window_left>=0 with_causal=0 with_window=0", "empty_rows=1 kv_heads=3",
    "packed=1 page_size>0 past>=5|scale<0"};

RC_GTEST_PROP(Constraint, NegationIsExact, (uint64_t seed)) {
  Rng rng(seed);
  const Case c = generate_random_case(rng);
  for (const char* example : kExamples) {
    const Constraint constraint(example);
    RC_ASSERT(constraint.is_satisfied_by(c) !=
              Constraint(constraint.make_negation().to_string()).is_satisfied_by(c));
  }
}

RC_GTEST_PROP(RepairCase, SatisfiesConstraint, (uint64_t seed)) {
  Rng rng(seed);
  for (const char* example : kExamples) {
    const Constraint space = get_well_formed_constraint() + Constraint(example);
    Case c = generate_random_case(rng);
    for (int attempt = 0; attempt < 100 && !repair_case(c, space, rng); ++attempt)
      c = generate_random_case(rng);
    RC_ASSERT(space.is_satisfied_by(c));
  }
}

TEST(RepairCase, PreservesPinnedFields) {
  Rng rng(1);
  Case c = make_case("kv_len=4");
  RepairOptions options;
  options.pinned.set(get_field("kv_len").index);
  EXPECT_FALSE(set_field_and_repair(c, get_field("pad_right"), 5, get_well_formed_constraint(), rng,
                                    options));
  EXPECT_EQ(c, make_case("kv_len=4"));
}

TEST(Constraint, ShortcutAgreesWithEvaluatingEveryAtom) {
  Rng rng(1);
  int64_t skipped_count = 0;
  for (int iteration = 0; iteration < 100; ++iteration) {
    const Case c = generate_random_case(rng);
    for (const Field& f : get_fields()) {
      const Clause clause =
          Constraint(f.name + "=" + f.format_value(f.get_value({}))).get_clauses()[0];
      ASSERT_EQ(clause.is_satisfied_by(c), clause.has_satisfied_atom(c))
          << f.name << " in " << make_token({{"any", c}});
      skipped_count += clause.shortcut.is_satisfied_by(c) ? 1 : 0;
    }
  }
  EXPECT_GT(skipped_count, 1000);
}

}  // namespace
}  // namespace attncheck
