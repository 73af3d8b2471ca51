#include "properties/diagnosis/experiments.h"

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "properties/comparison.h"
#include "spec/dtype.h"
#include "spec/solver.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr double kMaxExperimentCostNs = 1e8;

// Returns nullopt if the backend does not support the call, refuses it or raises an error.
std::optional<Output> run_experiment(const Problem& problem, Backend& backend) {
  if (!backend.is_supported(problem.c) || estimate_cost_ns(problem.c) > kMaxExperimentCostNs)
    return std::nullopt;
  try {
    return backend.run_problem(problem);
  } catch (const PropertyAbort&) {
    return std::nullopt;
  }
}

Status check_experiment(const Problem& problem, Backend& backend) {
  const std::optional<Output> output = run_experiment(problem, backend);
  return output ? check_against_oracle(problem, *output, backend.get_conventions())
                : Status::kSkipped;
}

Array scale_array(const Array& array, uint32_t dtype, double factor) {
  Array scaled(dtype, array.get_shape());
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    for (int64_t d = 0; d < array.get_shape()[3]; ++d)
      scaled.get_row(b, h, i).set(d, factor * array.get_row(b, h, i)[d]);
  });
  return scaled;
}

using Index = std::array<int64_t, 3>;  // batch, head and position

// Returns the index of the row that a kernel reads in place of row `index`, in a tensor of `shape`.
using IndexMap = Index (*)(const Index& index, const Shape& shape);

Index keep_index(const Index& index, const Shape&) { return index; }
Index swap_heads_and_positions(const Index& index, const Shape&) {
  return {index[0], index[2], index[1]};
}
Index swap_batch_and_positions(const Index& index, const Shape&) {
  return {index[2], index[1], index[0]};
}
// Memory that holds [heads, length] is addressed as [length, heads].
Index address_heads_innermost(const Index& index, const Shape& shape) {
  const int64_t offset = index[2] * shape[1] + index[1];
  return {index[0], offset / shape[2], offset % shape[2]};
}
Index address_positions_innermost(const Index& index, const Shape& shape) {
  const int64_t offset = index[1] * shape[2] + index[2];
  return {index[0], offset % shape[1], offset / shape[1]};
}

struct LayoutMistake {
  const char* cause;
  IndexMap map_input;
  IndexMap map_output;
  Index axes = {0, 1, 2};  // the axes that the kernel takes for batch, heads and length
};

constexpr const char* kAddressingCause =
    "memory is addressed with the head and length axes swapped, as by a reshape in place of a "
    "transpose";
constexpr const char* kOutputAddressingCause =
    "the output is stored with the head and length axes swapped, as by a reshape in place of a "
    "transpose";
constexpr LayoutMistake kLayoutMistakes[] = {
    {"the kernel reads [batch, length, heads, dim] for [batch, heads, length, dim], or the reverse",
     swap_heads_and_positions,
     swap_heads_and_positions,
     {0, 2, 1}},
    {"the kernel takes the batch axis for the length, as in [length, batch, heads, dim]",
     swap_batch_and_positions,
     swap_batch_and_positions,
     {2, 1, 0}},
    {kAddressingCause, address_heads_innermost, address_heads_innermost},
    {kAddressingCause, address_positions_innermost, address_positions_innermost},
    {kOutputAddressingCause, keep_index, address_heads_innermost},
    {kOutputAddressingCause, keep_index, address_positions_innermost}};

Array gather_rows(const Array& source, const Index& axes, IndexMap map_index) {
  const Shape& shape = source.get_shape();
  Array gathered(source.get_dtype(), {shape[axes[0]], shape[axes[1]], shape[axes[2]], shape[3]});
  for_each_row(gathered.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Index index = map_index({b, h, i}, shape);
    copy_row(source.get_row(index[0], index[1], index[2]), gathered.get_row(b, h, i));
  });
  return gathered;
}

// Returns an unmasked case whose shapes remain consistent when its axes are swapped.
std::optional<Case> make_layout_probe(const Case& c, const Backend& backend) {
  Case probe{.batch = 2, .heads = 3, .q_len = 5, .kv_len = 5, .variant = c.variant};
  get_field("head_dim").set_value(probe, 8);
  probe.q_layout = c.q_layout;
  probe.k_layout = c.k_layout;
  probe.v_layout = c.v_layout;
  probe.out_layout = c.out_layout;
  const Constraint space =
      backend.capabilities.supported + backend.allowed +
      Constraint(
          "heads>1 kv_len>1 q_len=kv_len group=1 padded=0 spelling=flags alibi=0 sinks=0 "
          "quantized=0 latent=none sparse=none rotary=none");
  Rng rng(0);
  if (!repair_case(probe, space, rng, {.prefer_simplest = true})) return std::nullopt;
  return probe;
}

bool has_layout_mistake(const LayoutMistake& mistake, const Problem& problem, const Output& output,
                        const Backend& backend) {
  Case c = problem.c;
  const Shape& shape = problem.q.get_shape();
  c.batch = shape[mistake.axes[0]];
  c.heads = shape[mistake.axes[1]];
  c.q_len = c.kv_len = shape[mistake.axes[2]];
  Problem misread = backend.build_problem(c);
  for (Array Problem::* tensor : {&Problem::q, &Problem::k, &Problem::v})
    misread.*tensor = gather_rows(problem.*tensor, mistake.axes, mistake.map_input);
  const Output misplaced{.out = gather_rows(output.out, mistake.axes, mistake.map_output),
                         .precision = output.precision};
  return check_against_oracle(misread, misplaced, backend.get_conventions()) == Status::kPassed;
}

// Makes the scores of every row peak at the first key, at the last key, or at both.
Problem make_peaked_problem(Problem problem, bool peaks_first, bool peaks_last) {
  constexpr double kPeakScore = 3;
  for_each_row(problem.q.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    fill_row(problem.q.get_row(b, h, i), 0);
    problem.q.get_row(b, h, i).set(0, 1);
  });
  for_each_row(problem.k.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    const double score = std::max(peaks_first ? kPeakScore / (j + 1) : 0,
                                  peaks_last ? kPeakScore / (problem.c.kv_len - j) : 0);
    problem.k.get_row(b, h, j).set(0, score / problem.c.scale);
  });
  return problem;
}

// With V = 1, each output is the sum of its row's weights.
std::string describe_missing_rescale(Problem problem, Backend& backend) {
  for_each_row(problem.v.get_shape(),
               [&](int64_t b, int64_t h, int64_t j) { fill_row(problem.v.get_row(b, h, j), 1); });
  const std::optional<Output> output = run_experiment(problem, backend);
  if (!output || !is_finite(output->out)) return "";
  if (check_against_oracle(problem, *output, backend.get_conventions()) != Status::kFailed)
    return "neither the running sum nor the accumulator is rescaled";
  double deviation = 0;
  for_each_row(output->out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (problem.mask.count_visible(b, h, i) > 0) deviation += output->out.get_row(b, h, i)[0] - 1;
  });
  return deviation < 0 ? "the running sum is not rescaled" : "the accumulator is not rescaled";
}

}  // namespace

Status check_against_oracle(const Problem& problem, const Output& output,
                            const Conventions& conventions) {
  try {
    Comparison comparison(conventions);
    comparison.compare_with_oracle(problem, output);
    return comparison.get_verdict().status;
  } catch (const PropertyAbort&) {
    return Status::kFailed;
  }
}

bool is_finite(const Array& array) {
  bool finite = true;
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    for (int64_t d = 0; d < array.get_shape()[3]; ++d)
      finite = finite && std::isfinite(array.get_row(b, h, i)[d]);
  });
  return finite;
}

std::string find_layout_cause(const Case& c, Backend& backend) {
  const std::optional<Case> probe = make_layout_probe(c, backend);
  if (!probe) return "";
  const Problem problem = backend.build_problem(*probe);
  const std::optional<Output> output = run_experiment(problem, backend);
  if (!output ||
      check_against_oracle(problem, *output, backend.get_conventions()) != Status::kFailed)
    return "";
  for (const LayoutMistake& mistake : kLayoutMistakes) {
    if (has_layout_mistake(mistake, problem, *output, backend))
      return format_string("the layout: {}", mistake.cause);
  }
  return "";
}

std::string find_overflow_cause(const Problem& problem, Backend& backend) {
  constexpr double kReduction = 256;
  if (problem.c.dtype != Dtype::kF16 || !is_finite(problem.q) || !is_finite(problem.k) ||
      !is_finite(problem.v))
    return "";
  const std::optional<Output> output = run_experiment(problem, backend);
  if (!output || is_finite(output->out)) return "";
  const auto is_correct = [&](const Problem& changed) {
    const Status status = check_experiment(changed, backend);
    return status == Status::kPassed || status == Status::kVacuous;
  };
  Problem small_values = problem;
  small_values.v = scale_array(problem.v, problem.v.get_dtype(), 1 / kReduction);
  if (is_correct(small_values))
    return "a float16 overflow in the weighted sum of V: the same call passes with a smaller V";
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBf16}) {
    Problem widened = problem;
    Case& c = widened.c;
    if (c.mask_dtype == c.dtype) c.mask_dtype = dtype;
    c.dtype = c.k_dtype = c.v_dtype = c.out_dtype = dtype;
    for (Array* tensor : {&widened.q, &widened.k, &widened.v})
      *tensor = scale_array(*tensor, get_dtype_info(dtype).code, 1);
    if (is_correct(widened))
      return "a float16 overflow: the same values pass in a dtype with a wider range";
  }
  Problem small_products = problem;
  small_products.q = scale_array(problem.q, problem.q.get_dtype(), 1 / kReduction);
  small_products.c.scale *= kReduction;
  return is_correct(small_products) ? "a float16 overflow in Q K^T: the same scores pass with a "
                                      "smaller Q and a larger scale"
                                    : "";
}

// Such a kernel is correct exactly if the first tile that it visits has the row's maximum.
std::string find_rescaling_cause(const Case& c, Backend& backend) {
  if (c.kv_len < 2 || c.scale <= 0) return "";
  Case ordinary = c;
  ordinary.scores = Scores::kNormal;
  ordinary.values = Values::kNormal;
  const Problem problem = backend.build_problem(ordinary);
  if (check_experiment(make_peaked_problem(problem, true, true), backend) != Status::kPassed)
    return "";
  const Problem rising = make_peaked_problem(problem, false, true);
  const Problem falling = make_peaked_problem(problem, true, false);
  const Status rising_status = check_experiment(rising, backend);
  const Status falling_status = check_experiment(falling, backend);
  if (std::minmax({rising_status, falling_status}) != std::pair(Status::kPassed, Status::kFailed))
    return "";
  const std::string cause =
      describe_missing_rescale(rising_status == Status::kFailed ? rising : falling, backend);
  return cause.empty() ? "" : cause + " when a later tile raises the row's maximum";
}

}  // namespace attncheck
