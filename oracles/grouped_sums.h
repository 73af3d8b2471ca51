// Bounds on a sum of rounding errors whose terms may round alike in groups.
//
// For one grouping with group sums G, the bound is min(sum |G|, kTailFactor * sqrt(sum G^2)). Each
// class returns the largest such bound over a family of groupings.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace attncheck {

// Keys may be interleaved over any power-of-two number of accumulators or splits up to this.
inline constexpr int64_t kLaneCount = 64;

// Groups the keys of a row by score at every resolution, by position, and by lane. A weight's
// rounding error depends on its score, and on the running maximum of its tile or split.
class WeightErrorGroups {
 public:
  void clear() { terms_.clear(); }

  // Keys are added in increasing order. `score_gap` is the row's largest score minus the key's,
  // and `error` limits the absolute error of its weight.
  void add_key(int64_t key, double score_gap, double error);

  // Adds the bound on sum(error_j * v_j) to each column of `bound`. `values` is [key][column].
  void add_bound(const float* values, std::span<double> bound);

 private:
  struct Term {
    uint64_t code;  // the score gap in fixed point or another sort key, above the key's index
    double error;
  };

  void sort_terms(int bit_count);
  void raise_max_bounds(const float* values, int min_level);

  std::vector<Term> terms_, sorted_terms_, sort_buffer_;
  std::vector<double> stack_, norm_changes_, max_bounds_;
};

// Groups the partial results of runs of keys by their value, for every power-of-two run length.
class PartialResultGroups {
 public:
  // `roundoff` is that of the type in which partial results are stored.
  explicit PartialResultGroups(double roundoff);

  // `sums` and `weights` hold sum(w * v) and sum(w) of consecutive blocks of keys, for one column.
  // Both are overwritten. The result is in units of the roundoff.
  double compute_bound(std::span<double> sums, std::span<double> weights);

 private:
  int cell_shift_;
  std::vector<double> cell_sums_;  // all zero between calls
  std::vector<uint32_t> cells_;
};

}  // namespace attncheck
