// A model runs the forward pass of every layer before any backward pass, so state that a kernel
// keeps outside its saved tensors is overwritten by then.
#include <array>

#include "base/strings.h"
#include "properties/gradient_comparison.h"
#include "properties/kernel/related_cases.h"
#include "properties/property.h"
#include "spec/fields.h"

namespace attncheck {
namespace {

// Layers of one model differ in their options. Resets each one that `c` uses, where the backend
// allows that.
Case reset_score_options(Case c, const Backend& backend) {
  for (const char* name : {"prefix", "causal", "align", "window_left", "window_right", "chunk",
                           "softcap", "alibi", "dsinks", "sinks", "scale"}) {
    const Field& field = get_field(name);
    Case edited = c;
    field.set_value(edited, field.get_default(c));
    if (backend.is_supported(edited) && backend.is_allowed(edited)) c = edited;
  }
  return c;
}

Verdict check_gradients_repeatable(const Case& c, Backend& backend) {
  const Problem problem = backend.build_problem(c);
  GradientComparison comparison(backend.get_conventions());
  const Output first = backend.run_problem(problem);
  const GradientReference exact = comparison.compare_with_oracle(problem, first);
  comparison.compare_gradients(problem, first, backend.run_problem(problem), exact,
                               ComparisonMode::kBitwise, "with the training step repeated");

  const std::vector<RelatedCase> related = list_related_cases(c, backend);
  if (related.empty()) abort_property(Status::kSkipped, "the constraints allow no second case");
  const Case& other = related[c.seed / 4 % related.size()].c;
  const std::array problems = {
      problem, backend.build_problem(related.front().c),
      backend.build_problem(c.seed / 2 % 2 == 0 ? reset_score_options(other, backend) : other)};
  // Layers are differentiated in reverse order, and the micro-batches of a pipeline in order.
  const std::array<size_t, 3> order =
      c.seed % 2 == 0 ? std::array<size_t, 3>{2, 1, 0} : std::array<size_t, 3>{0, 1, 2};
  const std::vector<Output> outputs = backend.run_overlapping_steps(problems, order);
  for (const size_t step : order) {
    backend.last_call = problems[step].c;
    comparison.compare_with_oracle(
        problems[step], outputs[step],
        format_string("in step {} of 3 whose forward passes all precede their backward passes",
                      step + 1));
  }
  comparison.compare_gradients(problem, first, outputs[0], exact, ComparisonMode::kBitwise,
                               "with other training steps between its two passes");
  return comparison.get_verdict();
}

}  // namespace

extern const Property kGradientsRepeatable = {
    .name = "gradients-repeatable",
    .claim = "other training steps, before or between its two passes, change no bit of a gradient",
    .domain = "",
    .check_case = check_gradients_repeatable,
    .case_count = 160,
    .calls_per_case = 10,
    .call_mode = kBackwardMode,
    .derives_other_shapes = true,
    .fails_in_later_call = true};

}  // namespace attncheck
