// How a run adapts to conventions, compilation and a slow backend.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "engine/scripted_executor.h"
#include "engine/specialization_policy.h"
#include "engine/speed_policy.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

using History = std::vector<TestInvocation>;

constexpr const char* kDeclaration = "empty_rows=nan";

// Causal cases fail until kDeclaration is stated. Under it, the cases of `has_fault` fail.
BackendResult run_with_convention(bool (*has_fault)(const Case&)) {
  ScriptedExecutor executor([&](const TestInvocation& invocation, const History&) {
    return make_verdict(executor.declarations.find(kDeclaration) == std::string::npos
                            ? invocation.c.causal
                            : has_fault(invocation.c));
  });
  executor.diagnose = [&](const TestInvocation&) {
    return Diagnosis{.declaration = executor.declarations.empty() ? kDeclaration : ""};
  };
  return executor.run_script(
      {.cases = 100, .properties = {"matches-oracle"}, .jobs = 2, .assumes_conventions = true});
}

TEST(Conventions, FailTheRunUntilAcceptedAndEachCaseIsCountedOnce) {
  const BackendResult result = run_with_convention([](const Case&) { return false; });
  EXPECT_EQ(result.assumptions.declarations, std::vector<std::string>{kDeclaration});
  EXPECT_EQ(result.properties[0].failed, 1);
  EXPECT_EQ(result.properties[0].passed, 99);
  EXPECT_EQ(result.get_verdict().verdict, RunVerdict::kFail);
  EXPECT_EQ(result.accept_assumptions().get_verdict().verdict, RunVerdict::kPass);
}

TEST(Conventions, DoNotHideAFaultInTheirCases) {
  const BackendResult result =
      run_with_convention([](const Case& c) { return c.causal && c.kv_len >= 20; });
  const auto groups = result.group_findings();
  ASSERT_EQ(groups.size(), 2);
  EXPECT_EQ(groups[0][0]->replay, "ac1:matches-oracle:kv_len=20,causal=1 --declare empty_rows=nan");
  EXPECT_TRUE(groups[1][0]->is_assumed);
  EXPECT_EQ(result.accept_assumptions().get_verdict().verdict, RunVerdict::kFail);
}

TEST(Conventions, EarlierCasesAreRerunUnderThem) {
  std::set<std::string> after_declaration;
  ScriptedExecutor executor([&](const TestInvocation& invocation, const History&) {
    if (!executor.declarations.empty()) after_declaration.insert(make_token({invocation}));
    return make_verdict(executor.declarations.empty() && invocation.c.kv_len > 500);
  });
  executor.diagnose = [](const TestInvocation&) { return Diagnosis{.declaration = kDeclaration}; };
  const RunConfig config{
      .cases = 60, .properties = {"matches-oracle"}, .jobs = 1, .assumes_conventions = true};
  ASSERT_GT(executor.run_script(config).findings.at(0).first_trial, 0);
  EXPECT_EQ(after_declaration.size(), 60);
}

auto get_signature(const Case& c) {
  return std::tuple(c.batch, c.heads, c.group, c.q_len, c.kv_len, c.head_dim, c.dtype, c.causal);
}

// Each worker takes `seconds` to compile a signature that it has not run.
Verdict compile_each_signature(const TestInvocation& invocation, const History& earlier,
                               double seconds) {
  const bool is_compiled = std::ranges::any_of(earlier, [&](const TestInvocation& other) {
    return get_signature(other.c) == get_signature(invocation.c);
  });
  Verdict verdict;
  verdict.seconds = verdict.compile_seconds = is_compiled ? 0 : seconds;
  return verdict;
}

RunConfig make_default_config() {
  return {.properties = {"matches-oracle", "no-future", "cache-equals-full"}, .jobs = 2};
}

TEST(Compilation, FewSpecializationsServeManyCasesAndCoverBoundaries) {
  constexpr double kSeconds = 8;
  ScriptedExecutor executor([](const TestInvocation& invocation, const History& earlier) {
    return compile_each_signature(invocation, earlier, kSeconds);
  });
  const BackendResult result = executor.run_script(make_default_config());
  EXPECT_EQ(result.get_verdict().verdict, RunVerdict::kPass);
  EXPECT_LE(result.compile_seconds, 2 * (kSpecializationSeconds + kSeconds));
  // Each worker compiles one case before the pool exists, and no shape is compiled twice.
  EXPECT_EQ(result.compiling_cases, result.compiled_shapes + 2);
  EXPECT_GT(result.properties[0].passed, 30 * result.compiled_shapes);
  for (const char* boundary : {"q_len=1 kv_len>256", "kv_len%128=0", "kv_len>4096", "q_len>kv_len",
                               "dtype=bf16", "dtype=f16", "group>1", "causal=1 q_len>128"}) {
    EXPECT_TRUE(
        std::ranges::any_of(executor.evaluated_invocations,
                            [constraint = Constraint(boundary)](const TestInvocation& invocation) {
                              return constraint.is_satisfied_by(invocation.c);
                            }))
        << boundary;
  }
}

TEST(Compilation, ABackendThatCompilesOnceReturnsToTheOrdinaryPlan) {
  ScriptedExecutor executor([](const TestInvocation&, const History& earlier) {
    return Verdict{.compile_seconds = earlier.empty() ? 30.0 : 0.0};
  });
  executor.description.effort = 0.2;
  const BackendResult result = executor.run_script(make_default_config());
  EXPECT_EQ(result.omitted_cases, 0);
  std::set<decltype(get_signature({}))> signatures;
  for (const TestInvocation& invocation : executor.evaluated_invocations)
    signatures.insert(get_signature(invocation.c));
  EXPECT_GT(signatures.size(), 1000);
}

TEST(Compilation, ABackendThatCompilesInEveryCallStillEnds) {
  ScriptedExecutor executor([](const TestInvocation&, const History&) {
    return Verdict{.compile_seconds = 1, .seconds = 1};
  });
  EXPECT_LT(executor.run_script(make_default_config()).compile_seconds, 5 * kSpecializationSeconds);
}

TEST(Compilation, AFailureIsShrunkEagerlyOnlyIfItOccursEagerly) {
  for (const bool fails_eagerly : {true, false}) {
    int64_t compiled_count = 0;
    ScriptedExecutor executor([&](const TestInvocation& invocation, const History&) {
      Verdict verdict =
          make_verdict(invocation.c.kv_len >= 5 && (fails_eagerly || !executor.is_eager));
      verdict.compile_seconds = executor.is_eager ? 0 : 3;
      compiled_count += executor.is_eager ? 0 : 1;
      return verdict;
    });
    const BackendResult result =
        executor.run_script({.properties = {"matches-oracle"}, .jobs = 1, .fail_fast = true});
    EXPECT_EQ(make_token(result.findings.at(0).invocations), "ac1:matches-oracle:kv_len=5");
    EXPECT_EQ(compiled_count <= 10, fails_eagerly) << compiled_count;
  }
}

TEST(Speed, ASlowBackendGetsFewerAndSmallerCasesUnlessTheCountIsGiven) {
  double total_seconds = 0;
  ScriptedExecutor executor([&](const TestInvocation& invocation, const History&) {
    const double seconds = 0.02 + estimate_cost_ns(invocation.c) * 1e-7;
    total_seconds += seconds;
    return Verdict{.seconds = seconds};
  });
  RunConfig config = make_default_config();
  const BackendResult result = executor.run_script(config);
  EXPECT_EQ(result.get_verdict().verdict, RunVerdict::kPass);
  EXPECT_LT(total_seconds, 2.2 * kDefaultRunSeconds);
  EXPECT_GT(result.properties[0].passed, 1000);
  EXPECT_GT(result.reduced_cases, 0);
  config.cases = 200;
  const BackendResult counted = executor.run_script(config);
  EXPECT_EQ(counted.reduced_cases + counted.omitted_cases, 0);
}

}  // namespace
}  // namespace attncheck
