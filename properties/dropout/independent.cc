// Tests that dropout's decisions are independent and have the stated probability. Each test counts
// events that are independent for a correct kernel, so Chernoff's bound limits its false alarms.
#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "properties/dropout/mask_readout.h"
#include "properties/dropout/repeated_runs.h"
#include "properties/property.h"

namespace attncheck {
namespace {

// A test of a correct kernel fails with probability below 2 exp(-40), or 1e-17.
constexpr double kMaxSurprise = 40;
constexpr const char* kAxisNames[] = {"sequence", "head", "query", "key"};
constexpr const char* kAxisPlurals[] = {"sequences", "heads", "queries", "keys"};

struct EventCount {
  double trials = 0;
  double events = 0;

  void count_trial(bool is_event) {
    ++trials;
    events += is_event ? 1 : 0;
  }
  double get_percentage() const { return 100 * events / trials; }
};

// The probabilities that a correct kernel's events may have.
struct RateRange {
  double low;
  double high;

  // Returns minus the log of Chernoff's bound on a count this far outside the range.
  double compute_surprise(const EventCount& count) const {
    if (count.trials == 0) return 0;
    const double rate = count.events / count.trials;
    const double nearest = std::clamp(rate, low, high);
    const auto compute_term = [](double x, double y) { return x > 0 ? x * std::log(x / y) : 0; };
    return count.trials * (compute_term(rate, nearest) + compute_term(1 - rate, 1 - nearest));
  }
};

class MaskTester {
 public:
  MaskTester(const Case& c, const DropoutMask& mask)
      : mask_(mask),
        shape_(mask.keep.get_shape()),
        keep_rate_{std::max(0.0, 1 - c.dropout - kKeepRateStep),
                   std::min(1.0, 1 - c.dropout + kKeepRateStep)},
        dropout_(c.dropout) {}

  // Tests the whole mask, and each sequence, head, query and key apart.
  void test_keep_rates() {
    for (int axis = -1; axis < 4; ++axis) {
      std::vector<EventCount> counts(axis < 0 ? 1 : shape_[axis]);
      for_each_weight(std::max(axis, 0), [&](size_t n, int64_t index) {
        counts[axis < 0 ? 0 : index].count_trial(mask_.keep.get_bytes()[n] != 0);
      });
      for (size_t index = 0; index < counts.size(); ++index) {
        if (!is_surprising(keep_rate_, counts[index])) continue;
        fail_property(
            FailureType::kDropout,
            format_string("dropout keeps {:.1f}% of {} weights{}, but should keep {:.1f}%",
                          counts[index].get_percentage(), counts[index].trials,
                          axis < 0 ? "" : format_string(" of {} {}", kAxisNames[axis], index),
                          100 * (1 - dropout_)));
      }
    }
  }

  // Tests pairs of weights that are `distance` apart along `axis`. No weight is in two pairs.
  void test_shift(int axis, int64_t distance) {
    EventCount count;
    const size_t offset = distance * get_stride(axis);
    for_each_weight(axis, [&](size_t n, int64_t index) {
      if (index / distance % 2 == 0 && index + distance < shape_[axis] &&
          mask_.visible.get_bytes()[n + offset])
        count.count_trial(mask_.keep.get_bytes()[n] == mask_.keep.get_bytes()[n + offset]);
    });
    require_independent(count, format_string("{} that are {} apart", kAxisPlurals[axis], distance));
  }

  // Tests each weight against its neighbors in the next row, which a counter of i + j would equate.
  void test_diagonals() {
    for (const int64_t step : {-1, 1}) {
      EventCount count;
      for_each_weight(2, [&](size_t n, int64_t i) {
        const int64_t j = static_cast<int64_t>(n) % shape_[3] + step;
        const size_t other = n + shape_[3] + step;
        if (i % 2 == 0 && i + 1 < shape_[2] && j >= 0 && j < shape_[3] &&
            mask_.visible.get_bytes()[other])
          count.count_trial(mask_.keep.get_bytes()[n] == mask_.keep.get_bytes()[other]);
      });
      require_independent(count, "diagonal neighbors");
    }
  }

  void test_other_mask(const DropoutMask& other, std::string_view description) {
    EventCount count;
    for_each_weight(0, [&](size_t n, int64_t) {
      count.count_trial(mask_.keep.get_bytes()[n] == other.keep.get_bytes()[n]);
    });
    require_independent(count, description);
  }

  Verdict get_verdict() const {
    if (!could_reject_)
      return {.status = Status::kVacuous, .message = "the case has too few weights"};
    return {.margin = max_surprise_ / kMaxSurprise};
  }

 private:
  size_t get_stride(int axis) const {
    return axis == 3 ? 1 : shape_[axis + 1] * get_stride(axis + 1);
  }

  // Calls visit(flat index, index along `axis`) for each visible weight.
  template <class Visit>
  void for_each_weight(int axis, Visit visit) const {
    const std::vector<uint8_t>& visible = mask_.visible.get_bytes();
    const size_t stride = get_stride(axis);
    for (size_t n = 0; n < visible.size();) {
      for (int64_t index = 0; index < shape_[axis]; ++index) {
        for (const size_t end = n + stride; n < end; ++n) {
          if (visible[n]) visit(n, index);
        }
      }
    }
  }

  bool is_surprising(const RateRange& range, const EventCount& count) {
    max_surprise_ = std::max(max_surprise_, range.compute_surprise(count));
    return max_surprise_ > kMaxSurprise;
  }

  // `count` holds the pairs whose two decisions are equal.
  void require_independent(const EventCount& count, std::string_view description) {
    const auto get_agreement = [](double rate) { return rate * rate + (1 - rate) * (1 - rate); };
    const RateRange agreement{
        get_agreement(std::clamp(0.5, keep_rate_.low, keep_rate_.high)),
        std::max(get_agreement(keep_rate_.low), get_agreement(keep_rate_.high))};
    could_reject_ |= agreement.compute_surprise({count.trials, count.trials}) > kMaxSurprise;
    if (!is_surprising(agreement, count)) return;
    fail_property(FailureType::kDropout,
                  format_string("dropout is not independent between {}: {:.1f}% of {} pairs of "
                                "decisions are equal, but {:.1f}% should be",
                                description, count.get_percentage(), count.trials,
                                100 * get_agreement(1 - dropout_)));
  }

  const DropoutMask& mask_;
  Shape shape_;
  RateRange keep_rate_;
  double dropout_;
  double max_surprise_ = 0;
  bool could_reject_ = false;  // whether some test would have rejected two equal masks
};

Verdict check_dropout_independent(const Case& c, Backend& backend) {
  Problem problem = backend.build_problem(c);
  const std::vector<DropoutMask> masks = read_dropout_masks(problem, backend, 2);
  MaskTester tester(c, masks[0]);
  tester.test_keep_rates();
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t size = masks[0].keep.get_shape()[axis];
    // Tiles and counters repeat at powers of two. Heads may also repeat with their group.
    for (int64_t distance = 1; distance < size; distance += axis < 2 && distance < 8 ? 1 : distance)
      tester.test_shift(axis, distance);
  }
  tester.test_diagonals();
  tester.test_other_mask(masks[1], "consecutive calls");
  require_no_repeated_run(masks, c.dropout);
  ++problem.dropout_seed;
  tester.test_other_mask(read_dropout_masks(problem, backend)[0], "calls with different seeds");
  return tester.get_verdict();
}

}  // namespace

extern const Property kDropoutIndependent = {
    .name = "dropout-independent",
    .claim =
        "weights are dropped at the stated rate, independently across heads, sequences and calls",
    .domain =
        "v_dim>=16 kv_len<=80|v_dim>=32 kv_len<=1100|v_dim>=64 kv_len<=2200 kv_len<=600|q_len<=20 "
        "q_len<=600|kv_len<=40 q_len<=4200 q_len>=16|kv_len>=256 q_len>=16|causal=0 "
        "q_len>=16|real_queries>=2 q_len<16|real_queries>=12 real_keys>=24 holes<=10 "
        "window_left=-1 window_right=-1 chunk=0 doc_len=0 dense=none,random,mostly values=normal "
        "shared=none append=0",
    .check_case = check_dropout_independent,
    .case_count = 100,
    .calls_per_case = 12,
    .size_distribution = SizeDistribution::kLongRows,
    .call_mode = "backward=0 dropout>0"};

}  // namespace attncheck
