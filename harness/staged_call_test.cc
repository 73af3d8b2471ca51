#include "harness/staged_call.h"

#include <gtest/gtest.h>

#include "attncheck/kernel.h"
#include "harness/backend.h"
#include "spec/recipes.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

void write_zeros(const attncheck_call& call) {
  for_each_row({call.out.shape[0], call.out.shape[1], call.out.shape[2]},
               [&](int64_t b, int64_t h, int64_t i) { fill_row(row(call.out, b, h, i), 0); });
}

// Calls `Kernel` once and returns the failure kind, or "" if the call passes.
template <auto Kernel>
std::string run_and_get_failure_kind(const char* settings) {
  const attncheck_backend descriptor = make_backend<Kernel>("all");
  Backend backend(descriptor);
  try {
    backend.run_problem(backend.build_problem(make_case(settings)));
  } catch (const PropertyAbort& stopped) {
    return format_failure_kind(stopped.verdict.kind);
  }
  return "";
}

void write_nothing(const attncheck_call&) {}

void write_into_gap(const attncheck_call& call) {
  write_zeros(call);
  row(call.out, 0, 0, 0).set(call.out.shape[3], 0);
}

void negate_keys(const attncheck_call& call) {
  write_zeros(call);
  for (const int64_t d : {1, 3}) row(call.k, 0, 0, 0).set(d, -row(call.k, 0, 0, 0)[d]);
}

TEST(StagedCall, DetectsInvalidMemoryAccess) {
  EXPECT_EQ(run_and_get_failure_kind<write_zeros>("q_len=2,head_dim=4,out_layout=padded"), "");
  EXPECT_EQ(run_and_get_failure_kind<write_nothing>(""), "unwritten");
  EXPECT_EQ(run_and_get_failure_kind<write_nothing>("q_len=2,out_layout=far"), "unwritten");
  EXPECT_EQ(run_and_get_failure_kind<write_into_gap>("q_len=2,head_dim=4,out_layout=padded"),
            "overrun");
  EXPECT_EQ(run_and_get_failure_kind<negate_keys>("head_dim=4"), "input changed");
  EXPECT_EQ(run_and_get_failure_kind<write_zeros>("append=1"), "append");
}

TEST(Capabilities, AllExcludesEachLaterFeature) {
  const BackendCapabilities capabilities({.takes = "all"});
  for (const char* settings :
       {"k_format=e4m3", "v_format=e5m2", "latent=qv", "sparse=indices,top_k=1",
        "append=1,head_dim=2,rotary=half,rotary_dim=2", "cache_batch_idx=1"})
    EXPECT_FALSE(capabilities.supported.is_satisfied_by(make_case(settings))) << settings;
  EXPECT_FALSE(capabilities.supported.is_satisfied_by({.top_k = 1}));
  const BackendCapabilities fp8({.takes = "e4m3"});
  EXPECT_TRUE(fp8.supported.is_satisfied_by(make_case("k_format=e4m3")));
  EXPECT_FALSE(fp8.supported.is_satisfied_by(make_case("k_format=e4m3,descale=head")));
}

TEST(StagedCall, EveryLayoutHoldsTheSameValues) {
  Rng rng(1);
  CallBuffers buffers;
  for (int iteration = 0; iteration < 300; ++iteration) {
    Problem problem = make_problem(generate_random_case(rng));
    problem.c.append = problem.c.rotary != Rotary::kNone;
    SCOPED_TRACE(make_token({{"layout", problem.c}}));
    attncheck_backend reader{.context = &problem};
    reader.run = [](void* context, const attncheck_call* call, attncheck_reply*) -> int32_t {
      const Problem& p = *static_cast<Problem*>(context);
      for_each_row(p.v.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
        if (p.mask.is_pad_key(b, j) ||
            (p.c.append && j >= p.mask.sequences[b].keys.end - p.c.q_len))
          return;
        EXPECT_EQ(Sequence(*call, b).key_row(call->v, h, j)[p.c.v_dim - 1],
                  p.v.get_row(b, h, j)[p.c.v_dim - 1]);
      });
      return ATTNCHECK_OK;
    };
    attncheck_reply reply{};
    const Conventions conventions;
    StagedCall(problem, conventions, buffers, static_cast<Placement>(iteration % 3))
        .run_kernel(reader, reply);
  }
}

}  // namespace
}  // namespace attncheck
