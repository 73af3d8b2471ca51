#include "oracles/grouped_sums.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "oracles/error_model.h"

namespace attncheck {
namespace {

// Score gaps are resolved as finely as a float32 weight resolves them. Those past 256 share a code.
constexpr double kCodesPerScore = 0x1p24;
constexpr int kCoarseGapShift = 21;  // leaves intervals of 1/8
constexpr int kIndexBits = 32;
constexpr uint64_t kIndexMask = (uint64_t{1} << kIndexBits) - 1;
constexpr int kLaneBits = std::countr_zero(uint64_t{kLaneCount});
// At level L, a group holds the terms whose codes differ only in their lowest L bits.
constexpr int kLevelCount = 65;

// Partial results within 1/16 of a unit in the last place share a cell. A cell's index holds the
// sign, and the lowest bits of the exponent and mantissa, so a collision never cancels.
constexpr int kSubUlpBits = 4;
constexpr int kCellBits = 14;

uint64_t get_no_key(uint64_t /*code*/) { return 0; }
uint64_t get_gap_key(uint64_t code) { return code >> kIndexBits; }
uint64_t get_coarse_gap_key(uint64_t code) { return get_gap_key(code) >> kCoarseGapShift; }

// With the lane's bits reversed, the levels group keys modulo 2, 4, ... kLaneCount.
uint64_t get_lane_key(uint64_t code) {
  uint64_t reversed = 0;
  for (int bit = 0; bit < kLaneBits; ++bit) reversed = reversed << 1 | (code >> bit & 1);
  return reversed;
}

// A family of groupings: by the leading bits of a sort key, and then by position.
struct Family {
  uint64_t (*get_sort_key)(uint64_t code);
  int min_level;  // the smallest groups span 2^min_level positions
};
// Only the first family goes down to single keys, since that level is common to all.
constexpr Family kFamilies[] = {
    {get_gap_key, 0}, {get_no_key, 4}, {get_coarse_gap_key, 8}, {get_lane_key, kLaneBits + 4}};

double combine_norms(double abs_sum, double square_sum) {
  return std::min(abs_sum, kTailFactor * std::sqrt(std::max(0.0, square_sum)));
}

void add_term(const float* __restrict values, double error, size_t width, double* __restrict sum) {
  for (size_t d = 0; d < width; ++d) sum[d] += error * values[d];
}

void add_to_norms(const double* __restrict sum, size_t width, double* __restrict abs_sum,
                  double* __restrict square_sum) {
  for (size_t d = 0; d < width; ++d) {
    abs_sum[d] += std::abs(sum[d]);
    square_sum[d] += sum[d] * sum[d];
  }
}

// Adds `right` to `left`, and records how that changes the two norms of the group sums.
void merge_groups(double* __restrict left, const double* __restrict right, size_t width,
                  double* __restrict abs_change, double* __restrict square_change) {
  for (size_t d = 0; d < width; ++d) {
    const double sum = left[d] + right[d];
    abs_change[d] += std::abs(sum) - std::abs(left[d]) - std::abs(right[d]);
    square_change[d] += 2 * left[d] * right[d];
    left[d] = sum;
  }
}

}  // namespace

void WeightErrorGroups::add_key(int64_t key, double score_gap, double error) {
  const auto gap_code = static_cast<uint64_t>(std::min(score_gap * kCodesPerScore, 0x1p32 - 1));
  terms_.push_back({gap_code << kIndexBits | static_cast<uint64_t>(key), error});
}

// A stable radix sort on the lowest `bit_count` bits of the sort key.
void WeightErrorGroups::sort_terms(int bit_count) {
  sort_buffer_.resize(sorted_terms_.size());
  for (int shift = kIndexBits; shift < kIndexBits + bit_count; shift += 8) {
    std::array<size_t, 257> offsets{};
    for (const Term& term : sorted_terms_) ++offsets[(term.code >> shift & 0xff) + 1];
    for (size_t digit = 1; digit < offsets.size(); ++digit) offsets[digit] += offsets[digit - 1];
    for (const Term& term : sorted_terms_)
      sort_buffer_[offsets[term.code >> shift & 0xff]++] = term;
    sorted_terms_.swap(sort_buffer_);
  }
}

void WeightErrorGroups::add_bound(const float* values, std::span<double> bound) {
  max_bounds_.assign(bound.size(), 0);
  for (const auto& [get_sort_key, min_level] : kFamilies) {
    sorted_terms_ = terms_;
    uint64_t used_bits = 0;
    for (Term& term : sorted_terms_) {
      const uint64_t sort_key = get_sort_key(term.code);
      used_bits |= sort_key;
      term.code = sort_key << kIndexBits | (term.code & kIndexMask);
    }
    sort_terms(static_cast<int>(std::bit_width(used_bits)));
    raise_max_bounds(values, min_level);
  }
  for (size_t d = 0; d < bound.size(); ++d) bound[d] += max_bounds_[d];
}

// The groups of all levels form a binary trie over the sorted codes, so n - 1 merges visit them
// all.
void WeightErrorGroups::raise_max_bounds(const float* values, int min_level) {
  const size_t width = max_bounds_.size();
  stack_.resize((kLevelCount + 1) * width);
  norm_changes_.assign(2 * width * kLevelCount, 0);
  const auto get_abs_change = [&](int level) { return &norm_changes_[2 * width * level]; };
  // merge_levels[i] is the level at which stack entry i joins entry i + 1.
  std::array<int, kLevelCount + 1> merge_levels{};
  std::array<bool, kLevelCount> is_level_used{true};
  size_t depth = 0;
  for (size_t i = 0; i < sorted_terms_.size();) {
    double* sum = &stack_[depth * width];
    std::fill_n(sum, width, 0);
    int next_level = 0;
    while (next_level <= min_level) {
      const Term& term = sorted_terms_[i++];
      add_term(values + (term.code & kIndexMask) * width, term.error, width, sum);
      next_level = i < sorted_terms_.size()
                       ? static_cast<int>(std::bit_width(term.code ^ sorted_terms_[i].code))
                       : kLevelCount;
    }
    add_to_norms(sum, width, get_abs_change(0), get_abs_change(0) + width);
    for (; depth > 0 && merge_levels[depth - 1] < next_level; --depth) {
      const int level = merge_levels[depth - 1];
      is_level_used[level] = true;
      merge_groups(&stack_[(depth - 1) * width], &stack_[depth * width], width,
                   get_abs_change(level), get_abs_change(level) + width);
    }
    merge_levels[depth++] = next_level;
  }
  for (size_t d = 0; d < width; ++d) {
    double abs_sum = 0, square_sum = 0;
    for (int level = 0; level < kLevelCount; ++level) {
      if (!is_level_used[level]) continue;
      abs_sum += get_abs_change(level)[d];
      square_sum += get_abs_change(level)[width + d];
      max_bounds_[d] = std::max(max_bounds_[d], combine_norms(abs_sum, square_sum));
    }
  }
}

// A type with roundoff 2^-p has p - 1 of float64's 52 fraction bits.
PartialResultGroups::PartialResultGroups(double roundoff)
    : cell_shift_(53 + std::ilogb(roundoff) - kSubUlpBits) {}

double PartialResultGroups::compute_bound(std::span<double> sums, std::span<double> weights) {
  cell_sums_.resize(2 << kCellBits);
  cells_.resize(sums.size());
  double max_bound = 0;
  for (size_t count = sums.size();; count = (count + 1) / 2) {
    double abs_sum = 0, square_sum = 0;
    for (size_t i = 0; i < count; ++i) {
      const auto bits = std::bit_cast<uint64_t>(weights[i] > 0 ? sums[i] / weights[i] : 0);
      cells_[i] = (bits >> 63 << kCellBits) | (bits >> cell_shift_ & ((1 << kCellBits) - 1));
      double& cell_sum = cell_sums_[cells_[i]];
      abs_sum += std::abs(sums[i]);
      square_sum += sums[i] * (sums[i] + 2 * cell_sum);
      cell_sum += sums[i];
    }
    for (size_t i = 0; i < count; ++i) cell_sums_[cells_[i]] = 0;
    max_bound = std::max(max_bound, combine_norms(abs_sum, square_sum));
    if (count <= 1) return max_bound;
    for (size_t i = 0; i < count; i += 2) {
      sums[i / 2] = sums[i] + (i + 1 < count ? sums[i + 1] : 0);
      weights[i / 2] = weights[i] + (i + 1 < count ? weights[i + 1] : 0);
    }
  }
}

}  // namespace attncheck
