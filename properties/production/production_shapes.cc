// Checks every element of a large call against the reference for its small base problem.
#include <cmath>
#include <functional>

#include "properties/gradient_comparison.h"
#include "properties/production/output_envelope.h"
#include "properties/property.h"

namespace attncheck {
namespace {

// The gradients' bound grows with the error of dout . out in each row. Returns the output between
// `lower` and `upper` for which that error is largest, so that the bound holds for every copy.
Array select_worst_output(const Problem& base, const Array& lower, const Array& upper) {
  if (lower == upper) return lower;
  const Array exact = compute_worst_case_reference(base).out;
  Array worst = lower;
  for_each_row(worst.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Row dout = base.dout.get_row(b, h, i);
    const double* sides[] = {get_row_data(lower, b, h, i), get_row_data(upper, b, h, i)};
    // The midpoint of the sum's range lies on the side of its larger error.
    double midpoint_error = 0;
    for (int64_t d = 0; d < dout.size; ++d)
      midpoint_error +=
          dout[d] * ((sides[0][d] + sides[1][d]) / 2 - get_row_data(exact, b, h, i)[d]);
    for (int64_t d = 0; d < dout.size; ++d) {
      const bool uses_upper = !std::isfinite(sides[1][d]) || (dout[d] > 0) == (midpoint_error > 0);
      get_row_data(worst, b, h, i)[d] = sides[uses_upper ? 1 : 0][d];
    }
  });
  return worst;
}

Verdict check_symmetric_case(const Case& c, Backend& backend) {
  OutputEnvelope envelope(c);
  // The full problem is released before the oracle allocates its arrays.
  const uint32_t precision = backend
                                 .run_problem(backend.build_problem(c), Placement::kBetweenMargins,
                                              std::bind_front(&OutputEnvelope::add_row, &envelope))
                                 .precision;
  std::vector<Output> sides = envelope.take_sides(precision);
  const Problem base = backend.build_problem(make_base_case(c));
  OutputEnvelope::Side side = OutputEnvelope::kLower;
  const ElementLocator locate_element = [&](const TensorInfo& info, Shape& index) {
    return envelope.locate_element(side, info, index);
  };
  const auto for_each_side = [&](const auto& compare_side) {
    for (size_t index = 0; index < sides.size(); ++index) {
      side = static_cast<OutputEnvelope::Side>(index);
      compare_side(sides[index]);
    }
  };

  Comparison forward(backend.get_conventions(), locate_element);
  for_each_side([&](const Output& output) { forward.compare_with_oracle(base, output); });
  if (!c.backward) return forward.get_verdict();

  const Array worst_output = select_worst_output(base, sides.front().out, sides.back().out);
  const GradientReference exact = compute_gradient_reference(base, worst_output, precision);
  GradientComparison backward(backend.get_conventions(), locate_element);
  for_each_side([&](Output& output) {
    output.out = worst_output;
    backward.compare_with_reference(base, output, exact);
  });
  return backward.get_verdict();
}

}  // namespace

extern const Property kProductionShapes = {
    .name = "production-shapes",
    .claim = "each output is within its bound at the shapes of real models",
    .domain = "",
    .check_case = check_symmetric_case,
    .case_count = 96,
    .call_mode = "backward=0 symmetric=1",
    .detects_any_wrong_output = true,
    .small_counterpart = "matches-oracle"};

extern const Property kProductionGradients = {
    .name = "production-gradients",
    .claim = "each gradient is within its bound at the shapes of real models",
    .domain = "",
    .check_case = check_symmetric_case,
    .case_count = 48,
    .call_mode = "backward=1 symmetric=1",
    .detects_any_wrong_output = true,
    .small_counterpart = "gradients-match"};

}  // namespace attncheck
