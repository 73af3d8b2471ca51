#include "properties/diagnosis/diagnosis.h"

#include <gtest/gtest.h>

#include "harness/backend.h"
#include "properties/comparison.h"
#include "spec/recipes.h"
#include "spec/token.h"

namespace attncheck {
namespace {

Diagnosis diagnose_token(const char* kernel, const std::string& token) {
  Backend backend(load_plugin(ATTNCHECK_FAULTY_PLUGIN, kernel));
  const TestInvocation invocation = parse_token("ac1:" + token)[0];
  EXPECT_TRUE(
      evaluate_property(get_property(invocation.property), invocation.c, backend).is_failed())
      << kernel;
  return diagnose_failure(get_property(invocation.property), invocation.c, backend);
}

TEST(Diagnosis, IdentifiesCommonBugPatterns) {
  const std::array<const char*, 3> examples[] = {
      {"top-left", "kv_len=2,causal=1,align=bottom_right", "top-left where bottom-right"},
      {"window-too-wide", "q_len=2,window_left=0", "one too wide"},
      {"mask-ignored", "kv_len=2,causal=1,spelling=bool", "the mask is ignored"},
      {"mask-inverted", "spelling=bool", "inverted"},
      {"heads-interleaved", "heads=4,group=2", "h % kv_heads"},
      {"scale-missing", "kv_len=2,head_dim=2", "scale is missing"},
      {"empty-row-mean", "q_len=2,causal=1,align=bottom_right,spelling=bool", "mean of V"},
      {"k-descale-dropped", "kv_len=2,k_format=e4m3,descale=head", "K's descale is dropped"},
      {"v-descale-twice", "k_format=int8,descale=token", "V's descale is applied twice"},
      {"qv-ignored", "kv_len=2,latent=qv", "qv and V is missing"},
      {"invalid-index-reads-first-key", "q_len=4,kv_len=9,sparse=indices,top_k=6",
       "invalid index is read as the first key"},
      {"rotary-always-interleaved", "head_dim=4,append=1,rotary=half,rotary_dim=4",
       "rotary style is wrong: adjacent"},
      {"query-rotary-always-half", "kv_len=2,head_dim=4,append=1,rotary=interleaved,rotary_dim=4",
       "for Q, the rotary style is wrong"},
      {"undeclared-tf32", "seed=1", "lower precision class"},
      {"half-products-overflow", "dtype=f16,scores=very_high", "float16 overflow"},
      {"splits-not-rescaled", "kv_len=1025,scores=rising,num_splits=2",
       "rescaled when a later tile"},
      {"max-starts-at-zero", "scores=low", "extreme values only"}};
  for (const auto& [kernel, settings, expected_cause] : examples) {
    const std::string actual_cause =
        diagnose_token(kernel, std::string("matches-oracle:") + settings).cause;
    EXPECT_NE(actual_cause.find(expected_cause), std::string::npos)
        << kernel << ": " << actual_cause;
  }
}

TEST(Diagnosis, IdentifiesBugsOfTheBackwardPass) {
  const std::array<const char*, 3> examples[] = {
      {"backward-causal-ignored", "kv_len=2,causal=1", "(dq, dk, dv), the causal mask is ignored"},
      {"backward-no-delta-for-dk", "kv_len=2,grads=k", "(dk), delta"},
      {"backward-softcap-derivative-missing", "kv_len=2,softcap=1", "softcap's derivative"},
      {"backward-dlse-ignored", "lse=1,dlse=1", "log-sum-exp is ignored"}};
  for (const auto& [kernel, settings, expected_cause] : examples) {
    const std::string actual_cause =
        diagnose_token(kernel, std::string("gradients-match:backward=1,") + settings).cause;
    EXPECT_NE(actual_cause.find(expected_cause), std::string::npos)
        << kernel << ": " << actual_cause;
  }
}

TEST(Diagnosis, DrawsTheWeightsOfBothPasses) {
  const WeightMap map =
      diagnose_token("backward-causal-ignored", "gradients-match:kv_len=2,causal=1,backward=1")
          .weights;
  ASSERT_TRUE(map.compares_passes);
  EXPECT_EQ(map.expected, (std::vector<double>{1, 0}));
  EXPECT_EQ(map.differs, (std::vector<uint8_t>{0, 1}));
}

TEST(Diagnosis, SuggestsPrecisionClassOnlyForTheRoundingThatItCovers) {
  const std::string token = "gradients-match:q_len=8,kv_len=8,dtype=f16,scores=needle,backward=1";
  const Diagnosis rounded_k = diagnose_token("backward-undeclared-rounded-k", token);
  EXPECT_EQ(rounded_k.declaration, "precision=rounded_q");
  EXPECT_EQ(rounded_k.cause, "the kernel works in a lower precision class than it declares");
  EXPECT_EQ(diagnose_token("backward-narrow-saved-lse",
                           "gradients-match:q_len=8,kv_len=8,dtype=f16,scores=high,backward=1")
                .declaration,
            "");
}

TEST(Diagnosis, SuggestsMissingDeclaration) {
  EXPECT_EQ(diagnose_token("empty-row-nan", "empty-rows:pad_right=1").declaration,
            "empty_rows=nan");
  EXPECT_EQ(diagnose_token("lse-in-base-2", "matches-oracle:lse=1").declaration, "lse_base=2");
}

TEST(Diagnosis, SuggestedDeclarationIncludesDeclaredClassesAndPasses) {
  const attncheck_backend& plugin = load_plugin(ATTNCHECK_FAULTY_PLUGIN, "undeclared-tf32");
  const Property& oracle_property = get_property("matches-oracle");
  const Case c = parse_token("ac1:any:seed=1")[0].c;
  const std::string declared = "precision=rounded_q";
  Backend backend(plugin, declared);
  ASSERT_TRUE(evaluate_property(oracle_property, c, backend).is_failed());
  const std::string suggestion = diagnose_failure(oracle_property, c, backend).declaration;
  EXPECT_EQ(suggestion, "precision=rounded_q,tf32");
  Backend redeclared(plugin, declared + " " + suggestion);
  EXPECT_EQ(evaluate_property(oracle_property, c, redeclared).status, Status::kPassed);
}

TEST(Diagnosis, SuggestsNoPrecisionClassForBugWithinItsBound) {
  EXPECT_EQ(
      diagnose_token("low-tiles-skipped", "matches-oracle:kv_len=65,head_dim=3,scale=1,seed=3")
          .declaration,
      "");
  // This kernel is correct on 16-bit inputs until its scale is changed.
  static const attncheck_backend& base = load_plugin(ATTNCHECK_FAULTY_PLUGIN, "double-in-float");
  attncheck_backend wrong_scale = base;
  wrong_scale.run = [](void* context, const attncheck_call* call, attncheck_reply* reply) {
    attncheck_call changed = *call;
    changed.scale *= 1.02;
    return base.run(context, &changed, reply);
  };
  Backend backend(wrong_scale);
  const Case c = parse_token("ac1:any:q_len=8,kv_len=8,head_dim=8,dtype=f16,scores=peaked")[0].c;
  ASSERT_TRUE(evaluate_property(get_property("matches-oracle"), c, backend).is_failed());
  Backend declared(wrong_scale, "precision=rounded_q");
  ASSERT_EQ(evaluate_property(get_property("matches-oracle"), c, declared).status, Status::kPassed);
  EXPECT_EQ(diagnose_failure(get_property("matches-oracle"), c, backend).declaration, "");
}

TEST(Comparison, ZeroRowsDoNotCountAsInformative) {
  const auto compare_exact = [](const std::string& settings, uint32_t precision) {
    const Problem problem = make_problem(
        parse_token("ac1:any:q_len=9,kv_len=9,head_dim=64,v_dim=8,dtype=bf16,scores=peaked," +
                    settings)[0]
            .c);
    const Conventions conventions;
    Comparison comparison(conventions);
    comparison.compare_with_oracle(problem,
                                   {.out = compute_reference(problem).out, .precision = precision});
    return comparison.get_verdict().status;
  };
  EXPECT_EQ(compare_exact("q_pad_right=5", ATTNCHECK_ROUNDED_SCORES), Status::kVacuous);
  EXPECT_EQ(compare_exact("q_pad_right=5", 0), Status::kPassed);
  EXPECT_EQ(compare_exact("pad_right=9", ATTNCHECK_ROUNDED_SCORES), Status::kPassed);
}

TEST(Comparison, OutputComparisonUsesLongRowBound) {
  const Problem problem =
      make_problem(parse_token("ac1:any:kv_len=32768,head_dim=4,v_dim=32,dtype=bf16")[0].c);
  const Output first{.out = compute_reference(problem).out};
  const Conventions conventions;
  const auto compare_scaled = [&](double factor) {
    const Output second{.out = first.out};
    const Row row = second.out.get_row(0, 0, 0);
    for (int64_t d = 0; d < row.size; ++d) row.set(d, factor * row[d]);
    Comparison comparison(conventions);
    comparison.compare_outputs(problem, first, problem, second, ComparisonMode::kWithinBounds,
                               make_identity_row_map(), "");
    return comparison.get_verdict().status;
  };
  EXPECT_EQ(compare_scaled(1.01), Status::kPassed);
  EXPECT_THROW(compare_scaled(0.8), PropertyAbort);
}

TEST(Diagnosis, IsEmptyWhenNoPatternMatches) {
  const Diagnosis diagnosis =
      diagnose_token("alibi-by-key-head", "matches-oracle:heads=2,kv_len=2,group=2,alibi=1");
  EXPECT_EQ(diagnosis.cause + diagnosis.declaration, "");
}

TEST(Diagnosis, RendersObservedWeights) {
  EXPECT_EQ(render_weights(
                diagnose_token("top-left",
                               "matches-oracle:kv_len=2,causal=1,align=bottom_right,scores=flat")
                    .weights),
            "sequence 0, head 0; '.' is 0 and '*' is wrong\n"
            "    spec            |  kernel\n"
            "        k0      k1  |      k0      k1\n"
            "q0  0.5000  0.5000  |  1.0000*      .*\n");
}

// The other weights of the row have small errors too, and the first is far from the dropped key.
TEST(Diagnosis, CentersDiagramOnIncorrectKey) {
  const std::string diagram = render_weights(
      diagnose_token("tail-dropped-512", "key-weights:kv_len=513,v_dim=8,scores=flat").weights);
  EXPECT_NE(diagram.find(" .*"), std::string::npos) << diagram;
}

TEST(KeyWeights, DetectsOneIncorrectKeyAmong8192InBfloat16) {
  for (const char* kernel : {"one-key-dropped", "one-key-doubled", "one-key-leaked"}) {
    Backend backend(load_plugin(ATTNCHECK_FAULTY_PLUGIN, kernel));
    for (const char* seed : {"1", "2", "3"}) {
      const Case c = parse_token(std::string("ac1:key-weights:kv_len=8192,v_dim=32,dtype=bf16,"
                                             "holes=2,spelling=bool,scores=flat,seed=") +
                                 seed)[0]
                         .c;
      EXPECT_TRUE(evaluate_property(get_property("key-weights"), c, backend).is_failed())
          << kernel << " " << seed;
    }
  }
}

}  // namespace
}  // namespace attncheck
