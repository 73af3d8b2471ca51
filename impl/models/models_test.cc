#include <gtest/gtest.h>

#include <filesystem>
#include <map>

#include "base/strings.h"
#include "generator/case_generator.h"
#include "generator/generate.h"
#include "harness/backend.h"
#include "properties/diagnosis/diagnosis.h"
#include "properties/mask_builder/expectation.h"
#include "spec/token.h"

namespace attncheck {
namespace {

constexpr TargetType kModel = TargetType::kModel;

Constraint make_model_search_space(const Property& p, const Backend& backend) {
  return make_search_space(p, backend.capabilities,
                           make_expected_constraint("", backend.capabilities.description));
}

// Returns the names of the properties that passed more than half of `case_count` cases.
std::string expect_properties_pass(const std::string& name, int case_count) {
  Backend backend(load_plugin(MODELS_PLUGIN, name));
  std::vector<std::string> evaluated_names;
  for (const Property* p : get_properties(kModel)) {
    const Constraint space = make_model_search_space(*p, backend);
    if (!find_case(space, 20)) continue;
    int passed_count = 0;
    for (int ordinal = 0; ordinal < case_count; ++ordinal) {
      const Case c = generate_nth_case(*p, space, 1, ordinal).value_or(Case{});
      const Verdict verdict = evaluate_property(*p, c, backend);
      EXPECT_FALSE(verdict.is_failed()) << name << ": " << verdict.message;
      EXPECT_LT(verdict.margin, 0.01) << name << " " << p->name;
      passed_count += verdict.status == Status::kPassed ? 1 : 0;
    }
    if (passed_count > case_count / 2) evaluated_names.emplace_back(p->name);
  }
  return join_strings(evaluated_names, " ");
}

TEST(Models, EachArchitecturePassesItsApplicableProperties) {
  const std::string common_properties = " batch-independent repeatable";
  const std::string decoder_properties = "no-pad no-future rows-normalized cache-equals-full ";
  EXPECT_EQ(expect_properties_pass("attention", 12),
            "no-pad rows-normalized sees-both-ways" + common_properties);
  EXPECT_EQ(expect_properties_pass("encoder", 12),
            "no-pad rows-normalized sees-both-ways" + common_properties);
  EXPECT_EQ(expect_properties_pass("decoder", 12),
            decoder_properties + "sees-past" + common_properties);
  EXPECT_EQ(expect_properties_pass("encoder-decoder", 12),
            decoder_properties + "sees-both-ways sees-past sees-source" + common_properties);
}

TEST(Models, PassOnTheLibraryBackends) {
  for (const std::string kernel : {"libtorch", "onednn"}) {
    if (!exists(std::filesystem::path(MODELS_PLUGIN).replace_filename(kernel + ".so")))
      GTEST_SKIP() << kernel << " is not built";
    for (const char* model : {"encoder@", "decoder@", "encoder-decoder@"})
      EXPECT_TRUE(expect_properties_pass(model + kernel, 3).starts_with("no-pad"))
          << model << kernel;
  }
}

// Finds and shrinks a failing case, and returns the diagnosis of the case parsed from its token.
Diagnosis diagnose_fault(const std::string& name, const Property& p) {
  Backend backend(load_plugin(MODELS_PLUGIN, name));
  const Constraint space = make_model_search_space(p, backend);
  const auto is_failing = [&](const Case& c) {
    return evaluate_property(p, c, backend).is_failed();
  };
  for (int ordinal = 0; ordinal < p.case_count; ++ordinal) {
    const Case c = generate_nth_case(p, space, 1, ordinal).value_or(Case{});
    if (!is_failing(c)) continue;
    const Case replayed =
        parse_token(make_token({{p.name, shrink_case(c, space, is_failing)}}))[0].c;
    EXPECT_TRUE(is_failing(replayed)) << name;
    EXPECT_LE(replayed.q_len, name == "dropout-left-on" ? 8 : 3) << name;
    return diagnose_failure(p, replayed, backend);
  }
  return {.cause = "not caught"};
}

TEST(Models, EveryFaultIsDetectedAndDiagnosed) {
  const std::map<std::string, std::pair<const char*, const char*>> expected = {
      {"forgotten-offset", {"cache-equals-full", "position offset is forgotten"}},
      {"cache-not-reordered", {"cache-equals-full", "not reordered"}},
      {"chunk-ignores-past", {"cache-equals-full", "several new tokens"}},
      {"sees-next-token", {"no-future", "causal mask is missing in some layer, or is off by one"}},
      {"sees-only-itself", {"sees-past", "hides too much"}},
      {"positions-count-pads", {"no-pad", "left pads shift the positions"}},
      {"dropout-left-on", {"repeatable", "dropout is left on"}},
      {"unmasked-pads", {"rows-normalized", "padding mask is missing"}},
      {"causal-encoder", {"sees-both-ways", "it has a causal mask"}},
      {"norm-over-batch", {"batch-independent", "sequences mix"}},
      {"cross-mask-from-target", {"no-pad", "made from the target"}},
      {"source-hidden", {"sees-source", "source does not reach"}}};
  for (const std::string& line : split_string(load_plugin(MODELS_PLUGIN, "").catalog, "\n")) {
    if (line.find("\tfaulty") == std::string::npos) continue;
    const std::string name = line.substr(0, line.find('\t'));
    const auto [property_name, expected_fragment] = expected.at(name);
    const std::string cause = diagnose_fault(name, get_property(property_name, kModel)).cause;
    EXPECT_NE(cause.find(expected_fragment), std::string::npos) << name << ": " << cause;
  }
}

TEST(Models, DiagramMarksLeakedDependency) {
  const std::string diagram =
      diagnose_fault("sees-next-token", get_property("no-future", kModel)).picture;
  EXPECT_NE(diagram.find("out0  1  0    out0  1  1*\nout1  1  1    out1  1  1\n"),
            std::string::npos)
      << diagram;
}

TEST(Models, DropoutIsNotReportedAsMaskFailure) {
  Backend backend(load_plugin(MODELS_PLUGIN, "dropout-left-on"));
  const Case c = parse_token("ac1:no-future:q_len=3,kv_len=3,dtype=f64,causal=1")[0].c;
  for (const char* name : {"no-future", "sees-past"})
    EXPECT_EQ(evaluate_property(get_property(name, kModel), c, backend).status, Status::kSkipped)
        << name;
}

}  // namespace
}  // namespace attncheck
