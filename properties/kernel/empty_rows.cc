#include "properties/comparison.h"
#include "properties/property.h"

namespace attncheck {
namespace {

Verdict check_empty_rows(const Case& c, Backend& backend) {
  if (backend.get_conventions().empty_rows == EmptyRows::kAny) {
    abort_property(Status::kSkipped, "the backend declares empty_rows=any");
  }
  const Problem problem = backend.build_problem(c);
  const Output output = backend.run_problem(problem);
  const Reference exact = compute_worst_case_reference(problem, output.precision);
  Comparison comparison(backend.get_conventions());
  comparison.compare_with_reference(
      problem, output, exact, "in a row that sees no key",
      [&](int64_t b, int64_t h, int64_t i) { return exact.visible.get_row(b, h, i)[0] == 0; });
  return comparison.get_verdict();
}

}  // namespace

extern const Property kEmptyRows = {
    .name = "empty-rows",
    .claim = "a row that sees no key is zero, with a log-sum-exp of -inf",
    .domain = "spelling=flags,bool,additive packed=0|q_pad_right=0 empty_rows=1",
    .check_case = check_empty_rows,
    .case_count = 600,
    .targets_empty_rows = true};

}  // namespace attncheck
