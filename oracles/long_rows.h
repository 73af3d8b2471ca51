// The probabilistic bound for rows with many keys. "Long rows" in docs/spec.md derives every term.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "oracles/error_model.h"
#include "oracles/grouped_sums.h"
#include "spec/problem.h"

namespace attncheck {

// The exact scores of one query row.
struct ScoreRow {
  int64_t b = 0;
  int64_t head = 0;
  int64_t index = 0;
  Span keys;                          // contains every visible key
  const double* scores = nullptr;     // [keys.size()], with kHidden for a hidden key
  const double* key_norms = nullptr;  // [keys.size()]
  double max_score = 0;               // includes the sink
  double query_norm = 0;
  int64_t product_count = 0;  // the non-zero elements of the query
};
using ScoreRowVisitor = std::function<void(const ScoreRow&)>;

// Keeps its buffers, and the current head's V, between rows.
class LongRowEvaluator {
 public:
  LongRowEvaluator(const Problem& problem, const ErrorModel& model);

  // Returns the bound of each column. `exact` is the row's exact output.
  std::vector<double> compute_bound(const ScoreRow& row, const double* exact);

 private:
  // The magnitudes that an accumulator of one column takes while it sums the row.
  struct RunningSum {
    double mean = 0;
    double max = 0;
  };

  void load_values(const ScoreRow& row);
  void compute_weights(const ScoreRow& row);
  bool compute_capped_scores(const ScoreRow& row);
  void sum_keys(const ScoreRow& row);
  void update_lane_maxima();
  void add_partial_result_errors();
  std::vector<RunningSum> compute_running_sums() const;
  double compute_mean_denominator(const ScoreRow& row) const;

  const Problem& problem_;
  ErrorModel model_;
  LongRowTerms terms_;
  int64_t width_;  // columns of V
  int64_t loaded_head_ = -1;
  std::vector<float> values_;  // [key][column]
  WeightErrorGroups weight_groups_;
  PartialResultGroups partial_groups_;

  // The rest describes the current row, with weights that sum to 1.
  int64_t visible_count_ = 0;
  double denominator_ = 0;  // of the softmax, relative to the largest weight
  double sink_weight_ = 0;
  double denominator_error_ = 0;                          // before summation
  std::vector<double> weights_, capped_scores_;           // [key]
  std::vector<double> block_weights_, block_key_counts_;  // [block]
  std::vector<double> block_sums_, block_abs_sums_;       // [block][column]
  std::vector<double> lane_sums_;                         // [key % kLaneCount][column]
  std::vector<double> lane_maxima_;                       // [column]
  std::vector<double> numerator_errors_;                  // [column], before summation
};

}  // namespace attncheck
