#include "spec/recipes.h"

#include <gtest/gtest.h>

#include "base/strings.h"
#include "spec/encoded_inputs.h"
#include "spec/simd_dispatch.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

template <class Number>
void update_hash(uint64_t& state, const std::vector<Number>& numbers) {
  for (const Number number : numbers)
    state = compute_hash(state, std::bit_cast<uint64_t>(static_cast<double>(number)));
}

uint64_t compute_fingerprint(const Case& c) {
  const Problem p = make_problem(c);
  const Poisoner poisoner(c);
  poisoner.poison_row(Stream::kQ, p.q, 0, 0, 0);
  poisoner.poison_row(Stream::kK, p.k, 0, 0, 0);
  poisoner.poison_row(Stream::kV, p.v, 0, 0, 0);
  uint64_t state = 0;
  for (const Array* array : {&p.q, &p.k, &p.v, &p.mask.dense})
    update_hash(state, array->get_bytes());
  update_hash(state, p.slopes);
  update_hash(state, p.sinks);
  update_hash(state, p.mask.holes);
  update_hash(state, p.mask.q_document);
  update_hash(state, p.mask.kv_document);
  for (const auto& [queries, keys] : p.mask.sequences)
    state = compute_hash(state, queries.begin, queries.end, keys.begin, keys.end);
  return state;
}

// Hashes a case that has every kind of data, with field `name` set to each of `values`.
uint64_t compute_fingerprint(const std::string& name, const std::string& values,
                             const std::string& extra_settings = "") {
  uint64_t state = 0;
  for (const std::string& value : split_string(values)) {
    Case c = make_case(
        "batch=3,heads=2,q_len=5,kv_len=23,head_dim=13,pad_right=9,pad_left=4,q_pad_right=2,"
        "q_pad_left=1,holes=20,doc_len=6,alibi=1,sinks=1,spelling=additive,poison=large,seed=7" +
        extra_settings);
    get_field(name).set_value(c, get_field(name).parse_value(value));
    state = compute_hash(state, compute_fingerprint(c));
  }
  return state;
}

// These hashes define token version ac1. Never change one: add a field or a token version.
TEST(Recipes, MatchGoldenHashesOnEveryInstructionSet) {
  for_each_simd_target([&] {
    EXPECT_EQ(compute_fingerprint(Case{}), 0x478e56fea8508fb1U);
    EXPECT_EQ(compute_fingerprint("dtype", "f32 f64 f16 bf16"), 0x51eed1980e0c06caU);
    EXPECT_EQ(compute_fingerprint(
                  "scores", "flat gentle peaked needle rising falling low high very_low very_high"),
              0x5d20ed304b92dac6U);
    EXPECT_EQ(compute_fingerprint("scores", "dominant"), 0xaf3aeaad2f923d3eU);
    EXPECT_EQ(compute_fingerprint("bias", "shifted"), 0xe685bbfcfae33c4eU);
    EXPECT_EQ(compute_fingerprint("repeats", "q k v", ",shared=batch"), 0x742d80f6ae861435U);
    EXPECT_EQ(compute_fingerprint("values", "positive large tiny"), 0x32fe7cda53e530e4U);
    EXPECT_EQ(compute_fingerprint("dense", "random sparse rows blocks late mostly"),
              0x18ee46056708545bU);
    EXPECT_EQ(compute_fingerprint("bias", "normal large"), 0x96b586514e694109U);
    EXPECT_EQ(compute_fingerprint("shared", "batch heads"), 0x18eb4088df0d35aeU);
    EXPECT_EQ(compute_fingerprint("spelling", "fill lowest"), 0xadb040be7fe16949U);
  });
}

TEST(Recipes, ShrinkingALengthKeepsTheOtherValues) {
  const Problem large = make_problem(make_case("heads=2,q_len=9,kv_len=300,head_dim=20"));
  const Problem small = make_problem(make_case("heads=2,q_len=2,kv_len=5,head_dim=3"));
  EXPECT_EQ(small.q.get_row(0, 1, 1)[2], large.q.get_row(0, 1, 1)[2]);
  EXPECT_EQ(small.k.get_row(0, 1, 4)[2], large.k.get_row(0, 1, 4)[2]);
}

TEST(Recipes, ScoresAreWithinScoreBound) {
  Rng rng(1);
  for (int iteration = 0; iteration < 300; ++iteration) {
    const Case c = generate_random_case(rng);
    const Problem p = decode_inputs(make_problem(c));
    double dot = 0;
    for (int64_t d = 0; d < p.c.head_dim; ++d)
      dot += p.q.get_row(0, 0, 0)[d] * p.k.get_row(0, 0, 0)[d];
    ASSERT_LE(std::abs(dot) * std::max(1.0, std::abs(c.scale)), 1.05 * get_score_bound(c))
        << make_token({{"reach", c}});
  }
}

}  // namespace
}  // namespace attncheck
