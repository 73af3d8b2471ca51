#include "fuzz/mutator.h"

#include <gtest/gtest.h>

#include <set>

namespace attncheck::fuzz {
namespace {

Mutator make_mutator(const char* where) {
  std::vector<PropertySearchSpace> search_spaces;
  for (const char* name : {"matches-oracle", "no-pad", "cache-equals-full"}) {
    const Property& p = get_property(name);
    search_spaces.push_back(
        {&p, get_well_formed_constraint() + Constraint(where) + make_domain(p)});
  }
  return Mutator(std::move(search_spaces));
}

// Mutates the previous invocation up to `max_invocations` times, until `kernel` returns true.
template <class Kernel>
bool mutate_until_triggered(Mutator& mutator, int max_invocations, Kernel kernel) {
  Rng rng(1);
  std::optional<TestInvocation> invocation;
  for (int i = 0; i < max_invocations; ++i) {
    invocation = mutator.mutate_invocation(invocation, rng);
    if (kernel(*invocation)) return true;
    mutator.record_comparisons(*invocation, rng);
  }
  return false;
}

TEST(Mutator, KeepsEveryInvocationInItsSearchSpace) {
  Mutator mutator = make_mutator("dtype=f16,bf16 head_dim=64,128 kv_len%16=0 with_paged=0");
  std::set<std::string> tokens;
  Rng rng(2);
  const TestInvocation donor = mutator.mutate_invocation(std::nullopt, rng);
  mutate_until_triggered(mutator, 1000, [&](const TestInvocation& invocation) {
    // No case that satisfies the constraint makes these operands equal.
    attncheck_trace_cmp8(77, invocation.c.kv_len);
    attncheck_trace_cmp8(-5, invocation.c.q_len);
    for (const TestInvocation& generated :
         {invocation, mutator.cross_invocations(invocation, donor, rng)})
      EXPECT_TRUE(mutator.parse_input(make_token({generated})) == generated)
          << make_token({generated});
    tokens.insert(make_token({invocation}));
    return false;
  });
  EXPECT_GT(tokens.size(), 900U);
}

TEST(Mutator, SolvesNestedComparisonsOnlyWhenTraced) {
  const auto run_search = [](bool is_traced) {
    const auto compare_operands = [&](int64_t expected, int64_t actual, auto trace_operands) {
      if (is_traced) trace_operands(expected, actual);
      return expected == actual;
    };
    Mutator mutator = make_mutator("");
    return mutate_until_triggered(mutator, 1000, [&](const TestInvocation& invocation) {
      // Each lambda has a distinct return address, so it is a separate comparison site.
      const Case& c = invocation.c;
      return compare_operands(1003, c.kv_len - c.q_len,
                              [](auto a, auto b) { attncheck_trace_cmp8(a, b); }) &&
             compare_operands(59, c.head_dim, [](auto a, auto b) { attncheck_trace_cmp8(a, b); });
    });
  };
  EXPECT_FALSE(run_search(false));
  EXPECT_TRUE(run_search(true));
}

}  // namespace
}  // namespace attncheck::fuzz
