// Runs calls similar to the first to detect stale cached plans and stale scratch memory.
#include "properties/comparison.h"
#include "properties/kernel/related_cases.h"
#include "properties/property.h"

namespace attncheck {
namespace {

Verdict check_repeatable(const Case& c, Backend& backend) {
  const Problem problem = backend.build_problem(c);
  const Output first_output = backend.run_problem(problem);
  Comparison comparison(backend.get_conventions());
  for (const auto& [next, context] : list_related_cases(c, backend)) {
    const Problem intermediate = backend.build_problem(next);
    Comparison(backend.get_conventions())
        .compare_with_oracle(intermediate, backend.run_problem(intermediate), context);
  }
  // A single repetition would miss state whose period divides the number of intervening calls.
  for (int repeat = 0; repeat < 2; ++repeat) {
    comparison.compare_outputs(problem, first_output, problem, backend.run_problem(problem),
                               ComparisonMode::kBitwise, make_identity_row_map(),
                               "with the first call repeated after others");
  }
  return comparison.get_verdict();
}

}  // namespace

extern const Property kRepeatable = {.name = "repeatable",
                                     .claim = "earlier calls change no bit of a later one",
                                     .domain = "",
                                     .check_case = check_repeatable,
                                     .case_count = 320,
                                     .calls_per_case = 8,
                                     .derives_other_shapes = true,
                                     .fails_in_later_call = true};

}  // namespace attncheck
