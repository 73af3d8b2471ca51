#include "properties/gradient_comparison.h"

#include <cmath>

#include "properties/max_error_tracker.h"

namespace attncheck {
namespace {

// With a weight this large, a row's score gradients are small differences of large terms.
constexpr double kSaturatedWeight = 0.9;

// The rows whose gradients the spec and the conventions leave open.
class UnspecifiedRows {
 public:
  UnspecifiedRows(const Problem& problem, const Conventions& conventions, const Output& output)
      : problem_(problem),
        conventions_(conventions),
        has_nan_row_(problem.c.batch * problem.c.kv_heads()) {
    const Case& c = problem.c;
    for_each_row({c.batch, c.heads, c.q_len}, [&](int64_t b, int64_t h, int64_t i) {
      // Even with a dout of 0, a NaN in the row's weights reaches the whole key head.
      if ((has_finite_fill(c) || !std::isfinite(*get_row_data(output.out, b, h, i))) &&
          is_unspecified_query(b, h, i)) {
        has_nan_row_[b * c.kv_heads() + h / c.group] = true;
        has_any_nan_row_ = true;
      }
    });
  }

  bool is_unspecified(const TensorInfo& info, int64_t b, int64_t h, int64_t i) const {
    if (info.index_space == IndexSpace::kQueryRows) return is_unspecified_query(b, h, i);
    return info.index_space == IndexSpace::kKeySlots && conventions_.any_pad_rows &&
           !problem_.mask.sequences[b].keys.contains(i);
  }

  bool may_be_nan(const TensorInfo& info, int64_t b, int64_t h) const {
    if (info.index_space == IndexSpace::kQueryRows) return false;
    return info.index_space == IndexSpace::kKeySlots ? has_nan_row_[b * problem_.c.kv_heads() + h]
                                                     : has_any_nan_row_;
  }

 private:
  bool is_unspecified_query(int64_t b, int64_t h, int64_t i) const {
    return (conventions_.empty_rows == EmptyRows::kNan ||
            !is_empty_row_specified(problem_, conventions_, b, i)) &&
           problem_.mask.count_visible(b, h, i) == 0;
  }

  const Problem& problem_;
  const Conventions& conventions_;
  std::vector<bool> has_nan_row_;  // [batch * kv_heads]
  bool has_any_nan_row_ = false;
};

// Whether every row that contributes to head [b, h] of a gradient is saturated.
bool is_saturated(const Case& c, const TensorInfo& info, const GradientReference& exact, int64_t b,
                  int64_t h) {
  const int64_t head_count = info.index_space == IndexSpace::kKeySlots ? c.group : 1;
  const double* first = get_row_data(exact.max_weight, b, h * head_count, 0);
  return std::all_of(first, first + head_count * c.q_len,
                     [](double weight) { return weight >= kSaturatedWeight; });
}

RowEvidence classify_head(const Case& c, const TensorInfo& info, const GradientReference& exact,
                          int64_t b, int64_t h) {
  const Array& values = exact.value.*info.result;
  const int64_t size = values.get_shape()[2] * values.get_shape()[3];
  const double* bound = get_row_data(exact.bound.*info.result, b, h, 0);
  const RowEvidence evidence = classify_values(get_row_data(values, b, h, 0), bound, size);
  // Such gradients are nearly 0 by cancellation, and their bound is still far below the terms.
  const bool cancels = evidence == RowEvidence::kVacuous && info.result != &Output::dv &&
                       is_saturated(c, info, exact, b, h) &&
                       std::all_of(bound, bound + size, [](double x) { return std::isfinite(x); });
  return cancels ? RowEvidence::kZero : evidence;
}

template <class Visit>
void for_each_gradient(const Case& c, Visit visit) {
  for (const TensorInfo& info : kTensorTable) {
    if (info.role == TensorRole::kInputGradient && has_tensor(c, info)) visit(info);
  }
}

}  // namespace

GradientReference GradientComparison::compare_with_oracle(const Problem& problem,
                                                          const Output& output,
                                                          std::string_view context) {
  Comparison(conventions_).compare_with_oracle(problem, output, context);
  GradientReference exact = compute_gradient_reference(problem, output.out, output.precision);
  compare_with_reference(problem, output, exact, context);
  return exact;
}

void GradientComparison::compare_with_reference(const Problem& problem, const Output& output,
                                                const GradientReference& exact,
                                                std::string_view context) {
  const UnspecifiedRows unspecified(problem, conventions_, output);
  for_each_gradient(problem.c, [&](const TensorInfo& info) {
    margin_ = std::max(margin_, compare_tensor(problem, info, output, exact, nullptr, context));
    const Shape& shape = (output.*info.result).get_shape();
    for_each_row({shape[0], shape[1], 1}, [&](int64_t b, int64_t h, int64_t) {
      // A head whose NaN values are permitted was not compared.
      if (unspecified.may_be_nan(info, b, h) &&
          !std::isfinite(*get_row_data(output.*info.result, b, h, 0)))
        return;
      evidence_.count_evidence(classify_head(problem.c, info, exact, b, h));
    });
  });
}

void GradientComparison::compare_gradients(const Problem& problem, const Output& first,
                                           const Output& second, const GradientReference& exact,
                                           ComparisonMode mode, std::string_view context) {
  // The forward output may differ too, and the bound of delta depends on it.
  const std::optional<GradientReference> own_reference =
      second.out == first.out && second.precision == first.precision
          ? std::nullopt
          : std::optional(compute_gradient_reference(problem, second.out, second.precision));
  for_each_gradient(problem.c, [&](const TensorInfo& info) {
    const bool is_bitwise = mode == ComparisonMode::kBitwise && !conventions_.unrepeatable &&
                            (conventions_.unrepeatable_gradients & info.gradient_bit) == 0;
    compare_tensor(problem, info, second, own_reference ? *own_reference : exact,
                   is_bitwise ? &first : nullptr, context);
  });
}

uint32_t GradientComparison::find_incorrect_gradients(const Problem& problem, const Output& output,
                                                      const GradientReference& exact) const {
  uint32_t incorrect_gradients = 0;
  for_each_gradient(problem.c, [&](const TensorInfo& info) {
    try {
      compare_tensor(problem, info, output, exact, nullptr, {});
    } catch (const PropertyAbort&) {
      incorrect_gradients |= info.gradient_bit;
    }
  });
  return incorrect_gradients;
}

// Compares with `earlier_output` bitwise if it is given. Returns the largest error over its bound.
double GradientComparison::compare_tensor(const Problem& problem, const TensorInfo& info,
                                          const Output& output, const GradientReference& exact,
                                          const Output* earlier_output,
                                          std::string_view context) const {
  const UnspecifiedRows unspecified(problem, conventions_, output);
  const Array& gradient = output.*info.result;
  const Array& expected_gradient = (earlier_output ? *earlier_output : exact.value).*info.result;
  MaxErrorTracker max_error(locator_);
  for_each_row(gradient.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (unspecified.is_unspecified(info, b, h, i)) return;
    const bool may_be_nan = unspecified.may_be_nan(info, b, h);
    const double* actual = get_row_data(gradient, b, h, i);
    const double* expected = get_row_data(expected_gradient, b, h, i);
    const double* bound = get_row_data(exact.bound.*info.result, b, h, i);
    max_error.set_current_row(info, b, h, i);
    for (int64_t d = 0; d < gradient.get_shape()[3]; ++d) {
      if (std::isinf(bound[d]) || (may_be_nan && !std::isfinite(actual[d] - expected[d]))) continue;
      max_error.record_element(d, actual[d], expected[d], earlier_output ? 0 : bound[d]);
    }
  });
  return earlier_output
             ? max_error.require_within_bound(context, "but was", FailureType::kChanged)
             : max_error.require_within_bound(context, "but should be", FailureType::kGradient);
}

}  // namespace attncheck
