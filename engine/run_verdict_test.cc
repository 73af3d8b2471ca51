#include "engine/run_verdict.h"

#include <gtest/gtest.h>

#include "engine/scope.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

RunVerdict decide_with_result(const PropertyResult& second, RunEvidence evidence = {}) {
  const PropertyResult properties[] = {{.name = "matches-oracle", .passed = 100}, second};
  evidence.properties = properties;
  return decide_verdict(evidence).verdict;
}

RunVerdict decide_with_refusals(const std::function<bool(const Case&)>& is_refused) {
  RefusalTracker tracker;
  Rng rng(1);
  for (int i = 0; i < 300; ++i) {
    const Case c{.kv_len = rng.sample_log_uniform(4000),
                 .head_dim = rng.sample_integer(1, 32),
                 .dtype = rng.sample_choice({Dtype::kF32, Dtype::kF64, Dtype::kF16, Dtype::kBf16}),
                 .seed = i};
    tracker.record_verdict(
        c, {.status = is_refused(c) ? Status::kUnsupported : Status::kPassed, .last_call = c});
  }
  return decide_with_result({.name = "no-pad", .passed = 10}, {.refusals = tracker.make_summary()});
}

TEST(RunVerdict, IsIncompleteIfAnApplicableCorePropertyEvaluatedNothing) {
  EXPECT_EQ(decide_with_result({.name = "no-pad", .passed = 1}), RunVerdict::kPass);
  EXPECT_EQ(decide_with_result({.name = "no-pad", .applies = false}), RunVerdict::kPass);
  EXPECT_EQ(decide_with_result({.name = "no-leak", .skipped = 9}), RunVerdict::kPass);
  for (const PropertyResult& result : std::vector<PropertyResult>{
           {.name = "no-pad"},
           {.name = "no-pad", .unsupported = 9},
           {.name = "no-pad", .vacuous = 9},
           {.name = "no-pad", .skipped = 9},
           {.name = "no-pad", .not_checked = "the ledger covers every case"}})
    EXPECT_EQ(decide_with_result(result), RunVerdict::kIncomplete);
}

TEST(RunVerdict, NeedsTenCasesIfTheTimeLimitEndedTheRun) {
  const RunEvidence timed{.stop_cause = StopCause::kTimeLimit};
  EXPECT_EQ(decide_with_result({.name = "no-pad", .passed = 9}, timed), RunVerdict::kIncomplete);
  EXPECT_EQ(decide_with_result({.name = "no-pad", .passed = 10}, timed), RunVerdict::kPass);
}

TEST(RunVerdict, FailureTakesPrecedenceOverInterruption) {
  const PropertyResult passed{.name = "no-pad", .passed = 10};
  EXPECT_EQ(decide_with_result(passed, {.stop_cause = StopCause::kSignal}),
            RunVerdict::kIncomplete);
  EXPECT_EQ(decide_with_result(passed, {.has_failure = true, .stop_cause = StopCause::kSignal}),
            RunVerdict::kFail);
}

TEST(RunVerdict, ShardPassesWithNoCaseOfAProperty) {
  EXPECT_EQ(decide_with_result({.name = "no-pad"}, {.is_shard = true}), RunVerdict::kPass);
}

TEST(RunVerdict, AcceptsRefusalsThatAreFewOrThatALimitExplains) {
  EXPECT_EQ(decide_with_refusals([](const Case& c) { return c.seed % 4 == 0; }), RunVerdict::kPass);
  EXPECT_EQ(decide_with_refusals(
                [](const Case& c) { return c.dtype != Dtype::kF32 || c.head_dim % 2 != 0; }),
            RunVerdict::kPass);
  EXPECT_EQ(decide_with_refusals([](const Case& c) { return c.kv_len > 1024; }), RunVerdict::kPass);
}

TEST(RunVerdict, IsIncompleteIfRefusalsAreUnexplainedOrExcludeLongRows) {
  for (const int64_t period : {3, 10, 30}) {
    EXPECT_EQ(decide_with_refusals([&](const Case& c) { return c.seed % period != 0; }),
              RunVerdict::kIncomplete);
  }
  for (const int64_t limit : {8, 100, 128}) {
    EXPECT_EQ(decide_with_refusals([&](const Case& c) { return c.kv_len > limit; }),
              RunVerdict::kIncomplete);
  }
}

TEST(Scope, SeparatesTheLargestShapeFromTheLargestOfEachSize) {
  Scope scope;
  scope.record_case(make_case("batch=500,dtype=f16"));
  scope.record_case(make_case("q_len=30,kv_len=40"));
  EXPECT_EQ(format_scope(scope, TargetType::kKernel),
            "forward only, in f16, f32\n"
            "largest shape: batch=1 heads=1 q_len=30 kv_len=40 head_dim=1\n"
            "largest of each size: batch=500 heads=1 q_len=30 kv_len=40 head_dim=1");
}

}  // namespace
}  // namespace attncheck
