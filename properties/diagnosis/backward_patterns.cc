#include "properties/diagnosis/backward_patterns.h"

#include <algorithm>
#include <functional>
#include <numbers>
#include <numeric>

#include "base/strings.h"
#include "oracles/oracle.h"
#include "properties/diagnosis/bug_patterns.h"
#include "spec/tensor_table.h"

namespace attncheck {
namespace {

// The bound belongs to the correct gradient. A wrong one may have larger terms, and errors.
constexpr double kToleranceRoundoffs = 32;

// How a backward pass departs from the spec. The default is a correct one.
struct BackwardBug {
  std::function<void(Problem&)> change_scores;  // applied when the weights are recomputed
  bool renormalizes = false;  // it repeats the forward pass instead of using the saved results
  double lse_factor = 1;      // multiplies the saved lse
  double delta_factor = 1;
  double dlse_factor = 1;
  bool omits_softcap_slope = false;
  bool omits_dropout_from_dp = false;
  bool omits_dropout_from_dv = false;
  // Which query heads reach dk and dv, and which key head they reach. -1 is none.
  int64_t (*get_key_head)(const Case&, int64_t h) = [](const Case& c, int64_t h) {
    return h / c.group;
  };
  double (*get_factor)(const Case&) = [](const Case&) { return 1.0; };  // of a whole gradient
};

struct BackwardPattern {
  std::string cause;
  BackwardBug bug;
};

std::vector<double> load_row(const Array& array, int64_t b, int64_t h, int64_t i) {
  std::vector<double> values(array.get_shape()[3]);
  array.get_row(b, h, i).load(values.data());
  return values;
}

double compute_dot(const std::vector<double>& a, const double* b) {
  return std::inner_product(a.begin(), a.end(), b, 0.0);
}

// Does nothing if the case does not ask for `gradient`.
void add_to_row(const Array& gradient, int64_t b, int64_t h, int64_t i,
                const std::vector<double>& values, double factor) {
  if (gradient.empty() || h < 0) return;
  for (size_t d = 0; d < values.size(); ++d)
    get_row_data(gradient, b, h, i)[d] += factor * values[d];
}

// The gradients that a backward pass with `bug` computes. The cases are small, so this is dense.
Output simulate_backward_pass(const IncorrectStep& step, const BackwardBug& bug) {
  const Problem& problem = step.problem;
  const Case& c = problem.c;
  Problem changed = problem;
  if (bug.change_scores) bug.change_scores(changed);
  const Reference forward = compute_worst_case_reference(bug.renormalizes ? changed : problem);
  changed.keep = {};
  const Reference weights = compute_reference_weights(changed);
  Output result;
  for (const TensorInfo& info : kTensorTable) {
    if (info.role == TensorRole::kInputGradient && has_tensor(c, info))
      result.*info.result = Array(ATTNCHECK_F64, get_logical_shape(c, info));
  }
  const double factor = bug.get_factor(c);
  for_each_row(problem.dout.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (*get_row_data(forward.visible, b, h, i) == 0) return;
    const std::vector<double> q = load_row(problem.q, b, h, i);
    const std::vector<double> dout = load_row(problem.dout, b, h, i);
    const double lse = bug.lse_factor * *get_row_data(forward.lse, b, h, i);
    const double delta = bug.delta_factor * compute_dot(dout, get_row_data(forward.out, b, h, i)) -
                         (c.dlse ? bug.dlse_factor * problem.dlse.get_row(b, h, i)[0] : 0);
    const double row_sum = std::exp(*get_row_data(weights.lse, b, h, i) - lse);
    for (int64_t j = 0; j < c.kv_len; ++j) {
      const double weight = get_row_data(weights.out, b, h, i)[j] * row_sum;
      if (weight == 0) continue;
      const std::vector<double> k = load_row(changed.k, b, h / changed.c.group, j);
      const double keep =
          problem.keep.empty() ? 1 : problem.keep.get_row(b, h, i)[j] * problem.keep_scale;
      const double dp = compute_dot(load_row(changed.v, b, h / changed.c.group, j), dout.data());
      const double ds = factor * weight * (dp * (bug.omits_dropout_from_dp ? 1 : keep) - delta);
      const bool has_slope = changed.c.softcap > 0 && !bug.omits_softcap_slope;
      const double tanh = has_slope ? std::tanh(c.scale * compute_dot(q, k.data()) / c.softcap) : 0;
      const double d_dot = ds * (1 - tanh * tanh) * c.scale;
      add_to_row(result.dq, b, h, i, k, d_dot);
      add_to_row(result.dk, b, bug.get_key_head(c, h), j, q, d_dot);
      add_to_row(result.dv, b, bug.get_key_head(c, h), j, dout,
                 factor * weight * (bug.omits_dropout_from_dv ? 1 : keep));
      if (c.dmask)
        get_row_data(result.dmask, b, h, i)[result.dmask.get_shape()[3] == 1 ? 0 : j] += ds;
    }
    if (c.dsinks)
      *get_row_data(result.dsinks, 0, h, 0) -= factor * std::exp(problem.sinks[h] - lse) * delta;
  });
  return result;
}

bool matches_simulation(const IncorrectStep& step, const TensorInfo& info,
                        const Output& simulated) {
  const auto get_elements = [&](const Output& output) {
    const Array& array = output.*info.result;
    return std::span(get_row_data(array, 0, 0, 0), array.get_bytes().size() / sizeof(double));
  };
  const std::span<const double> actual = get_elements(step.output),
                                expected = get_elements(simulated),
                                bound = get_elements(step.exact.bound);
  double magnitude = 0;
  for (const double value : expected) magnitude = std::max(magnitude, std::abs(value));
  const Case& c = step.problem.c;
  const double roundoff =
      std::max({get_dtype_info(c.dtype).roundoff, get_dtype_info(c.out_dtype).roundoff,
                get_dtype_info(get_tensor_dtype(c, info)).roundoff});
  const double tolerance =
      std::min(0.04, kToleranceRoundoffs * roundoff * (c.head_dim + c.v_dim)) * magnitude;
  const std::span<const double> correct = get_elements(step.exact.value);
  double squared_residual = 0, squared_error = 0;
  for (size_t n = 0; n < actual.size(); ++n) {
    if (std::isinf(bound[n])) continue;
    if (!(std::abs(actual[n] - expected[n]) <= bound[n] + tolerance)) return false;
    squared_residual += std::pow(actual[n] - expected[n], 2);
    squared_error += std::pow(actual[n] - correct[n], 2);
  }
  // A small error is within the tolerance even of a bug that has no effect on this case.
  return std::isfinite(magnitude) && squared_residual < squared_error / 4;
}

// The patterns that affect the weights follow those that affect the formulas.
std::vector<BackwardPattern> make_backward_patterns() {
  using C = const Case&;
  using std::numbers::ln2, std::numbers::log2e;
  // clang-format off
  std::vector<BackwardPattern> patterns = {
      {"the gradient is zero", {.get_factor = [](C) { return 0.0; }}},
      {"the gradient has the wrong sign", {.get_factor = [](C) { return -1.0; }}},
      {"the gradient is not multiplied by the scale", {.get_factor = [](C c) { return 1 / c.scale; }}},
      {"the gradient is multiplied by the scale once too often", {.get_factor = [](C c) { return c.scale; }}},
      {"the gradient is multiplied by 1/sqrt(head_dim), not by the scale", {.get_factor = [](C c) { return 1 / std::sqrt(c.head_dim) / c.scale; }}},
      {"the gradient keeps the factor log2(e) that was folded into the scale", {.get_factor = [](C) { return log2e; }}},
      {"the gradient has an extra factor of ln 2", {.get_factor = [](C) { return ln2; }}},
      {"the gradient is doubled", {.get_factor = [](C) { return 2.0; }}},
      {"the query heads of a group are averaged, not summed", {.get_factor = [](C c) { return 1.0 / c.group; }}},
      {"the gradient is not divided by 1 - dropout", {.get_factor = [](C c) { return 1 - c.dropout; }}},
      {"only the first query head of a group is used", {.get_key_head = [](C c, int64_t h) { return h % c.group == 0 ? h / c.group : -1; }}},
      {"only the last query head of a group is used: the heads overwrite each other", {.get_key_head = [](C c, int64_t h) { return (h + 1) % c.group == 0 ? h / c.group : -1; }}},
      {"query head h is summed into key head h % kv_heads, not h / group", {.get_key_head = [](C c, int64_t h) { return h % c.kv_heads(); }}},
      {"delta, the row sum of dout * out, is not subtracted from dP", {.delta_factor = 0}},
      {"delta, the row sum of dout * out, is added to dP instead of subtracted", {.delta_factor = -1}},
      {"the gradient of the log-sum-exp is ignored", {.dlse_factor = 0}},
      {"the gradient of the log-sum-exp has the wrong sign", {.dlse_factor = -1}},
      {"the softcap's derivative, 1 - tanh^2, is missing", {.omits_softcap_slope = true}},
      {"the saved log-sum-exp is in base 2, but is used as a natural log", {.lse_factor = log2e}},
      {"the saved log-sum-exp is a natural log, but is used in base 2", {.lse_factor = ln2}},
      {"dropout is not applied to dP", {.omits_dropout_from_dp = true}},
      {"dropout is not applied to the weights", {.omits_dropout_from_dv = true}},
      {"dropout is ignored", {.omits_dropout_from_dp = true, .omits_dropout_from_dv = true}},
  };
  // clang-format on
  for (const BugPattern& pattern : list_bug_patterns()) {
    if (pattern.cause == kFloat32ArithmeticCause) continue;
    for (const bool renormalizes : {false, true})
      patterns.push_back({pattern.cause, {pattern.inject_bug, renormalizes}});
  }
  return patterns;
}

}  // namespace

std::string find_backward_pattern(const std::vector<IncorrectStep>& steps) {
  static const std::vector<BackwardPattern> patterns = make_backward_patterns();
  std::vector<const TensorInfo*> incorrect_tensors;
  std::vector<std::string> names;
  for (const TensorInfo& info : kTensorTable) {
    const auto is_incorrect = [&](const IncorrectStep& step) {
      return (step.incorrect_gradients & info.gradient_bit) != 0;
    };
    if (std::ranges::none_of(steps, is_incorrect)) continue;
    incorrect_tensors.push_back(&info);
    names.emplace_back(info.name);
  }
  for (const BackwardPattern& pattern : patterns) {
    const bool is_match = std::ranges::all_of(steps, [&](const IncorrectStep& step) {
      const Output simulated = simulate_backward_pass(step, pattern.bug);
      return std::ranges::all_of(incorrect_tensors, [&](const TensorInfo* info) {
        return !(step.incorrect_gradients & info->gradient_bit) ||
               matches_simulation(step, *info, simulated);
      });
    });
    if (is_match)
      return format_string("in the backward pass ({}), {}", join_strings(names, ", "),
                           pattern.cause);
  }
  return "";
}

}  // namespace attncheck
