// Tests that the two oracles agree to float64 accuracy for all dtypes and features.
#include "oracles/torch_oracle.h"

#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "base/strings.h"
#include "generator/generate.h"
#include "oracles/gradient_oracle.h"
#include "oracles/oracle.h"
#include "spec/encoded_inputs.h"
#include "spec/recipes.h"
#include "spec/simd_dispatch.h"
#include "spec/tensor_table.h"
#include "spec/test_support.h"
#include "spec/token.h"

namespace attncheck {
namespace {

// The oracle flushes smaller weights to zero, and LibTorch does not.
constexpr double kFlushThreshold = 1e-304;

// Inputs stay rounded to the dtypes of `c`, but the error bounds are those of a float64 kernel.
Problem make_float64_problem(const Case& c) {
  Problem problem = make_problem(c);
  Case& float64_case = problem.c;
  float64_case.dtype = float64_case.k_dtype = float64_case.v_dtype = float64_case.out_dtype =
      float64_case.mask_dtype = Dtype::kF64;
  return problem;
}

void add_dropout_mask(Problem& problem, double probability) {
  Case& c = problem.c;
  c.dropout = probability;
  problem.keep_scale = 1 / (1 - probability);
  problem.keep = Array(ATTNCHECK_BOOL, {c.batch, c.heads, c.q_len, c.kv_len});
  Rng rng(c.seed);
  for_each_row(problem.keep.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    auto* keep = static_cast<uint8_t*>(problem.keep.get_row(b, h, i).data);
    std::generate_n(keep, c.kv_len, [&] { return !rng.sample_bernoulli(probability); });
  });
}

// Describes the first element whose difference exceeds `bound`, or returns "" if there is none.
std::string describe_first_mismatch(const char* name, const Array& oracle_result,
                                    const Array& bound, const Array& torch_result) {
  const auto get_element = [](const Array& array, size_t index) {
    return static_cast<const double*>(array.get_row(0, 0, 0).data)[index];
  };
  if (oracle_result.get_shape() != torch_result.get_shape())
    return format_string("{} differs in shape\n", name);
  for (size_t i = 0; i < oracle_result.get_bytes().size() / sizeof(double); ++i) {
    const double a = get_element(oracle_result, i);
    const double b = get_element(torch_result, i);
    const double tolerance = get_element(bound, i) + kFlushThreshold;
    if (a == b || (std::isfinite(tolerance) && std::abs(a - b) <= tolerance)) continue;
    return format_string("{}[{}] is {} and {}, with a bound of {}\n", name, i, a, b, tolerance);
  }
  return "";
}

// Compares the gradients that the case asks for.
std::string describe_gradient_mismatches(const GradientReference& exact, const Output& other) {
  std::string mismatches;
  for (const TensorInfo& info : kTensorTable) {
    if (info.role != TensorRole::kInputGradient || (exact.value.*info.result).empty()) continue;
    mismatches += describe_first_mismatch(info.name, exact.value.*info.result,
                                          exact.bound.*info.result, other.*info.result);
  }
  return mismatches;
}

// Calls describe_mismatches(problem, ordinal) on cases of `property`, and expects "". The cases
// must cover every mask rule and modifier, and `extra_fields`.
template <class Describe>
void expect_agreement(const char* property, int case_count, const std::string& extra_fields,
                      Describe describe_mismatches) {
  const Constraint space =
      get_well_formed_constraint() + make_domain(get_property(property)) +
      Constraint("batch<=4 heads<=8 q_len<=80 kv_len<=200 head_dim<=72 v_dim<=72");
  std::set<std::string> covered_fields;
  for (int ordinal = 0; ordinal < case_count; ++ordinal) {
    const std::optional<Case> c = generate_nth_case(get_property(property), space, 1, ordinal);
    if (!c) continue;
    for (const Field& f : get_fields()) {
      if (f.is_stored() && !f.is_default(*c)) covered_fields.insert(f.name);
    }
    Problem problem = make_float64_problem(*c);
    problem.signed_alibi = ordinal % 2 == 1;
    ASSERT_EQ(describe_mismatches(problem, ordinal), "")
        << make_token({{property, *c}}) << " at ordinal " << ordinal;
  }
  for (const std::string& name : split_string(
           "group v_dim scale dtype k_dtype v_dtype causal align prefix window_left window_right "
           "chunk pad_right pad_left q_pad_right q_pad_left holes doc_len dense bias softcap "
           "alibi sinks mask_shape scores values " +
           extra_fields)) {
    EXPECT_TRUE(covered_fields.contains(name)) << name;
  }
}

TEST(TorchOracle, AgreesWithTheOracle) {
  // 2000 cases are enough to cover rare pairs of features.
  expect_agreement(
      "matches-oracle", 2000, "k_format v_format q_format descale latent sparse rotary",
      [](Problem& problem, int ordinal) {
        problem.rotates_each_query = ordinal % 3 == 0;
        Problem decoded = decode_inputs(problem);
        decoded.c.q_format = Format::kNone;  // Its bound would allow for fp8 weights.
        const Reference oracle_result = compute_reference(decoded);
        const Reference weights = compute_reference_weights(decoded);
        const TorchReference torch_result = compute_torch_reference(problem);
        return describe_first_mismatch("out", oracle_result.out, oracle_result.bound,
                                       torch_result.out) +
               describe_first_mismatch("lse", oracle_result.lse, oracle_result.lse_bound,
                                       torch_result.lse) +
               describe_first_mismatch("weights", weights.out, weights.bound, torch_result.weights);
      });
}

TEST(TorchOracle, AgreesWithTheGradientOracleWithAndWithoutDropout) {
  const auto describe_mismatches = [](Problem& problem, int ordinal) {
    problem.lse_base_2 = ordinal % 5 == 0;
    if (ordinal % 3 == 0) add_dropout_mask(problem, ordinal % 9 == 0 ? 0.7 : 0.1);
    const Reference forward = compute_reference(problem);
    const TorchReference torch_result = compute_torch_reference(problem);
    return describe_first_mismatch("out", forward.out, forward.bound, torch_result.out) +
           describe_first_mismatch("lse", forward.lse, forward.lse_bound, torch_result.lse) +
           describe_gradient_mismatches(compute_gradient_reference(problem, torch_result.out),
                                        compute_torch_gradients(problem));
  };
  expect_agreement("gradients-match", 1500, "backward grads dmask dsinks dlse dout packed",
                   describe_mismatches);
}

TEST(GradientOracle, EveryInstructionSetAgrees) {
  Problem problem = make_problem(
      make_case("batch=2,heads=4,group=2,q_len=37,kv_len=150,head_dim=11,v_dim=13,dtype=f64,"
                "causal=1,align=bottom_right,holes=20,bias=normal,spelling=additive,softcap=2,"
                "sinks=1,lse=1,backward=1,dmask=1,dsinks=1,dlse=1"));
  add_dropout_mask(problem, 0.25);
  const Array out = compute_reference(problem).out;
  const GradientReference best = compute_gradient_reference(problem, out);
  for_each_simd_target([&] {
    const GradientReference other = compute_gradient_reference(problem, out);
    EXPECT_EQ(describe_gradient_mismatches(best, other.value), "");
    // Each bound is at most twice the other. They include a difference of rounded sums.
    EXPECT_EQ(describe_gradient_mismatches({best.bound, other.bound}, other.bound), "");
    EXPECT_EQ(describe_gradient_mismatches({best.bound, best.bound}, other.bound), "");
  });
}

}  // namespace
}  // namespace attncheck
