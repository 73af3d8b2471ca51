#include "properties/comparison.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>
#include <tuple>

#include "base/strings.h"
#include "properties/max_error_tracker.h"

namespace attncheck {
namespace {

constexpr const TensorInfo& kOutInfo = get_tensor_info("out");
constexpr const TensorInfo& kLseInfo = get_tensor_info("lse");
constexpr const TensorInfo& kWeightsInfo = get_tensor_info("weights");

bool exceeds_bound(const double* actual, const double* expected, const double* bound, int64_t size,
                   double bound_factor) {
  for (int64_t d = 0; d < size; ++d) {
    if (std::abs(actual[d] - expected[d]) > bound_factor * bound[d]) return true;
  }
  return false;
}

// Returns whether the long-row bound could reject `actual` or make a vacuous row informative.
bool needs_tightening(const Reference& exact, int64_t b, int64_t h, int64_t i, const double* actual,
                      const double* expected, double bound_factor) {
  const int64_t size = exact.out.get_shape()[3];
  const auto classify_with_bound = [&](const Array& bound) {
    return classify_values(get_row_data(exact.out, b, h, i), get_row_data(bound, b, h, i), size,
                           bound_factor);
  };
  return exceeds_bound(actual, expected, get_row_data(exact.min_bound, b, h, i), size,
                       bound_factor) ||
         classify_with_bound(exact.bound) != classify_with_bound(exact.min_bound);
}

// One output tensor of two calls. Without a bound, the bits must be equal.
struct OutputPair {
  const TensorInfo* info;
  const Array* first;
  const Array* second;
  const Array* bound = nullptr;
  double bound_scale = 2;
};

// Pairs the outputs that both calls returned. With `exact`, only those for which it has a bound.
std::vector<OutputPair> pair_outputs(const Output& first, const Output& second,
                                     const Reference* exact, const Conventions& conventions) {
  std::vector<OutputPair> pairs;
  for (const TensorInfo& info : kTensorTable) {
    if (info.role != TensorRole::kOutput) continue;
    OutputPair pair{&info, &(first.*info.result), &(second.*info.result)};
    if (pair.first->empty() || pair.second->empty()) continue;
    // A row map does not say which keys correspond.
    if (info.shape.axes[3] == TensorAxis::kKvLen &&
        pair.first->get_shape() != pair.second->get_shape())
      continue;
    if (exact && info.result == &Output::out) pair.bound = &exact->bound;
    if (exact && info.result == &Output::lse) {
      pair.bound = &exact->lse_bound;
      if (conventions.lse_base_2) pair.bound_scale *= std::numbers::log2e;
    }
    if (!exact || pair.bound) pairs.push_back(pair);
  }
  return pairs;
}

}  // namespace

RowEvidence classify_values(const double* exact, const double* bound, int64_t size,
                            double bound_factor) {
  bool all_zero = true;
  for (int64_t d = 0; d < size; ++d) {
    if (bound_factor * bound[d] < std::abs(exact[d])) return RowEvidence::kInformative;
    all_zero = all_zero && exact[d] == 0 && std::isfinite(bound[d]);
  }
  return all_zero ? RowEvidence::kZero : RowEvidence::kVacuous;
}

RowEvidence classify_row(const Reference& exact, int64_t b, int64_t h, int64_t i) {
  return classify_values(get_row_data(exact.out, b, h, i), get_row_data(exact.bound, b, h, i),
                         exact.out.get_shape()[3], 1);
}

Reference compute_reference_for_output(const Problem& problem, const Output& output,
                                       const RowFilter& filter) {
  Reference exact = compute_worst_case_reference(problem, output.precision);
  if (exact.min_bound.empty()) return exact;
  bool has_failed = false;
  for_each_row(output.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (has_failed || *get_row_data(exact.visible, b, h, i) == 0 || (filter && !filter(b, h, i)))
      return;
    has_failed = exceeds_bound(get_row_data(output.out, b, h, i), get_row_data(exact.out, b, h, i),
                               get_row_data(exact.bound, b, h, i), output.out.get_shape()[3], 1);
  });
  if (has_failed) return exact;
  const auto is_selected = [&](int64_t b, int64_t h, int64_t i) {
    return (!filter || filter(b, h, i)) &&
           needs_tightening(exact, b, h, i, get_row_data(output.out, b, h, i),
                            get_row_data(exact.out, b, h, i), 1);
  };
  tighten_long_rows(problem, output.precision, is_selected, exact);
  return exact;
}

void require_repeatable(const Backend& backend) {
  if (backend.get_conventions().unrepeatable)
    abort_property(Status::kSkipped, "the backend declares repeatable=no");
}

RowMap make_identity_row_map(RowFilter filter) {
  return [filter = std::move(filter)](int64_t b, int64_t h, int64_t i) -> std::optional<RowIndex> {
    if (filter && !filter(b, h, i)) return std::nullopt;
    return RowIndex{b, i};
  };
}

void Comparison::compare_with_oracle(const Problem& problem, const Output& output,
                                     std::string_view context, const RowFilter& filter) {
  compare_with_reference(problem, output, compute_reference_for_output(problem, output, filter),
                         context, filter);
}

static_assert(std::ranges::count(kTensorTable, TensorRole::kOutput, &TensorInfo::role) == 3,
              "each output needs its own reference and bound in Comparison::matches()");

void Comparison::compare_with_reference(const Problem& problem, const Output& output,
                                        const Reference& exact, std::string_view context,
                                        const RowFilter& filter) {
  const Reference weights =
      output.weights.empty() ? Reference{} : compute_reference_weights(problem, output.precision);
  const double lse_unit = conventions_.lse_base_2 ? std::numbers::log2e : 1;
  const bool nan_when_empty = conventions_.empty_rows == EmptyRows::kNan;
  MaxErrorTracker max_error(locator_);
  for_each_row(output.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (filter && !filter(b, h, i)) return;
    const bool is_empty_row = *get_row_data(exact.visible, b, h, i) == 0;
    if (is_empty_row && !is_empty_row_specified(problem, conventions_, b, i)) return;
    const auto compare_row = [&](const TensorInfo& info, const Array& actual,
                                 const Reference& expected_result) {
      const double* values = get_row_data(actual, b, h, i);
      const double* expected = get_row_data(expected_result.out, b, h, i);
      const double* bound = get_row_data(expected_result.bound, b, h, i);
      max_error.set_current_row(info, b, h, i);
      for (int64_t d = 0; d < actual.get_shape()[3]; ++d)
        max_error.record_element(d, values[d], is_empty_row && nan_when_empty ? NAN : expected[d],
                                 bound[d]);
    };
    compare_row(kOutInfo, output.out, exact);
    if (!output.weights.empty()) compare_row(kWeightsInfo, output.weights, weights);
    evidence_.count_evidence(classify_row(exact, b, h, i));
    // Libraries differ on whether lse includes the sink in a row with no visible key.
    if (output.lse.empty() || (is_empty_row && (problem.c.sinks || nan_when_empty))) return;
    constexpr double kEmptyLseValues[] = {-HUGE_VAL, HUGE_VAL, 0};
    const double lse = is_empty_row ? kEmptyLseValues[static_cast<int>(conventions_.empty_lse)]
                                    : *get_row_data(exact.lse, b, h, i);
    max_error.set_current_row(kLseInfo, b, h, i);
    max_error.record_element(0, *get_row_data(output.lse, b, h, i), lse * lse_unit,
                             *get_row_data(exact.lse_bound, b, h, i) * lse_unit);
  });
  margin_ = std::max(margin_,
                     max_error.require_within_bound(context, "but should be", FailureType::kValue));
}

void Comparison::compare_outputs(const Problem& problem, const Output& first,
                                 const Problem& second_problem, const Output& second,
                                 ComparisonMode mode, const RowMap& row_map,
                                 std::string_view context) {
  const bool is_bitwise = mode == ComparisonMode::kBitwise && !conventions_.unrepeatable;
  const uint32_t precision = first.precision | second.precision;
  if (!is_bitwise && (!exact_ || exact_precision_ != precision)) {
    exact_ = compute_worst_case_reference(problem, precision);
    exact_precision_ = precision;
  }
  if (!is_bitwise) tighten_bounds_for_pair(problem, first, second, row_map);
  const Reference* exact = exact_ && !is_bitwise ? &*exact_ : nullptr;
  const std::vector<OutputPair> pairs = pair_outputs(first, second, exact, conventions_);
  MaxErrorTracker max_error;
  for_each_row(second.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const std::optional<RowIndex> first_row = row_map(b, h, i);
    if (!first_row) return;
    const bool is_specified =
        is_empty_row_specified(problem, conventions_, first_row->b, first_row->i) &&
        is_empty_row_specified(second_problem, conventions_, b, i);
    if (!is_specified && problem.mask.count_visible(first_row->b, h, first_row->i) == 0) return;
    const auto get_first_row_data = [&](const Array& array) {
      return get_row_data(array, first_row->b, h, first_row->i);
    };
    for (const OutputPair& pair : pairs) {
      const double* first_values = get_first_row_data(*pair.first);
      const double* second_values = get_row_data(*pair.second, b, h, i);
      const double* bound = pair.bound ? get_first_row_data(*pair.bound) : nullptr;
      max_error.set_current_row(*pair.info, first_row->b, h, first_row->i);
      for (int64_t d = 0; d < pair.second->get_shape()[3]; ++d)
        max_error.record_element(d, second_values[d], first_values[d],
                                 bound ? pair.bound_scale * bound[d] : 0);
    }
    // A row that is NaN in both outputs is not counted as evidence.
    if (std::isnan(*get_first_row_data(first.out))) return;
    if (exact) {
      evidence_.count_evidence(classify_values(get_first_row_data(exact->out),
                                               get_first_row_data(exact->bound),
                                               second.out.get_shape()[3], 2));
    } else {
      const double* values = get_first_row_data(first.out);
      const bool is_zero = std::all_of(values, values + second.out.get_shape()[3],
                                       [](double value) { return value == 0; });
      evidence_.count_evidence(is_zero ? RowEvidence::kZero : RowEvidence::kInformative);
    }
  });
  margin_ =
      std::max(margin_, max_error.require_within_bound(context, "but was", FailureType::kChanged));
}

void Comparison::tighten_bounds_for_pair(const Problem& problem, const Output& first,
                                         const Output& second, const RowMap& row_map) {
  if (!exact_ || exact_->min_bound.empty()) return;
  Reference& exact = *exact_;
  std::set<std::tuple<int64_t, int64_t, int64_t>> rows;
  for_each_row(second.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const std::optional<RowIndex> row = row_map(b, h, i);
    if (row && needs_tightening(exact, row->b, h, row->i, get_row_data(second.out, b, h, i),
                                get_row_data(first.out, row->b, h, row->i), 2))
      rows.emplace(row->b, h, row->i);
  });
  if (rows.empty()) return;
  const auto is_selected = [&](int64_t b, int64_t h, int64_t i) {
    return rows.contains({b, h, i});
  };
  tighten_long_rows(problem, exact_precision_, is_selected, exact);
}

Verdict EvidenceCounts::get_verdict(double margin) const {
  const auto [informative_count, zero_count, vacuous_count] = counts_;
  if (informative_count + zero_count > 0 && informative_count >= vacuous_count)
    return {.margin = margin};
  return {.status = Status::kVacuous,
          .message = vacuous_count > 0 ? "the bound exceeds the values compared"
                                       : "the case has nothing to compare"};
}

}  // namespace attncheck
