#include <gtest/gtest-spi.h>

#include "attncheck/gtest.h"
#include "attncheck/kernel.h"

namespace {

// The output is correct only if kv_len is 1.
void copy_first_value(const attncheck_call& call) {
  attncheck::row(call.out, 0, 0, 0).set(0, attncheck::row(call.v, 0, 0, 0)[0]);
}

const attncheck_backend kBackend = attncheck::make_backend<copy_first_value>("", "dtype=f32");

TEST(Replay, PassesIfTheOutputIsCorrect) {
  ATTNCHECK_EXPECT_PASSES(kBackend, "ac1:matches-oracle", "precision=tf32");
}

TEST(Replay, FailsWithTheDiagnosis) {
  EXPECT_NONFATAL_FAILURE(ATTNCHECK_EXPECT_PASSES(kBackend, "ac1:matches-oracle:kv_len=2"),
                          "'*' is wrong");
}

TEST(Replay, FailsIfNoCaseWasEvaluated) {
  EXPECT_NONFATAL_FAILURE(ATTNCHECK_EXPECT_PASSES(kBackend, "ac1:matches-oracle:dtype=f16"),
                          "not judged");
  EXPECT_NONFATAL_FAILURE(ATTNCHECK_EXPECT_PASSES(kBackend, "ac1:no-pad"), "bad token");
}

void refuse_call(const attncheck_call&) { throw attncheck::Unsupported("no device"); }

TEST(PropertyTest, FailsIfACorePropertyIsIncomplete) {
  const attncheck_backend backend = attncheck::make_backend<refuse_call>("");
  const attncheck_test_result result = attncheck_run_test(&backend, "matches-oracle", "");
  EXPECT_TRUE(result.failed);
  EXPECT_NE(std::string(result.message).find("incomplete"), std::string::npos);
}

TEST(PropertyTest, IsSkippedIfThePropertyDoesNotApply) {
  const attncheck_test_result result = attncheck_run_test(&kBackend, "no-pad", "");
  EXPECT_FALSE(result.failed);
  EXPECT_EQ(result.passed_cases, 0);
}

}  // namespace
