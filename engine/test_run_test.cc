#include <gtest/gtest.h>

#include <algorithm>

#include "engine/scripted_executor.h"

namespace attncheck {
namespace {

RunConfig make_config(int jobs = 1) {
  return {.cases = 60, .properties = {"matches-oracle", "no-future"}, .jobs = jobs};
}

Verdict pass_invocation(const TestInvocation&, const std::vector<TestInvocation>&) { return {}; }

Verdict fail_on_five_keys(const TestInvocation& invocation, const std::vector<TestInvocation>&) {
  return make_verdict(invocation.c.kv_len >= 5);
}

std::vector<std::string> list_sorted_tokens(const std::vector<TestInvocation>& invocations) {
  std::vector<std::string> tokens(invocations.size());
  std::ranges::transform(invocations, tokens.begin(),
                         [](const TestInvocation& t) { return make_token({t}); });
  std::ranges::sort(tokens);
  return tokens;
}

int64_t count_failed_cases(const BackendResult& result) {
  int64_t count = 0;
  for (const PropertyResult& counts : result.properties) count += counts.failed;
  return count;
}

TEST(Scheduling, RunsEachPlannedInvocationOnce) {
  ScriptedExecutor executor(pass_invocation);
  const BackendResult result = executor.run_script(make_config(3));
  EXPECT_EQ(executor.evaluated_invocations.size(), 120);
  for (const PropertyResult& counts : result.properties) EXPECT_EQ(counts.passed, 60);
  EXPECT_EQ(result.get_verdict().verdict, RunVerdict::kPass);
}

TEST(Scheduling, ShardsPartitionThePlan) {
  ScriptedExecutor unsharded(pass_invocation);
  ScriptedExecutor sharded(pass_invocation);
  RunConfig config = make_config();
  unsharded.run_script(config);
  for (config.shard = {1, 3}; config.shard.index <= 3; ++config.shard.index)
    sharded.run_script(config);
  EXPECT_EQ(list_sorted_tokens(sharded.evaluated_invocations),
            list_sorted_tokens(unsharded.evaluated_invocations));
}

TEST(Scheduling, TheWorkerCountDoesNotChangeTheFindings) {
  const auto crash_on_long_rows = [](const TestInvocation& invocation,
                                     const std::vector<TestInvocation>&) {
    return make_verdict(invocation.c.kv_len >= 40, FailureType::kCrash);
  };
  const BackendResult serial = ScriptedExecutor(crash_on_long_rows).run_script(make_config(1));
  const BackendResult parallel = ScriptedExecutor(crash_on_long_rows).run_script(make_config(4));
  ASSERT_EQ(serial.findings.size(), 1);
  ASSERT_EQ(parallel.findings.size(), 1);
  EXPECT_EQ(serial.findings[0].first_trial, parallel.findings[0].first_trial);
  EXPECT_GT(serial.properties[0].skipped, 0);
  EXPECT_EQ(serial.properties[0].skipped, parallel.properties[0].skipped);
}

TEST(Scheduling, FailFastCountsNothingAfterTheFirstFailure) {
  RunConfig config = make_config(2);
  config.properties = {"matches-oracle"};
  config.fail_fast = true;
  const BackendResult result = ScriptedExecutor(fail_on_five_keys).run_script(config);
  ASSERT_EQ(result.findings.size(), 1);
  EXPECT_EQ(result.properties[0].get_attempted_count(), result.findings[0].first_trial + 1);
}

TEST(Scheduling, RerunsInvocationAfterWorkerIsKilled) {
  int invocation_count = 0;
  ScriptedExecutor executor([&](const TestInvocation&, const std::vector<TestInvocation>&) {
    Verdict verdict = make_verdict(++invocation_count == 10, FailureType::kCrash);
    verdict.was_killed = verdict.fatal;
    return verdict;
  });
  const BackendResult result = executor.run_script(make_config());
  EXPECT_EQ(result.properties[0].passed + result.properties[1].passed, 120);
  EXPECT_EQ(result.get_verdict().verdict, RunVerdict::kPass);
}

TEST(Minimization, FindsTheSmallestCaseAndItsTrigger) {
  ScriptedExecutor executor(
      [](const TestInvocation& invocation, const std::vector<TestInvocation>&) {
        return make_verdict(invocation.c.causal && invocation.c.kv_len >= 5);
      });
  RunConfig config = make_config();
  config.properties = {"matches-oracle"};
  const BackendResult result = executor.run_script(config);
  ASSERT_EQ(result.findings.size(), 1);
  EXPECT_EQ(make_token(result.findings[0].invocations), "ac1:matches-oracle:kv_len=5,causal=1");
  EXPECT_EQ(result.findings[0].trigger.to_string(), "causal=1 kv_len>=5");
}

TEST(Minimization, ReportsAThresholdAndAPartialTile) {
  ScriptedExecutor executor(
      [](const TestInvocation& invocation, const std::vector<TestInvocation>&) {
        return make_verdict(invocation.c.kv_len > 64 && invocation.c.kv_len % 32 != 0);
      });
  RunConfig config = make_config();
  config.fail_fast = true;
  const BackendResult result = executor.run_script(config);
  ASSERT_FALSE(result.findings.empty());
  EXPECT_EQ(result.findings[0].onset,
            "at kv_len=65; this case passes with 64\n"
            "in a tile's tail: this case passes when kv_len is a multiple of 32");
}

TEST(Minimization, KeepsOnlyRequiredEarlierInvocations) {
  ScriptedExecutor executor(
      [](const TestInvocation& invocation, const std::vector<TestInvocation>& earlier) {
        const auto has_groups = [](const TestInvocation& other) { return other.c.group > 1; };
        return make_verdict(invocation.c.causal && std::ranges::any_of(earlier, has_groups));
      });
  RunConfig config = make_config();
  config.fail_fast = true;
  const BackendResult result = executor.run_script(config);
  ASSERT_EQ(result.findings.size(), 1);
  ASSERT_EQ(result.findings[0].invocations.size(), 2);
  EXPECT_EQ(result.findings[0].invocations[0].c.group, 2);
}

TEST(Minimization, AFailureThatDoesNotRecurIsUnconfirmedAndStillFails) {
  int invocation_count = 0;
  ScriptedExecutor executor([&](const TestInvocation&, const std::vector<TestInvocation>&) {
    return make_verdict(++invocation_count == 7);
  });
  const BackendResult result = executor.run_script(make_config());
  ASSERT_EQ(result.findings.size(), 1);
  EXPECT_FALSE(result.findings[0].confirmed);
  EXPECT_EQ(result.get_verdict().verdict, RunVerdict::kFail);
}

TEST(Deduplication, GroupsAllFailuresOfOneFault) {
  const BackendResult result = ScriptedExecutor(fail_on_five_keys).run_script(make_config());
  ASSERT_EQ(result.group_findings().size(), 1);
  int64_t case_count = 0;
  for (const Finding& finding : result.findings) case_count += finding.cases;
  EXPECT_GT(case_count, 10);
  EXPECT_EQ(case_count, count_failed_cases(result));
}

TEST(Deduplication, SeparatesErrorsFromIncorrectValues) {
  ScriptedExecutor executor(
      [](const TestInvocation& invocation, const std::vector<TestInvocation>&) {
        Verdict verdict = make_verdict(invocation.c.kv_len >= 5 || invocation.c.group > 1);
        if (invocation.c.group > 1)
          verdict.kind = make_error_kind("group " + std::to_string(invocation.c.group));
        return verdict;
      });
  EXPECT_EQ(executor.run_script(make_config()).group_findings().size(), 2);
}

TEST(RunVerdict, ALedgerEntryExplainsOnlyItsOwnKindOfFailure) {
  const KnownFailure entry{.backend = "scripted",
                           .constraint = Constraint("kv_len>=5"),
                           .reason = "a known fault",
                           .invocations = parse_token("ac1:matches-oracle:kv_len=5"),
                           .kinds = {FailureClass::kValue}};
  EXPECT_EQ(
      ScriptedExecutor(fail_on_five_keys).run_script(make_config(), {entry}).get_verdict().verdict,
      RunVerdict::kPass);
  ScriptedExecutor crashing(
      [](const TestInvocation& invocation, const std::vector<TestInvocation>&) {
        return make_verdict(invocation.c.kv_len >= 5,
                            invocation.c.kv_len >= 9 ? FailureType::kCrash : FailureType::kValue);
      });
  EXPECT_EQ(crashing.run_script(make_config(), {entry}).get_verdict().verdict, RunVerdict::kFail);
}

TEST(RunVerdict, IsIncompleteIfACorePropertyIsOnlyVacuous) {
  ScriptedExecutor executor(
      [](const TestInvocation& invocation, const std::vector<TestInvocation>&) {
        return Verdict{.status =
                           invocation.property == "no-future" ? Status::kVacuous : Status::kPassed};
      });
  EXPECT_EQ(executor.run_script(make_config()).get_verdict().verdict, RunVerdict::kIncomplete);
}

TEST(RunVerdict, VacuousLongCasesDoNotHideRefusedOnes) {
  ScriptedExecutor executor(
      [](const TestInvocation& invocation, const std::vector<TestInvocation>&) {
        if (invocation.c.kv_len <= kShortKeyLength) return Verdict{};
        return Verdict{.status = invocation.c.causal ? Status::kVacuous : Status::kUnsupported};
      });
  EXPECT_EQ(executor.run_script(make_config()).get_verdict().verdict, RunVerdict::kIncomplete);
}

}  // namespace

}  // namespace attncheck
