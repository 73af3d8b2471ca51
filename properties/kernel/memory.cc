// All properties check canaries and checksums on every call. This one adds guard pages adjacent to
// the tensors, so that an out-of-bounds read is detected even if it changes no output.
#include "harness/backend.h"
#include "properties/property.h"

namespace attncheck {
namespace {

Verdict check_memory(const Case& c, Backend& backend) {
  const Problem problem = backend.build_problem(c);
  backend.run_problem(problem, Placement::kAgainstEnd);
  backend.run_problem(problem, Placement::kAgainstStart);
  if (backend.capabilities.description.copies & ATTNCHECK_COPIES_INPUTS)
    abort_property(Status::kSkipped,
                   "the kernel works on copies of the tensors, which have no guard pages");
  return {};
}

}  // namespace

extern const Property kMemory = {
    .name = "memory",
    .claim = "the backend stays inside its tensors, leaves inputs alone and writes every output",
    .domain = "",
    .check_case = check_memory,
    .case_count = 800,
    .calls_per_case = 2,
    .needs_guard_pages = true};

extern const Property kGradientsMemory = {
    .name = "gradients-memory",
    .claim =
        "the backward pass stays inside its tensors, changes no input and writes every gradient",
    .domain = "",
    .check_case = check_memory,
    .case_count = 300,
    .calls_per_case = 4,
    .call_mode = kBackwardMode,
    .needs_guard_pages = true};

}  // namespace attncheck
