#include "generator/production_design.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "base/strings.h"
#include "generator/case_generator.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// For a case with the base budget. One with n times that budget has sqrt(n) times as many.
constexpr double kCandidateCount = 48;
// The coverage is reset after this many cases, so that a long run builds one design after another.
constexpr int64_t kDesignLength = 192;

// Many cheap cases cover the dtypes, head sizes and masks. A few large ones pass more thresholds.
enum SizeTier : uint8_t { kSmall, kMedium, kLarge };
constexpr SizeTier kTiers[] = {kSmall, kSmall, kMedium, kSmall, kSmall,  kMedium,
                               kSmall, kLarge, kSmall,  kSmall, kMedium, kSmall};
constexpr double kBudgetFactors[] = {0.75, 5, 28};
// Decoding reads a cache for each sequence, so a batch of useful size needs more.
constexpr double kMediumDecodeFactor = 2.5;
constexpr double kCpuBudgetNs = 1.2e7;
constexpr double kGpuBudgetNs = 8e7;
// More than the GPUs of the H100 and B200 generations have.
constexpr int64_t kMultiprocessorCount = 160;
// Below this `effort`, a backend gets smaller cases as well as fewer.
constexpr double kFullSizeEffort = 0.5;

// The gains for a new pair of levels, and for one, three or four size thresholds that are newly
// passed together. Any other four conditions gain 1.
constexpr int64_t kLevelPairGain = 300;
constexpr int64_t kSizeThresholdGain = 20000;
constexpr int64_t kSizeTripleGain = 60;
constexpr int64_t kSizeQuadrupleGain = 4;

// Commas are part of the constraint syntax, so semicolons separate constraints.
constexpr const char* kLevels =
    "dtype=f16;dtype=bf16;dtype=f32;"
    "head_dim<64;head_dim=64;head_dim>64 head_dim<128;head_dim=128;head_dim>128;"
    "group=1;group>1 group<=4;group>4 group<=8;group>8;"
    "batch=1;batch>1 batch<8;batch>=8 batch<32;batch>=32;"
    "q_len=1;q_len>1 q_len<=16;q_len>16 q_len<kv_len;q_len>16 q_len=kv_len;q_len>16 q_len>kv_len;"
    "kv_len<512;kv_len>=512 kv_len<4096;kv_len>=4096 kv_len<32768;kv_len>=32768;"
    "causal=0 window_left<0 padded=0;causal=1 window_left<0 padded=0;window_left>=0 padded=0;"
    "padded=1;backward=0;backward=1";

// A combination takes its conditions from different rows.
constexpr const char* kSizeConditions[] = {
    "batch>=2;batch>=4;batch>=8;batch>=16;batch>=32;batch>=64",
    "heads>=2;heads>=4;heads>=8;heads>=16;heads>=32;heads>=64",
    "kv_heads>=2;kv_heads>=8",
    "group>=2;group>=4;group>=8;group>=16",
    "q_len=1;q_len>1 q_len<=16;q_len>=64;q_len>=128;q_len>=256;q_len>=512;q_len>=1024;q_len>=2048;"
    "q_len>=4096",
    "kv_len>=256;kv_len>=512;kv_len>=1024;kv_len>=2048;kv_len>=4096;kv_len>=8192;kv_len>=16384;"
    "kv_len>=32768;kv_len>=65536;kv_len>=131072",
    "head_dim>=64;head_dim>=128;head_dim>=256;head_dim=64;head_dim=128;head_dim%64!=0;"
    "v_dim!=head_dim"};
constexpr const char* kOtherConditions[] = {
    "dtype=f16;dtype=bf16;dtype=f16,bf16;dtype=f32",
    "causal=1;causal=0 padded=0;window_left>=0;padded=1;spelling!=flags;page_size>0;packed=1",
    "kv_len%128=0;kv_len%16!=0;q_len=kv_len;group=1;batch=1"};

SizeTier get_tier(int64_t ordinal) { return kTiers[ordinal % std::size(kTiers)]; }

// Decoding passes the most thresholds for its cost, so it would take every large case if the gain
// alone decided. Training has long sequences of queries.
std::optional<ProductionPhase> get_required_phase(int64_t ordinal, bool is_backward) {
  using enum ProductionPhase;
  constexpr ProductionPhase kLargePhases[] = {kPrefill,        kPrefill, kDecode,  kPrefill,
                                              kChunkedPrefill, kPrefill, kPrefill, kDecode};
  constexpr ProductionPhase kMediumPhases[] = {
      kPrefill, kDecode, kChunkedPrefill, kSpeculativeDecode, kPrefill, kDecode, kPrefill};
  const SizeTier tier = get_tier(ordinal);
  if (tier == kSmall) return std::nullopt;
  if (is_backward) return tier == kMedium && ordinal % 7 == 0 ? kChunkedPrefill : kPrefill;
  return tier == kLarge ? kLargePhases[ordinal / std::size(kTiers) % std::size(kLargePhases)]
                        : kMediumPhases[ordinal / 4 % std::size(kMediumPhases)];
}

// Returns how many of the preferences for a medium or large case `c` meets. Such cases are too few
// to spend on small heads. Three in five get the heads of most language models, for which libraries
// have the most specialized kernels, one the largest heads, and one more query tiles
// than a GPU has multiprocessors.
int64_t count_met_preferences(const Case& c, int64_t ordinal) {
  const auto count_true = [](std::initializer_list<bool> flags) {
    return std::ranges::count(flags, true);
  };
  // A chunk is at least one large tile of queries, on a much longer context or in a large batch.
  if (classify_phase(c) == ProductionPhase::kChunkedPrefill)
    return count_true({c.head_dim >= 64, c.heads >= 4, c.q_len >= 128,
                       ordinal % 5 == 3 ? c.batch >= 8 : c.kv_len >= 7 * c.q_len});
  if (ordinal % 5 == 3) return count_true({c.head_dim >= 64, c.head_dim >= 256});
  if (ordinal % 5 == 4)
    return count_true({c.head_dim >= 64, c.batch > 1,
                       c.batch * c.heads * (c.q_len / 128) > kMultiprocessorCount});
  const bool needs_long_prefill = get_tier(ordinal) == kLarge && !c.backward && c.q_len > 16;
  const bool needs_several_caches = c.q_len <= 16 && c.kv_len < 65536;
  return count_true({c.head_dim >= 64, c.head_dim == 128, c.group >= 4,
                     !needs_several_caches || (c.batch >= 8 && c.kv_heads() > 1),
                     !c.backward || c.batch > 1, c.causal || c.q_len == 1,
                     !needs_long_prefill || c.q_len >= (ordinal < 48 ? 512 : 1024)});
}

std::vector<Constraint> parse_constraints(const char* source) {
  std::vector<Constraint> constraints;
  for (const std::string& part : split_string(source, ";")) constraints.emplace_back(part);
  return constraints;
}

// Sets of conditions are bit masks over `constraints`.
struct ConditionTable {
  std::vector<Constraint> constraints;
  std::vector<uint64_t> later_rows;  // for each condition, those in the rows after its own
  uint64_t size_conditions = 0;

  ConditionTable() {
    for (const char* row : kSizeConditions) add_row(row);
    size_conditions = ~later_rows.back();
    for (const char* row : kOtherConditions) add_row(row);
    if (constraints.size() >= 64) throw std::logic_error("the conditions do not fit a bit mask");
  }

  void add_row(const char* row) {
    std::ranges::move(parse_constraints(row), std::back_inserter(constraints));
    later_rows.resize(constraints.size(), ~uint64_t{0} << constraints.size() % 64);
  }
};

const ConditionTable& get_condition_table() {
  static const ConditionTable table;
  return table;
}

uint64_t find_satisfied(const std::vector<Constraint>& constraints, const Case& c) {
  uint64_t satisfied = 0;
  for (size_t index = 0; index < constraints.size(); ++index)
    satisfied |= uint64_t{constraints[index].is_satisfied_by(c)} << index;
  return satisfied;
}

template <class Visit>
void for_each_bit(uint64_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(std::countr_zero(bits));
}

// Returns the bits of `seen` that are not in `covered`.
uint64_t update_coverage(uint64_t& covered, uint64_t seen, bool should_record) {
  const uint64_t added = seen & ~covered;
  if (should_record) covered |= added;
  return added;
}

}  // namespace

const std::vector<Constraint>& get_shape_levels() {
  static const std::vector<Constraint> levels = parse_constraints(kLevels);
  return levels;
}

ProductionDesign::ProductionDesign(const Property& property, Constraint space, uint64_t seed,
                                   const BackendDescription& backend)
    : space_(std::move(space)), seed_(compute_hash(seed, compute_digest(property.name))) {
  base_budget_.is_gpu = (backend.copies & ATTNCHECK_COPIES_TO_GPU) != 0;
  base_budget_.is_backward =
      make_domain(property).is_satisfied_by({.symmetric = true, .backward = true});
  base_budget_.cost_ns = (base_budget_.is_gpu ? kGpuBudgetNs : kCpuBudgetNs) *
                         std::min(1.0, backend.effort / kFullSizeEffort);
}

ProductionBudget ProductionDesign::get_budget(int64_t ordinal) const {
  ProductionBudget budget = base_budget_;
  budget.cost_ns *= kBudgetFactors[get_tier(ordinal)];
  if (get_tier(ordinal) == kMedium &&
      get_required_phase(ordinal, budget.is_backward) == ProductionPhase::kDecode)
    budget.cost_ns *= kMediumDecodeFactor;
  return budget;
}

int64_t ProductionDesign::limit_case_count(int64_t count, const Case& smallest) const {
  double total_budget_ns = 0;
  for (int64_t ordinal = 0; ordinal < count; ++ordinal)
    total_budget_ns += get_budget(ordinal).cost_ns;
  const double affordable_count = total_budget_ns / base_budget_.estimate_device_cost_ns(smallest);
  return std::llround(std::clamp<double>(affordable_count, 1, static_cast<double>(count)));
}

int64_t ProductionDesign::cover_level_pairs(const Case& c, bool should_record) {
  const uint64_t levels = find_satisfied(get_shape_levels(), c);
  int64_t ordered_pair_count = 0;
  for_each_bit(levels, [&](int level) {
    ordered_pair_count +=
        std::popcount(update_coverage(covered_levels_[level], levels, should_record));
  });
  return kLevelPairGain * ordered_pair_count / 2;
}

int64_t ProductionDesign::cover_conditions(const Case& c, bool should_record) {
  const ConditionTable& table = get_condition_table();
  const uint64_t satisfied = find_satisfied(table.constraints, c);
  const size_t count = table.constraints.size();
  // Element 0 is unused otherwise, since the three conditions of an element differ.
  int64_t gain = kSizeThresholdGain *
                 std::popcount(update_coverage(covered_conditions_[0],
                                               satisfied & table.size_conditions, should_record));
  for_each_bit(satisfied, [&](int first) {
    for_each_bit(satisfied & table.later_rows[first], [&](int second) {
      for_each_bit(satisfied & table.later_rows[second], [&](int third) {
        // The bit of `third` itself stands for the three conditions alone.
        const uint64_t triple = uint64_t{1} << third;
        const uint64_t added =
            update_coverage(covered_conditions_[(first * count + second) * count + third],
                            triple | (satisfied & table.later_rows[third]), should_record);
        gain += std::popcount(added);
        if (!(triple & table.size_conditions)) return;
        gain += (added & triple ? kSizeTripleGain : 0) +
                kSizeQuadrupleGain * std::popcount(added & table.size_conditions);
      });
    });
  });
  return gain;
}

std::optional<Case> ProductionDesign::select_next_case() {
  const int64_t ordinal = std::ssize(cases_);
  if (ordinal % kDesignLength == 0) {
    const size_t count = get_condition_table().constraints.size();
    covered_levels_.assign(get_shape_levels().size(), 0);
    covered_conditions_.assign(count * count * count, 0);
  }
  const ProductionBudget budget = get_budget(ordinal);
  Rng rng(compute_hash(seed_, ordinal));
  std::optional<Case> best;
  // Candidates over the budget rank by their excess, which a partial tile alone may not cause.
  std::tuple<double, bool, int64_t, int64_t> best_rank{-HUGE_VAL, false, 0, 0};
  const std::optional<ProductionPhase> required_phase =
      get_required_phase(ordinal, budget.is_backward);
  const double candidate_count = kCandidateCount * std::sqrt(budget.cost_ns / base_budget_.cost_ns);
  for (int attempt = 0; attempt < candidate_count; ++attempt) {
    // Some candidates have any phase, since the backend may not support the required one.
    const auto phase = required_phase && attempt % 4 != 0
                           ? *required_phase
                           : static_cast<ProductionPhase>(
                                 rng.sample_integer(0, static_cast<int>(ProductionPhase::kCross)));
    const std::optional<Case> c = generate_production_shape(space_, phase, budget, rng);
    if (!c) continue;
    const double excess = std::log2(budget.estimate_device_cost_ns(*c) / (1.3 * budget.cost_ns));
    const std::tuple rank{-std::max(0.0, std::ceil(excess)), classify_phase(*c) == required_phase,
                          required_phase ? count_met_preferences(*c, ordinal) : 0,
                          cover_level_pairs(*c, false) + cover_conditions(*c, false)};
    if (std::isinf(excess) || rank <= best_rank) continue;
    best = c;
    best_rank = rank;
  }
  if (!best) return std::nullopt;
  cover_level_pairs(*best, true);
  cover_conditions(*best, true);
  return add_production_options(*best, space_, rng);
}

std::optional<Case> ProductionDesign::generate_nth_case(int64_t ordinal, const Constraint& space,
                                                        double cost_limit) {
  while (std::ssize(cases_) <= ordinal) cases_.push_back(select_next_case());
  std::optional<Case> c = cases_[ordinal];
  Rng rng(compute_hash(seed_, ordinal));
  if (!c || !repair_with_retries(*c, space, rng)) return std::nullopt;
  const double excess = base_budget_.estimate_device_cost_ns(*c) / cost_limit;
  if (excess > 1) reduce_cost(*c, estimate_cost_ns(*c) / excess, {}, space, rng);
  return c;
}

}  // namespace attncheck
