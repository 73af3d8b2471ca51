// dout is kept in some rows only. The keys that those rows do not see must get gradients of exactly
// zero, and what those keys hold must change no bit of any gradient.
#include "base/hash.h"
#include "base/strings.h"
#include "properties/gradient_comparison.h"
#include "properties/property.h"
#include "spec/dtype.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

enum class RowSelection : uint8_t { kAll, kPrefix, kOneRow, kSuffix };

RowFilter select_rows(const Case& c, RowSelection selection) {
  return [&c, selection](int64_t b, int64_t h, int64_t i) {
    const uint64_t bits = compute_hash(c.seed, Stream::kProperty, b, h / c.group);
    const auto boundary = static_cast<int64_t>((bits >> 32) % c.q_len);
    switch (selection) {
      case RowSelection::kAll:
        return true;
      case RowSelection::kPrefix:
        return i <= boundary;
      case RowSelection::kSuffix:
        return i >= boundary;
      case RowSelection::kOneRow:
        break;
    }
    return i == boundary && h % c.group == static_cast<int64_t>(bits % c.group);
  };
}

void clear_unselected_rows(Problem& problem, const RowFilter& is_selected) {
  for_each_row(problem.dout.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (is_selected(b, h, i)) return;
    fill_row(problem.dout.get_row(b, h, i), 0);
    if (!problem.dlse.empty()) fill_row(problem.dlse.get_row(b, h, i), 0);
  });
}

// Returns a filter on [b, kv_head, j] for the keys that no selected row sees.
RowFilter find_unseen_keys(const Problem& problem, const RowFilter& is_selected) {
  const Case& c = problem.c;
  std::vector<bool> is_seen(c.batch * c.kv_heads() * c.kv_len);
  std::vector<double> bias(c.kv_len);
  for_each_row(problem.dout.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (!is_selected(b, h, i)) return;
    const Span keys = problem.mask.get_key_range(b, i);
    problem.mask.write_bias(b, h, i, keys, bias.data());
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      if (bias[j - keys.begin] != kHidden)
        is_seen[(b * c.kv_heads() + h / c.group) * c.kv_len + j] = true;
    }
  });
  return [&c, is_seen = std::move(is_seen)](int64_t b, int64_t kv_head, int64_t j) {
    return !is_seen[(b * c.kv_heads() + kv_head) * c.kv_len + j];
  };
}

class LeakChecker {
 public:
  LeakChecker(const Problem& problem, Backend& backend)
      : problem_(problem),
        backend_(backend),
        comparison_(backend.get_conventions()),
        baseline_(backend.run_problem(problem)),
        exact_(comparison_.compare_with_oracle(problem, baseline_)) {}

  // Fills the rows of `member` that `is_poisoned_row` selects with NaN, or by `poisoner`.
  void check_poisoned_rows(Array Problem::* member, Stream stream, const Poisoner* poisoner,
                           const RowFilter& is_poisoned_row, std::string_view description) {
    Problem poisoned = problem_;
    const Array& array = poisoned.*member;
    bool has_poisoned_row = false;
    for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      if (!is_poisoned_row(b, h, i)) return;
      has_poisoned_row = true;
      if (!poisoner) return fill_row(array.get_row(b, h, i), NAN);
      poisoner->poison_row(stream, array, b, h, i);
    });
    if (!has_poisoned_row) return;
    const bool is_coupled = stream != Stream::kV && backend_.get_conventions().key_coupling;
    comparison_.compare_gradients(
        poisoned, baseline_, backend_.run_problem(poisoned), exact_,
        is_coupled ? ComparisonMode::kWithinBounds : ComparisonMode::kBitwise,
        format_string("with {} in {}", poisoner ? "other numbers" : "NaN", description));
  }

  uint32_t get_precision() const { return baseline_.precision; }
  Verdict get_verdict() const { return comparison_.get_verdict(); }

 private:
  const Problem& problem_;
  Backend& backend_;
  GradientComparison comparison_;
  Output baseline_;
  GradientReference exact_;
};

Verdict check_gradients_no_leak(const Case& c, Backend& backend) {
  const bool hides_only_pads = !has_position_rule(c) && c.doc_len == 0 && c.dense == Dense::kNone &&
                               c.sparse == Sparse::kNone;
  const auto selection =
      hides_only_pads ? RowSelection::kAll : static_cast<RowSelection>(c.seed % 4);
  Problem problem = backend.build_problem(c);
  clear_unselected_rows(problem, select_rows(c, selection));
  const RowFilter is_unseen_key = find_unseen_keys(problem, select_rows(c, selection));
  LeakChecker checker(problem, backend);

  Case moderate_case = c;
  moderate_case.poison = Poison::kModerate;
  const Poisoner poisoner(c), moderate_poisoner(moderate_case);
  // In these classes dP may be stored in float16, and 0 * inf is NaN.
  const bool may_overflow =
      has_f16_tensor(c) &&
      (checker.get_precision() & (ATTNCHECK_ROUNDED_DP | ATTNCHECK_ROUNDED_SCORES));
  checker.check_poisoned_rows(&Problem::v, Stream::kV,
                              may_overflow ? &moderate_poisoner : &poisoner, is_unseen_key,
                              "the V of keys that no row with a gradient sees");
  // The other rows see these keys, and a weight that is recomputed from a huge score can overflow.
  if (selection != RowSelection::kAll) {
    checker.check_poisoned_rows(&Problem::k, Stream::kK, &moderate_poisoner, is_unseen_key,
                                "the K of keys that no row with a gradient sees");
  }
  checker.check_poisoned_rows(&Problem::k, Stream::kK, &poisoner,
                              find_unseen_keys(problem, select_rows(c, RowSelection::kAll)),
                              "the K of keys that no row sees");
  checker.check_poisoned_rows(
      &Problem::q, Stream::kQ, &poisoner,
      [&](int64_t b, int64_t h, int64_t i) { return problem.mask.count_visible(b, h, i) == 0; },
      "the Q of rows that see no key");
  if (has_materialized_padding(c) || backend.get_conventions().nan_in_cache_leaks)
    return checker.get_verdict();
  const auto is_past_end = [&](int64_t b, int64_t, int64_t j) {
    return j >= problem.mask.sequences[b].keys.end;
  };
  checker.check_poisoned_rows(&Problem::v, Stream::kV, nullptr, is_past_end,
                              "the V of slots past the key length");
  checker.check_poisoned_rows(&Problem::k, Stream::kK, nullptr, is_past_end,
                              "the K of slots past the key length");
  return checker.get_verdict();
}

}  // namespace

extern const Property kGradientsNoLeak = {
    .name = "gradients-no-leak",
    .claim = "pads, future keys and hidden keys get no gradient, and change no bit of one",
    .domain =
        "padded=1|causal=1|window_left>=0|window_right>=0|chunk>0|doc_len>0|dense!=none "
        "kv_len>1 shared=none dout=dense,sparse scores<very_low",
    .check_case = check_gradients_no_leak,
    .case_count = 400,
    .calls_per_case = 9,
    .call_mode = kBackwardMode};

}  // namespace attncheck
