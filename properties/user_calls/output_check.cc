#include "properties/user_calls/output_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "base/strings.h"
#include "oracles/error_model.h"
#include "properties/comparison.h"
#include "properties/diagnosis/rounding_noise.h"
#include "properties/gradient_comparison.h"
#include "spec/dtype.h"
#include "spec/encoded_inputs.h"
#include "spec/tensor_table.h"

namespace attncheck {
namespace {

using OutputRowIndex = std::array<int64_t, 3>;

// Returns whether a finite fill masks every key of the row. The spec leaves such a row unspecified.
bool is_covered_by_fill(const Problem& problem, int64_t b, int64_t h, int64_t i) {
  if (problem.mask.dense.empty()) return false;
  std::vector<double> bias(problem.c.kv_len);
  problem.mask.write_bias(b, h, i, {0, problem.c.kv_len}, bias.data());
  return std::ranges::max(bias) <= -get_dtype_info(Dtype::kF16).largest;
}

// Returns sum(w * |v|) for each output element.
Array compute_mean_magnitudes(Problem problem) {
  for_each_row(problem.v.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    const Row values = problem.v.get_row(b, h, j);
    for (int64_t d = 0; d < values.size; ++d) values.set(d, std::abs(values[d]));
  });
  return compute_worst_case_reference(problem).out;
}

// Returns the vacuous rows, except those with a tight bound that are vacuous only by cancellation.
std::vector<OutputRowIndex> find_unchecked_rows(const Problem& problem, const Reference& exact) {
  std::vector<OutputRowIndex> rows;
  for_each_row(exact.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (classify_row(exact, b, h, i) == RowEvidence::kVacuous &&
        !is_covered_by_fill(problem, b, h, i))
      rows.push_back({b, h, i});
  });
  if (rows.empty()) return rows;
  const Array magnitudes = compute_mean_magnitudes(decode_inputs(problem));
  std::erase_if(rows, [&](const OutputRowIndex& row) {
    const auto [b, h, i] = row;
    // With random signs, a sum of n terms is typically at least its 1-norm over sqrt(n).
    const double divisor = 2 * std::sqrt(exact.visible.get_row(b, h, i)[0]);
    for (int64_t d = 0; d < problem.c.v_dim; ++d) {
      const double magnitude = magnitudes.get_row(b, h, i)[d],
                   bound = exact.bound.get_row(b, h, i)[d];
      if (std::isinf(bound) || (magnitude > 0 && bound > magnitude / divisor)) return false;
    }
    return true;
  });
  return rows;
}

Verdict compare_output(const Problem& problem, const Output& output, const Reference& exact,
                       const Conventions& conventions) {
  Comparison comparison(conventions);
  try {
    comparison.compare_with_reference(problem, output, exact);
  } catch (const PropertyAbort& stopped) {
    return stopped.verdict;
  }
  const std::vector<OutputRowIndex> rows = find_unchecked_rows(problem, exact);
  if (rows.empty()) return comparison.get_verdict();
  return {.status = Status::kVacuous,
          .message = format_string(
              "the bound exceeds the values in {} of {}, first in out[b={}, h={}, q={}]",
              std::ssize(rows),
              format_count(problem.c.batch * problem.c.heads * problem.c.q_len, "row"), rows[0][0],
              rows[0][1], rows[0][2])};
}

// Returns the smallest extension of `declared` under which `output` passes, or "" if there is none.
// `declared_exact` is the reference for the declared classes.
std::string find_passing_declarations(const Problem& problem, Output output,
                                      const Conventions& declared,
                                      const Reference& declared_exact) {
  constexpr std::array<uint32_t, 5> kAddedClasses = {
      0, ATTNCHECK_ROUNDED_Q, ATTNCHECK_ROUNDED_SCORES,
      ATTNCHECK_ROUNDED_Q | ATTNCHECK_ROUNDED_SCORES, ATTNCHECK_TF32};
  for (const uint32_t added : kAddedClasses) {
    if ((added & declared.precision) != 0 || !is_class_applicable(problem.c, added)) continue;
    output.precision = declared.precision | added;
    const Reference exact =
        added == 0 ? declared_exact : compute_reference_for_output(problem, output);
    for (const char* row_convention : {"", "empty_rows=nan", "pad_rows=any", "empty_rows=any"}) {
      Conventions conventions = declared;
      conventions.apply_declarations(row_convention);
      conventions.precision = output.precision;
      if (compare_output(problem, output, exact, conventions).status != Status::kPassed) continue;
      if (added != 0 && !is_rounding_noise(problem, output.out, exact, output.precision)) break;
      return join_strings(conventions.list_declarations(), " ");
    }
  }
  return "";
}

}  // namespace

Verdict judge_forward_pass(const Problem& problem, const Output& output,
                           const Conventions& conventions) {
  return compare_output(problem, output, compute_reference_for_output(problem, output),
                        conventions);
}

Verdict judge_output(const Problem& problem, const Output& output, const Conventions& conventions) {
  Verdict forward = judge_forward_pass(problem, output, conventions);
  const bool has_gradients =
      problem.c.backward && std::ranges::none_of(kTensorTable, [&](const TensorInfo& info) {
        return info.gradient_bit != 0 && has_tensor(problem.c, info) &&
               (output.*info.result).empty();
      });
  if (forward.is_failed() || !has_gradients) return forward;
  GradientComparison comparison(conventions);
  try {
    comparison.compare_with_reference(
        problem, output, compute_gradient_reference(problem, output.out, output.precision));
  } catch (const PropertyAbort& stopped) {
    return stopped.verdict;
  }
  Verdict backward = comparison.get_verdict();
  backward.margin = std::max(backward.margin, forward.margin);
  return forward.status == Status::kPassed ? backward : forward;
}

std::string find_passing_declarations(const Problem& problem, const Output& output,
                                      const Conventions& declared) {
  return find_passing_declarations(problem, output, declared,
                                   compute_reference_for_output(problem, output));
}

}  // namespace attncheck
