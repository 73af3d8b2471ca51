#include "properties/user_calls/output_diagnosis.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>
#include <set>

#include "base/strings.h"
#include "oracles/user_tensors.h"
#include "properties/comparison.h"
#include "properties/diagnosis/backward_patterns.h"
#include "properties/diagnosis/bug_patterns.h"
#include "properties/gradient_comparison.h"
#include "properties/user_calls/inferred_weights.h"
#include "properties/user_calls/output_check.h"
#include "properties/user_calls/selection.h"
#include "spec/dtype.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr int64_t kExcerptQueries = 16;
// In scores. Each bug pattern costs a dense mask and a call of the oracle.
constexpr int64_t kMaxScoresWithAllHeads = 1 << 20;
constexpr int64_t kMaxExcerptScores = 1 << 22;
constexpr int64_t kMaxBackwardScores = 1 << 17;
// A pattern must divide the squared error by this. Otherwise any small change of the problem would
// explain an output that is just past its bound.
constexpr double kMinErrorReduction = 4;

struct OutputRow {
  int64_t b, h, i;

  Row get_row(const Array& array) const { return array.get_row(b, h, i); }
  auto operator<=>(const OutputRow&) const = default;
};

bool is_finite_row(const Row& values) {
  for (int64_t d = 0; d < values.size; ++d) {
    if (!std::isfinite(values[d])) return false;
  }
  return true;
}

// The rows are in ascending order.
std::vector<OutputRow> list_wrong_rows(const Problem& problem, const Output& output,
                                       const Reference& exact, const Conventions& conventions) {
  std::vector<OutputRow> rows;
  for_each_row(output.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Row actual = output.out.get_row(b, h, i), expected = exact.out.get_row(b, h, i),
              bound = exact.bound.get_row(b, h, i);
    const bool is_empty = exact.visible.get_row(b, h, i)[0] == 0;
    if (is_empty && !is_empty_row_specified(problem, conventions, b, i)) return;
    const bool expects_nan = is_empty && conventions.empty_rows == EmptyRows::kNan;
    for (int64_t d = 0; d < actual.size; ++d) {
      if (expects_nan ? std::isnan(actual[d])
                      : std::isfinite(actual[d]) && std::abs(actual[d] - expected[d]) <= bound[d])
        continue;
      return rows.push_back({b, h, i});
    }
  });
  return rows;
}

std::string describe_rows(const std::vector<OutputRow>& rows, const Case& c) {
  const auto format_range = [&](int64_t OutputRow::* axis, const char* singular,
                                const char* plural) {
    const auto [first, last] = std::ranges::minmax(rows, {}, axis);
    return first.*axis == last.*axis
               ? format_string("{} {}", singular, first.*axis)
               : format_string("{} {} to {}", plural, first.*axis, last.*axis);
  };
  return format_string("{} of {}, within {}, {}, {}", rows.size(),
                       format_count(c.batch * c.heads * c.q_len, "row"),
                       format_range(&OutputRow::b, "sequence", "sequences"),
                       format_range(&OutputRow::h, "head", "heads"),
                       format_range(&OutputRow::i, "query", "queries"));
}

// Returns the largest magnitude of the row's products with the keys, before the scale.
double compute_max_product(const Problem& problem, OutputRow row) {
  std::vector<double> query(problem.c.head_dim), key(problem.c.head_dim);
  row.get_row(problem.q).load(query.data());
  double largest = 0;
  for (const int64_t j : list_indices(problem.mask.sequences[row.b].keys)) {
    problem.k.get_row(row.b, row.h / problem.c.group, j).load(key.data());
    largest = std::max(largest,
                       std::abs(std::inner_product(query.begin(), query.end(), key.begin(), 0.0)));
  }
  return largest;
}

// Without the subtraction of the maximum, a row is wrong exactly if its sum of exponentials leaves
// the range of the type that holds it.
std::string find_exponential_cause(const Reference& exact, const std::vector<OutputRow>& wrong_rows,
                                   Dtype dtype) {
  // The weighted sum of V leaves the range a little before or after the sum of the weights does.
  constexpr double kOverflowSlack = 6;
  const DtypeInfo& info = get_dtype_info(dtype);
  const double max_lse = std::log(info.largest);
  const double min_normal_lse = std::log(4 / info.largest);
  const double min_lse = min_normal_lse + std::log(info.roundoff);
  bool is_consistent = true;
  for_each_row(exact.lse.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const double lse = exact.lse.get_row(b, h, i)[0], visible = exact.visible.get_row(b, h, i)[0];
    if (visible == 0) return;
    is_consistent &=
        std::ranges::binary_search(wrong_rows, OutputRow{b, h, i})
            ? lse > max_lse - kOverflowSlack || lse < min_normal_lse + std::log(visible)
            : lse < max_lse + std::log(visible) + 1 && lse > min_lse - 1;
  });
  if (!is_consistent) return "";
  const double lse = wrong_rows[0].get_row(exact.lse)[0];
  return format_string(
      "the row's maximum is not subtracted before exp(): scores of about {:.3g} {} {}", lse,
      lse > 0 ? "overflow" : "underflow", info.name);
}

bool has_non_finite_pad(const Problem& problem, OutputRow row) {
  return std::ranges::any_of(list_indices({0, problem.c.kv_len}), [&](int64_t j) {
    const OutputRow key{row.b, row.h / problem.c.group, j};
    return !is_finite_row(key.get_row(problem.k)) || !is_finite_row(key.get_row(problem.v));
  });
}

std::string find_non_finite_cause(const Problem& problem, const Output& output,
                                  const Reference& exact,
                                  const std::vector<OutputRow>& wrong_rows) {
  const auto found = std::ranges::find_if(
      wrong_rows, [&](OutputRow row) { return !is_finite_row(row.get_row(output.out)); });
  if (found == wrong_rows.end()) return "";
  const Case& c = problem.c;
  if (found->get_row(exact.visible)[0] == 0)
    return format_string(
        "query {} of sequence {} sees no key, and the kernel divides 0 by 0 where the spec gives "
        "zeros: correct the mask or the kernel",
        found->i, found->b);
  if (has_non_finite_pad(problem, *found))
    return "a pad slot of K or V is not finite, and the kernel multiplies it by a weight of 0 "
           "instead of skipping it";
  const double product = compute_max_product(problem, *found);
  const DtypeInfo& info = get_dtype_info(c.dtype);
  if (product > info.largest)
    return format_string("Q K^T is stored in {}, and a product of {:.3g} overflows it", info.name,
                         product);
  for (const Dtype dtype : {get_accumulator_dtype(c), c.dtype}) {
    if (std::string cause = find_exponential_cause(exact, wrong_rows, dtype); !cause.empty())
      return cause;
  }
  return "";
}

// The queries around the first wrong row, at their original positions.
struct Excerpt {
  Problem problem;
  Output output;
  OutputRow row;  // the wrong row, in the excerpt's indices
};

Excerpt make_excerpt(const Problem& problem, const Output& output, OutputRow row) {
  const Case& c = problem.c;
  Selection selection(c);
  // Some patterns read the first sequence's mask or lengths.
  selection.sequences = row.b == 0 ? Indices{0} : Indices{0, row.b};
  Span queries = make_centered_span(row.i, c.q_len, kExcerptQueries);
  bool is_bottom_right = problem.mask.rules.bottom_right;
  if (has_position_rule(c) || c.alibi) {
    Problem realigned{.c = c,
                      .mask = {.sequences = problem.mask.sequences, .rules = problem.mask.rules}};
    if (set_alignment(realigned, !is_bottom_right))
      is_bottom_right = 2 * row.i > c.q_len && c.q_len > 2 * kExcerptQueries;
    (is_bottom_right ? queries.end : queries.begin) = is_bottom_right ? c.q_len : 0;
  } else if (row.i < kExcerptQueries) {
    queries.begin = 0;
  }
  selection.queries = list_indices(queries);
  OutputRow excerpt_row{std::ssize(selection.sequences) - 1, row.h, row.i - queries.begin};
  if (std::ssize(selection.sequences) * c.heads * queries.size() * c.kv_len >
      kMaxScoresWithAllHeads) {
    selection.sequences = {row.b};
    selection.kv_heads = {row.h / c.group};
    selection.group_members = {row.h % c.group};
    excerpt_row.b = excerpt_row.h = 0;
  }
  Excerpt excerpt{select_problem(problem, selection), select_output(output, c, selection),
                  excerpt_row};
  excerpt.problem.mask.rules.bottom_right = is_bottom_right;
  return excerpt;
}

// Patterns with a parameter. They would match by chance on a generated case, which is much smaller.
std::vector<BugPattern> list_large_problem_patterns(int64_t kv_len) {
  std::set<int64_t> first_dropped_keys;
  for (int64_t size = 16; size < kv_len; size *= 2) {
    first_dropped_keys.insert(size);
    if (size <= 512) first_dropped_keys.insert((kv_len - 1) / size * size);
  }
  std::vector<BugPattern> patterns;
  patterns.reserve(first_dropped_keys.size() + 2);
  for (const int64_t first : first_dropped_keys) {
    patterns.push_back(
        {format_string("the keys from {} on are dropped: the loop over key tiles ends early",
                       first),
         [first](Problem& p) {
           p.mask.holes.resize(p.c.batch * p.c.kv_len);
           for (int64_t b = 0; b < p.c.batch; ++b)
             std::fill_n(p.mask.holes.begin() + b * p.c.kv_len + first, p.c.kv_len - first, 1);
         }});
  }
  patterns.push_back({"the softmax uses exp2(), and the scale lacks its factor of log2(e)",
                      [](Problem& p) { p.c.scale *= std::numbers::ln2; }});
  patterns.push_back({"the scale has a factor of log2(e), but the softmax uses exp()",
                      [](Problem& p) { p.c.scale *= std::numbers::log2e; }});
  return patterns;
}

double compute_squared_error(const Array& actual, const Array& expected, OutputRow row) {
  double sum = 0;
  for (int64_t d = 0; d < actual.get_shape()[3]; ++d)
    sum += std::pow(row.get_row(actual)[d] - row.get_row(expected)[d], 2);
  return sum;
}

// Returns the first pattern under which the excerpt passes.
std::optional<BugPattern> find_matching_pattern(const Excerpt& excerpt,
                                                const Conventions& conventions) {
  const auto& [problem, output, row] = excerpt;
  const Case& c = problem.c;
  if (c.batch * c.heads * c.q_len * c.kv_len > kMaxExcerptScores ||
      !is_finite_row(row.get_row(output.out)))
    return std::nullopt;
  const double error =
      compute_squared_error(output.out, compute_worst_case_reference(problem).out, row);
  std::vector<BugPattern> patterns = list_bug_patterns();
  std::ranges::move(list_large_problem_patterns(c.kv_len), std::back_inserter(patterns));
  for (const BugPattern& pattern : patterns) {
    Problem buggy = problem;
    pattern.inject_bug(buggy);
    if (!find_non_finite_input(buggy).empty()) continue;
    const Reference exact = compute_worst_case_reference(buggy, output.precision);
    const bool is_closer =
        kMinErrorReduction * compute_squared_error(output.out, exact.out, row) <= error;
    if ((is_closer || pattern.cause == kFloat32ArithmeticCause) &&
        list_wrong_rows(buggy, output, exact, conventions).empty())
      return pattern;
  }
  return std::nullopt;
}

// Matches the backward pass's bug patterns on the first key head that has a wrong gradient.
std::string find_gradient_cause(const Problem& problem, const Output& output,
                                const Conventions& conventions) {
  const Case& c = problem.c;
  if (!c.backward || c.grads == Gradients::kNone ||
      c.group * c.q_len * c.kv_len > kMaxBackwardScores)
    return "";
  Selection selection(c);
  for (int64_t index = 0; index < c.batch * c.kv_heads(); ++index) {
    selection.sequences = {index / c.kv_heads()};
    selection.kv_heads = {index % c.kv_heads()};
    IncorrectStep step{select_problem(problem, selection), select_output(output, c, selection)};
    // These are sums over all heads or sequences.
    step.problem.c.dmask = step.problem.c.dsinks = false;
    step.exact = compute_gradient_reference(step.problem, step.output.out, output.precision);
    step.incorrect_gradients = GradientComparison(conventions)
                                   .find_incorrect_gradients(step.problem, step.output, step.exact);
    if (step.incorrect_gradients != 0) return find_backward_pattern({step});
  }
  return "";
}

}  // namespace

Diagnosis diagnose_output(const Problem& problem, const Output& output,
                          const Conventions& conventions) {
  const Reference exact = compute_reference_for_output(problem, output);
  const std::vector<OutputRow> wrong_rows = list_wrong_rows(problem, output, exact, conventions);
  if (wrong_rows.empty()) return {.cause = find_gradient_cause(problem, output, conventions)};
  Diagnosis diagnosis{.cause = find_non_finite_cause(problem, output, exact, wrong_rows),
                      .picture = describe_rows(wrong_rows, problem.c)};
  const OutputRow first = wrong_rows[0];
  if (diagnosis.cause.empty()) {
    const Excerpt excerpt = make_excerpt(problem, output, first);
    const auto [b, h, i] = excerpt.row;
    if (const std::optional<BugPattern> pattern = find_matching_pattern(excerpt, conventions)) {
      Problem buggy = excerpt.problem;
      pattern->inject_bug(buggy);
      diagnosis.cause = pattern->cause;
      diagnosis.weights = compare_problem_weights(excerpt.problem, buggy, b, h, i);
    } else {
      diagnosis.weights = fit_one_wrong_weight(excerpt.problem, excerpt.output, b, h, i);
    }
    diagnosis.weights.sequence = first.b;
    diagnosis.weights.head = first.h;
    diagnosis.weights.first_query += first.i - i;
  }
  // A convention for rows may apply beside a cause. A precision class would only hide one.
  const bool has_empty_row = first.get_row(exact.visible)[0] == 0;
  if (diagnosis.cause.empty() || has_empty_row)
    diagnosis.declaration = find_passing_declarations(problem, output, conventions);
  if (diagnosis.cause.empty() &&
      parse_declarations(diagnosis.declaration).precision > conventions.precision)
    diagnosis.cause = "the kernel works in a lower precision class than it declares";
  return diagnosis;
}

std::string describe_empty_rows(const Problem& problem) {
  const Mask& mask = problem.mask;
  std::vector<OutputRow> rows;
  const bool has_head_axis = !mask.dense.empty() && mask.dense.get_shape()[1] > 1;
  for_each_row({problem.c.batch, 1, problem.c.q_len}, [&](int64_t b, int64_t, int64_t i) {
    bool is_empty = false;
    for (int64_t h = 0; h < problem.c.heads && mask.sequences[b].queries.contains(i); ++h) {
      if (h == 0 || has_head_axis) is_empty = mask.count_visible(b, h, i) == 0;
      if (is_empty) rows.push_back({b, h, i});
    }
  });
  return rows.empty() ? "" : "some rows see no key: " + describe_rows(rows, problem.c);
}

}  // namespace attncheck
