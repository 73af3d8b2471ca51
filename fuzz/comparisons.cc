#include "fuzz/comparisons.h"

#include <algorithm>
#include <array>

#include "spec/solver.h"

namespace attncheck::fuzz {
namespace {

// Upper bound on useful sizes. Larger operands are usually pointers or float bit patterns.
constexpr int64_t kMaxOperand = 1 << 20;
// A comparison whose operands were equal in this many cases counts as solved.
constexpr int64_t kCommonHitCount = 32;

// A kernel's threads may race on a slot, which can only corrupt a mutation hint.
struct Slot {
  uint64_t key;  // 0 if the slot is unused
  int64_t actual;
  int64_t expected;
  bool was_executed;
  bool was_equal;
};
constinit std::array<Slot, 8192> slots{};

Slot& get_slot(uint64_t key, size_t probe) { return slots[((key >> 40) + probe) % slots.size()]; }

// Stores the first operands at each site. In a loop, they depend most directly on the arguments.
[[gnu::noinline]] void record_operands(uint64_t key, int64_t expected, int64_t actual) {
  // Linear probing prevents a frequently executed site from masking another with the same hash.
  for (size_t probe = 0; probe < 16; ++probe) {
    Slot& slot = get_slot(key, probe);
    if (slot.key != key && slot.key != 0) continue;
    if (!slot.was_executed) slot = {key, actual, expected, true, false};
    if (actual == expected) slot.was_equal = true;
    return;
  }
}

// Called on every iteration of a kernel's inner loops, where the slot rarely needs an update.
[[gnu::always_inline]] inline void trace_comparison(const void* address, int64_t case_index,
                                                    int64_t expected, int64_t actual) {
  const uint64_t key = (reinterpret_cast<uintptr_t>(address) + (case_index << 32)) * kGoldenGamma;
  const Slot& first_slot = get_slot(key, 0);
  if (first_slot.key != key || !first_slot.was_executed ||
      (!first_slot.was_equal && actual == expected))
    record_operands(key, expected, actual);
}

bool is_plausible_size(int64_t value) { return value >= -kMaxOperand && value <= kMaxOperand; }

}  // namespace

const std::vector<const Field*>& get_count_fields() {
  static const std::vector<const Field*> cached_fields = [] {
    std::vector<const Field*> counts;
    for (const Field& f : get_fields()) {
      if (f.is_stored() && f.role != Role::kSeed && f.integral && f.value_names.empty() &&
          f.max > 1)
        counts.push_back(&f);
    }
    return counts;
  }();
  return cached_fields;
}

void InfluenceEstimator::record_observation(const std::vector<int64_t>& counts,
                                            int64_t difference) {
  ++observation_count_;
  votes_.resize(2 * counts.size());
  if (!previous_counts_.empty() && difference != previous_difference_) {
    ++change_count_;
    for (size_t i = 0; i < counts.size(); ++i) {
      const int64_t count_delta = counts[i] - previous_counts_[i];
      if (std::abs(count_delta) != std::abs(difference - previous_difference_)) continue;
      max_votes_ = std::max(
          max_votes_, ++votes_[2 * i + (count_delta == difference - previous_difference_ ? 0 : 1)]);
    }
  }
  previous_counts_ = counts;
  previous_difference_ = difference;
}

InfluenceEstimator::FieldInfluence InfluenceEstimator::sample_field(Rng& rng) const {
  FieldInfluence chosen;
  int64_t total_weight = 0;
  for (size_t i = 0; i < votes_.size(); ++i) {
    const int64_t weight = votes_[i] * votes_[i];
    total_weight += weight;
    if (weight > 0 && rng.sample_integer(1, total_weight) <= weight)
      chosen = {get_count_fields()[i / 2], i % 2 == 0 ? 1 : -1};
  }
  return chosen;
}

int InfluenceEstimator::get_uncertainty() const {
  if (observation_count_ < 100 || (max_votes_ >= 2 && 8 * max_votes_ >= change_count_)) return 1;
  return change_count_ > 0 ? 6 : 24;
}

void ComparisonTracker::collect_comparisons(const TestInvocation& invocation, Rng& rng) {
  std::vector<int64_t> counts;
  for (const Field* f : get_count_fields())
    counts.push_back(static_cast<int64_t>(f->get_value(invocation.c)));
  const double case_complexity = compute_complexity(invocation.c);
  // Randomly replaces the stored case of a site, preferring lower complexity, because unrelated
  // options may mask a fault.
  const auto should_replace = [&](const TestInvocation& stored, double probability) {
    return rng.sample_bernoulli(probability) &&
           (rng.sample_bernoulli(0.05) || case_complexity < compute_complexity(stored.c));
  };
  for (size_t slot_index = 0; slot_index < slots.size(); ++slot_index) {
    Slot& slot = slots[slot_index];
    if (!slot.was_executed) continue;
    slot.was_executed = false;
    if (!is_plausible_size(slot.actual) || !is_plausible_size(slot.expected)) continue;
    const auto [entry, is_new] = sites_by_slot_.try_emplace(slot_index);
    ComparisonSite& site = entry->second;
    if (is_new) sites_.push_back(&site);
    if (site.hit_count < kCommonHitCount)
      site.influence.record_observation(counts, slot.actual - slot.expected);
    if (is_new || should_replace(site.invocation, site.hit_count == 0 ? 0.1 : 0.01)) {
      site.invocation = invocation;
      site.actual = slot.actual;
      site.expected = slot.expected;
    }
    if (!slot.was_equal) continue;
    ++site.hit_count;
    if (site.hit_count == 1 || should_replace(site.witness, 8.0 / site.hit_count))
      site.witness = invocation;
  }
}

ComparisonSite* ComparisonTracker::sample_min_cost_site(
    Rng& rng, int64_t (*compute_cost)(const ComparisonSite&)) {
  ComparisonSite* best = nullptr;
  for (int sample_index = 0; sample_index < 256 && !sites_.empty(); ++sample_index) {
    ComparisonSite* candidate = sites_[rng.sample_integer(0, std::ssize(sites_) - 1)];
    if (!best || compute_cost(*candidate) < compute_cost(*best)) best = candidate;
  }
  return best;
}

const ComparisonSite* ComparisonTracker::select_unsolved_site(Rng& rng) {
  ComparisonSite* site = sample_min_cost_site(rng, [](const ComparisonSite& scored_site) {
    if (scored_site.hit_count >= kCommonHitCount) return INT64_MAX;
    return (scored_site.attempt_count + scored_site.hit_count + 1) *
           scored_site.influence.get_uncertainty();
  });
  if (!site || site->hit_count >= kCommonHitCount) return nullptr;
  ++site->attempt_count;
  return site;
}

const ComparisonSite* ComparisonTracker::select_rare_site(Rng& rng) {
  ComparisonSite* site = sample_min_cost_site(rng, [](const ComparisonSite& scored_site) {
    return scored_site.hit_count == 0 ? INT64_MAX : scored_site.hit_count + scored_site.visit_count;
  });
  if (!site || site->hit_count == 0) return nullptr;
  ++site->visit_count;
  return site;
}

}  // namespace attncheck::fuzz

void attncheck_trace_cmp4(int32_t expected, int32_t actual) {
  attncheck::fuzz::trace_comparison(__builtin_return_address(0), 0, expected, actual);
}

void attncheck_trace_cmp8(int64_t expected, int64_t actual) {
  attncheck::fuzz::trace_comparison(__builtin_return_address(0), 0, expected, actual);
}

// `table` contains the number of switch cases, their width in bits, and their values.
void attncheck_trace_switch(int64_t actual, const int64_t* table) {
  if (!attncheck::fuzz::is_plausible_size(table[2 + table[0] - 1])) return;
  for (int64_t case_index = 0; case_index < std::min<int64_t>(table[0], 32); ++case_index)
    attncheck::fuzz::trace_comparison(__builtin_return_address(0), case_index,
                                      table[2 + case_index], actual);
}
