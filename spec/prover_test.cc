#include "spec/prover.h"

#include <gtest/gtest.h>

#include "spec/test_support.h"

namespace attncheck {
namespace {

TEST(Prover, AxiomsHoldForEveryCase) {
  Rng rng(1);
  for (int iteration = 0; iteration < 1500; ++iteration) {
    const Case c = generate_random_case(rng);
    const Clause* violated = get_derived_field_axioms().find_violated_clause(c);
    ASSERT_EQ(violated, nullptr) << violated->to_string() << " with " << describe_case(c);
  }
}

TEST(Prover, RefutesContradictions) {
  for (const char* source :
       {"batch<1", "dtype=f16 dtype=f32,bf16", "head_dim%8=0 head_dim<8",
        "q_len>kv_len q_len=kv_len", "q_len>=9 q_len<=kv_len kv_len<9", "kv_len=1 real_keys>1",
        "prefix>0 causal=0", "causal=1 with_causal=0 with_bool_mask=0 with_additive_mask=0",
        "padded=1 pad_left=0 holes=0 q_pad_left=0 q_pad_right=0 pad_right=0"})
    EXPECT_TRUE(is_provably_unsatisfiable(get_well_formed_constraint() + Constraint(source)))
        << source;
}

// Random clauses, each made true of a case by negating an atom if necessary.
TEST(Prover, NeverRefutesASatisfiableConstraint) {
  Rng rng(2);
  const auto pick_field = [&] {
    return &get_fields()[rng.sample_integer(0, std::ssize(get_fields()) - 1)];
  };
  for (int iteration = 0; iteration < 100; ++iteration) {
    const Case c = generate_random_case(rng);
    Constraint constraint = get_well_formed_constraint();
    for (int clause_count = 0; clause_count < 60; ++clause_count) {
      Clause clause;
      for (int64_t atom_count = rng.sample_integer(1, 2); atom_count > 0; --atom_count) {
        Atom atom{.field = pick_field(),
                  .relation = static_cast<Relation>(rng.sample_integer(0, 5))};
        atom.modulus.number = rng.sample_bernoulli(0.1) ? 4 : 0;
        atom.operands = {
            {rng.sample_bernoulli(0.3) ? pick_field() : nullptr,
             atom.field->get_value(c) + rng.sample_choice({-1.0, -0.5, 0.0, 0.0, 1.0})}};
        clause.atoms.push_back(atom);
      }
      if (!clause.is_satisfied_by(c)) clause.atoms[0] = clause.atoms[0].make_negation();
      constraint += Constraint(clause);
    }
    ASSERT_FALSE(is_provably_unsatisfiable(constraint)) << describe_case(c);
    ASSERT_TRUE(find_implied_clauses(constraint).is_satisfied_by(c)) << describe_case(c);
  }
}

}  // namespace

}  // namespace attncheck
