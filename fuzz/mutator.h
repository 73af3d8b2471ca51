// Mutates an invocation into a similar one that is valid, low-cost and in its search space.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "fuzz/comparisons.h"
#include "properties/property.h"
#include "spec/constraint.h"

namespace attncheck::fuzz {

// The constraints on the cases generated for one property.
struct PropertySearchSpace {
  const Property* property = nullptr;
  Constraint space;
  Constraint allowed;  // for the calls that the property derives from its case
};

class Mutator {
 public:
  // `search_spaces` must be non-empty, and each element must be satisfiable.
  explicit Mutator(std::vector<PropertySearchSpace> search_spaces)
      : search_spaces_(std::move(search_spaces)) {}

  const PropertySearchSpace& get_search_space(const TestInvocation& invocation) const {
    return *find_search_space(invocation.property);
  }
  // Returns std::nullopt unless `input` is a token of exactly one invocation in its search space.
  std::optional<TestInvocation> parse_input(std::string_view input) const;

  // Generates a new invocation if `parent` is std::nullopt.
  TestInvocation mutate_invocation(const std::optional<TestInvocation>& parent, Rng& rng);
  // Returns `invocation` with a random subset of the non-default fields of `donor`.
  TestInvocation cross_invocations(const TestInvocation& invocation, const TestInvocation& donor,
                                   Rng& rng) const;

  // Call this after each invocation has run.
  void record_comparisons(const TestInvocation& invocation, Rng& rng) {
    comparisons_.collect_comparisons(invocation, rng);
  }

 private:
  const PropertySearchSpace* find_search_space(std::string_view property) const;
  const PropertySearchSpace& sample_search_space(Rng& rng) const;
  TestInvocation generate_invocation(Rng& rng) const;
  std::optional<TestInvocation> mutate_random_fields(TestInvocation invocation, Rng& rng) const;
  std::optional<TestInvocation> mutate_toward_operand(const ComparisonSite& site, Rng& rng) const;
  std::optional<TestInvocation> mutate_near_witness(const ComparisonSite& site, Rng& rng) const;
  std::optional<TestInvocation> try_mutation(const TestInvocation& parent, Rng& rng);

  std::vector<PropertySearchSpace> search_spaces_;
  ComparisonTracker comparisons_;
};

}  // namespace attncheck::fuzz
