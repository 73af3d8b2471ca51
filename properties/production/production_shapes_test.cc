#include <gtest/gtest.h>

#include <set>

#include "attncheck/kernel.h"
#include "base/strings.h"
#include "harness/backend.h"
#include "oracles/gradient_oracle.h"
#include "oracles/oracle.h"
#include "properties/property.h"
#include "spec/recipes.h"
#include "spec/symmetry.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

// A kernel that returns the oracle's results for the full problem, and so does not use symmetry.
class OracleKernel {
 public:
  using Corruption = std::function<void(const attncheck_call&)>;

  static Verdict evaluate_case(const Case& c, Corruption corrupt_results = {}) {
    OracleKernel kernel(c, std::move(corrupt_results));
    const attncheck_backend descriptor{
        .size = sizeof(attncheck_backend),
        .abi_version = ATTNCHECK_ABI_VERSION,
        .takes = "all backward e4m3 e5m2 tensor_descale head_descale token_descale v_in_k qv",
        .context = &kernel,
        .run = [](void* context, const attncheck_call* call, attncheck_reply*) -> int32_t {
          static_cast<OracleKernel*>(context)->write_results(*call);
          return ATTNCHECK_OK;
        }};
    Backend backend(descriptor);
    kernel.problem_ = backend.build_problem(c);
    return evaluate_property(
        get_property(c.backward ? "production-gradients" : "production-shapes"), c, backend);
  }

 private:
  OracleKernel(const Case& c, Corruption corrupt_results)
      : c_(c), corrupt_results_(std::move(corrupt_results)) {}

  void write_results(const attncheck_call& call) const {
    const Reference exact = compute_reference(problem_);
    const Output results = call.is_backward ? compute_gradient_reference(problem_, exact.out).value
                                            : Output{.out = exact.out, .lse = exact.lse};
    for (const TensorInfo& info : kTensorTable) {
      if (!info.result || !has_tensor(c_, info)) continue;
      const Array& values = results.*info.result;
      for_each_row(values.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
        if (const std::optional<Row> stored = find_stored_row(call, info, b, h, i))
          stored->store(get_row_data(values, b, h, i));
      });
    }
    if (corrupt_results_ && c_.backward == (call.is_backward != 0)) corrupt_results_(call);
  }

  Case c_;
  Corruption corrupt_results_;
  Problem problem_;
};

Case make_symmetric_case(const std::string& settings) {
  return make_case("batch=6,heads=18,group=6,q_len=17,kv_len=20,head_dim=8,symmetric=1" + settings);
}

TEST(ProductionShapes, TheBaseProblemDeterminesEveryHead) {
  for (const std::string options :
       {"", ",dtype=bf16,causal=1,v_dim=5", ",alibi=1,sinks=1,lse=1", ",pad_right=15,holes=30",
        ",pad_right=9,q_pad_right=9,packed=1", ",doc_len=5", ",scores=needle,softcap=5",
        ",bias=normal,spelling=additive,mask_shape=b1qk"}) {
    for (const char* pass : {"", ",backward=1"}) {
      const Verdict verdict = OracleKernel::evaluate_case(make_symmetric_case(options + pass));
      EXPECT_EQ(verdict.status, Status::kPassed) << options << pass << ": " << verdict.message;
    }
  }
}

TEST(ProductionShapes, TheBaseProblemDeterminesQuantizedAndLatentHeads) {
  for (const char* options :
       {",k_format=e4m3,descale=tensor", ",k_format=e5m2,descale=head",
        ",k_format=e4m3,descale=token", ",latent=v_in_k,v_dim=6", ",latent=qv,v_dim=6"}) {
    const Verdict verdict = OracleKernel::evaluate_case(make_symmetric_case(options));
    EXPECT_EQ(verdict.status, Status::kPassed) << options << ": " << verdict.message;
  }
}

TEST(ProductionShapes, NamesOneIncorrectElementInAnyHead) {
  for (const char* name : {"out", "dq", "dk", "dv"}) {
    const TensorInfo& info = get_tensor_info(name);
    const Case c = make_symmetric_case(info.gradient_of ? ",pad_left=3,backward=1" : ",pad_left=3");
    const Shape shape = get_logical_shape(c, info);
    Rng rng(1);
    for (int64_t round = 0; round < 12; ++round) {
      const Shape index = {round / 2, rng.sample_integer(0, shape[1] - 1),
                           rng.sample_integer(3, 16), rng.sample_integer(0, 7)};
      const double value = round % 3 == 2 ? NAN : rng.sample_choice({-77, 77});
      const Verdict verdict = OracleKernel::evaluate_case(c, [&](const attncheck_call& call) {
        row(get_tensor(call, info), index[0], index[1], index[2]).set(index[3], value);
      });
      const std::string expected = format_string("{} is {}", format_element(info, index), value);
      EXPECT_TRUE(verdict.is_failed() && verdict.message.starts_with(expected))
          << expected << " / " << verdict.message;
    }
  }
}

TEST(ProductionShapes, AcceptsCopiesThatDifferWithinTheBound) {
  const auto perturb_by_head = [](const attncheck_call& call) {
    const attncheck_tensor& tensor = call.is_backward ? call.dq : call.out;
    for_each_row({6, 18, 17}, [&](int64_t b, int64_t h, int64_t i) {
      const Row values = row(tensor, b, h, i);
      values.set(0, std::nextafter(static_cast<float>(values[0]), (b + h) % 2 == 0 ? 9.F : -9.F));
    });
  };
  for (const char* pass : {"", ",backward=1"})
    EXPECT_EQ(OracleKernel::evaluate_case(make_symmetric_case(pass), perturb_by_head).status,
              Status::kPassed);
}

TEST(ProductionShapes, GivesEachKeyHeadItsOwnValues) {
  const Problem problem = make_problem(make_case("batch=5,heads=5,head_dim=64,symmetric=1"));
  for (const Array* array : {&problem.q, &problem.k, &problem.v}) {
    std::set<std::vector<double>> rows;
    for_each_row(array->get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      std::vector<double> values(64);
      array->get_row(b, h, i).load(values.data());
      rows.insert(values);
    });
    EXPECT_EQ(rows.size(), 25U);
  }
}

}  // namespace
}  // namespace attncheck
