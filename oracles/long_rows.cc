#include "oracles/long_rows.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace attncheck {
namespace {

// The shortest split, and the granularity of running sums.
constexpr int64_t kBlockKeys = 16;
constexpr int64_t kLaneCheckpointCount = 8;
// Smaller roundoffs use the worst-case bound, which is negligible and needs no grouping.
constexpr double kMinGroupedRoundoff = 0x1p-11;

// The largest number of times that the running maximum rises in a run of consecutive scores that
// is visited in the direction opposite to the iterators'.
template <class Iterator>
int64_t count_max_updates(Iterator first, const Iterator& last) {
  std::vector<double> records;
  size_t max_count = 0;
  for (; first != last; ++first) {
    if (*first == kHidden) continue;
    while (!records.empty() && records.back() <= *first) records.pop_back();
    records.push_back(*first);
    max_count = std::max(max_count, records.size());
  }
  return static_cast<int64_t>(max_count);
}

// An upper limit on weight * (exp(x) - 1). `log_weight` stays finite when `weight` underflows.
double bound_weight_error(double weight, double log_weight, double x) {
  return x <= 1 ? weight * (x + x * x) : std::exp(std::min(log_weight + x, 100.0));
}

void add_key_terms(const float* __restrict values, double weight, double error, int64_t width,
                   double* __restrict block_sum, double* __restrict block_abs_sum,
                   double* __restrict lane_sum, double* __restrict error_sum) {
  for (int64_t d = 0; d < width; ++d) {
    const double value = values[d];
    block_sum[d] += weight * value;
    lane_sum[d] += weight * value;
    block_abs_sum[d] += weight * std::abs(value);
    error_sum[d] += error * std::abs(value);
  }
}

}  // namespace

LongRowEvaluator::LongRowEvaluator(const Problem& problem, const ErrorModel& model)
    : problem_(problem),
      model_(model),
      terms_(model.get_long_row_terms()),
      width_(problem.c.v_dim),
      partial_groups_(terms_.partial_roundoff) {}

void LongRowEvaluator::load_values(const ScoreRow& row) {
  const int64_t kv_head = row.head / problem_.c.group;
  if (const int64_t head = row.b * problem_.c.kv_heads() + kv_head; head != loaded_head_) {
    loaded_head_ = head;
    values_.resize(problem_.c.kv_len * width_);
    for (int64_t j = 0; j < problem_.c.kv_len; ++j)
      problem_.v.get_row(row.b, kv_head, j).load(&values_[j * width_]);
  }
}

void LongRowEvaluator::compute_weights(const ScoreRow& row) {
  const double sink = problem_.sinks.empty() ? kHidden : problem_.sinks[row.head];
  sink_weight_ = denominator_ = std::exp(sink - row.max_score);
  visible_count_ = 0;
  weights_.assign(row.keys.size(), 0);
  for (int64_t j = 0; j < row.keys.size(); ++j) {
    if (row.scores[j] == kHidden) continue;
    ++visible_count_;
    denominator_ += weights_[j] = std::exp(row.scores[j] - row.max_score);
  }
  for (double& weight : weights_) weight /= denominator_;
  sink_weight_ /= denominator_;
}

// Fills capped_scores_ with the magnitudes of the scores before the bias. Returns whether all
// visible keys have the same bias, so that the error of tanh is a function of the final score.
bool LongRowEvaluator::compute_capped_scores(const ScoreRow& row) {
  capped_scores_.assign(row.keys.size(), 0);
  if (terms_.tanh_error == 0) return true;
  problem_.mask.write_bias(row.b, row.head, row.index, row.keys, capped_scores_.data());
  const double slope = problem_.slopes.empty() ? 0 : problem_.slopes[row.head];
  const int64_t position = problem_.mask.get_query_position(row.b, row.index);
  double min_bias = HUGE_VAL, max_bias = -HUGE_VAL;
  for (int64_t j = 0; j < row.keys.size(); ++j) {
    if (row.scores[j] == kHidden) continue;
    const int64_t distance = position - (row.keys.begin + j);
    const double bias =
        capped_scores_[j] - slope * (problem_.signed_alibi ? distance : std::abs(distance));
    capped_scores_[j] = std::min(std::abs(row.scores[j] - bias), problem_.c.softcap);
    // A key whose weight underflows, as under a finite fill, has no error to group.
    if (weights_[j] == 0) continue;
    min_bias = std::min(min_bias, bias);
    max_bias = std::max(max_bias, bias);
  }
  return min_bias >= max_bias;
}

// Fills the block and lane sums, and the errors that the weights cause.
void LongRowEvaluator::sum_keys(const ScoreRow& row) {
  const int64_t first_block = row.keys.begin / kBlockKeys;
  const int64_t block_count = (row.keys.end - 1) / kBlockKeys + 1 - first_block;
  block_weights_.assign(block_count, 0);
  block_key_counts_.assign(block_count, 0);
  block_sums_.assign(block_count * width_, 0);
  block_abs_sums_.assign(block_count * width_, 0);
  lane_sums_.assign(kLaneCount * width_, 0);
  lane_maxima_.assign(width_, 0);
  numerator_errors_.assign(width_, 0);
  weight_groups_.clear();

  const RowError residual = model_.get_residual_error(
      row.query_norm, row.product_count, problem_.slopes.empty() ? 0 : problem_.slopes[row.head]);
  const double row_error = residual.constant + residual.per_score * std::abs(row.max_score);
  const bool is_tanh_grouped = compute_capped_scores(row);
  const bool is_weight_grouped = terms_.weight_error >= kMinGroupedRoundoff;
  const double cross_term = terms_.weight_error * terms_.partial_roundoff;
  const double growth = (1 + terms_.weight_error) * (1 + terms_.partial_roundoff);
  const double log_denominator = std::log(denominator_);
  const int64_t checkpoint_keys = std::max(visible_count_ / kLaneCheckpointCount, kMinLongRowKeys);

  denominator_error_ = 0;
  if (!problem_.sinks.empty() && problem_.sinks[row.head] != kHidden) {
    const double sink = problem_.sinks[row.head];
    denominator_error_ =
        bound_weight_error(sink_weight_, sink - row.max_score - log_denominator,
                           row_error + residual.per_score * std::abs(sink) + terms_.weight_error);
  }
  for (int64_t j = 0, keys_to_checkpoint = checkpoint_keys; j < row.keys.size(); ++j) {
    const double score = row.scores[j], weight = weights_[j];
    if (score == kHidden) continue;
    const int64_t key = row.keys.begin + j, block = key / kBlockKeys - first_block;
    const double tanh_error = terms_.tanh_error * capped_scores_[j];
    const double x = row_error + residual.per_key_norm * row.key_norms[j] +
                     residual.per_score * std::abs(score) + tanh_error;
    const double score_error =
        growth * bound_weight_error(weight, score - row.max_score - log_denominator, x);
    // Zero is representable, so the underflow error is at most the weight itself.
    const double rounding_error = weight * terms_.weight_error +
                                  growth * std::min(weight + score_error, terms_.weight_underflow);
    const double total_error = score_error + rounding_error + weight * cross_term;
    double grouped_error = 0;
    if (is_weight_grouped) {
      grouped_error = rounding_error + (is_tanh_grouped ? weight * tanh_error : 0);
      if (grouped_error > 0) weight_groups_.add_key(key, row.max_score - score, grouped_error);
    }
    denominator_error_ += total_error;
    block_weights_[block] += weight;
    ++block_key_counts_[block];
    add_key_terms(&values_[key * width_], weight, total_error - grouped_error, width_,
                  &block_sums_[block * width_], &block_abs_sums_[block * width_],
                  &lane_sums_[key % kLaneCount * width_], numerator_errors_.data());
    if (--keys_to_checkpoint == 0) {
      update_lane_maxima();
      keys_to_checkpoint = checkpoint_keys;
    }
  }
  update_lane_maxima();
  if (is_weight_grouped) weight_groups_.add_bound(values_.data(), numerator_errors_);
}

// Raises lane_maxima_ to the mean magnitude of 2, 4, ... interleaved accumulators.
void LongRowEvaluator::update_lane_maxima() {
  std::vector<double> sums = lane_sums_, abs_sums;
  for (int64_t lane_count = kLaneCount; lane_count > 1; lane_count /= 2) {
    abs_sums.assign(width_, 0);
    for (int64_t lane = 0; lane < lane_count; ++lane) {
      for (int64_t d = 0; d < width_; ++d) abs_sums[d] += std::abs(sums[lane * width_ + d]);
    }
    for (int64_t d = 0; d < width_; ++d)
      lane_maxima_[d] = std::max(lane_maxima_[d], abs_sums[d] / lane_count);
    const int64_t half = lane_count / 2 * width_;
    for (int64_t i = 0; i < half; ++i) sums[i] += sums[half + i];
  }
}

void LongRowEvaluator::add_partial_result_errors() {
  const auto block_count = std::ssize(block_weights_);
  std::vector<double> magnitudes(width_);
  if (terms_.partial_roundoff < kMinGroupedRoundoff) {
    for (int64_t block = 0; block < block_count; ++block) {
      for (int64_t d = 0; d < width_; ++d) magnitudes[d] += block_abs_sums_[block * width_ + d];
    }
  } else {
    for (int64_t lane = 0; lane < kLaneCount; ++lane) {
      for (int64_t d = 0; d < width_; ++d) magnitudes[d] += std::abs(lane_sums_[lane * width_ + d]);
    }
    std::vector<double> sums(block_count), weights;
    for (int64_t d = 0; d < width_; ++d) {
      for (int64_t block = 0; block < block_count; ++block)
        sums[block] = block_sums_[block * width_ + d];
      weights = block_weights_;
      magnitudes[d] = std::max(magnitudes[d], partial_groups_.compute_bound(sums, weights));
    }
  }
  for (int64_t d = 0; d < width_; ++d)
    numerator_errors_[d] += terms_.partial_roundoff * magnitudes[d];
}

// A running sum is the difference of two prefix sums, wherever its run of keys starts.
std::vector<LongRowEvaluator::RunningSum> LongRowEvaluator::compute_running_sums() const {
  const auto block_count = std::ssize(block_weights_);
  std::vector<RunningSum> result(width_);
  for (const bool is_reversed : {false, true}) {
    std::vector<double> prefix(width_), low(width_), high(width_), mean(width_);
    std::vector<double> max_block(width_), abs_sum(width_);
    for (int64_t step = 0; step < block_count; ++step) {
      const int64_t block = is_reversed ? block_count - 1 - step : step;
      const double fraction = block_key_counts_[block] / visible_count_;
      const double* sums = &block_sums_[block * width_];
      const double* abs_sums = &block_abs_sums_[block * width_];
      for (int64_t d = 0; d < width_; ++d) {
        mean[d] += fraction * (std::max(prefix[d] - low[d], high[d] - prefix[d]) + abs_sums[d]);
        prefix[d] += sums[d];
        low[d] = std::min(low[d], prefix[d]);
        high[d] = std::max(high[d], prefix[d]);
        max_block[d] = std::max(max_block[d], abs_sums[d]);
        abs_sum[d] += abs_sums[d];
      }
    }
    for (int64_t d = 0; d < width_; ++d) {
      // A run may start and end inside a block.
      const double max_sum = std::max(high[d] - low[d], 2 * lane_maxima_[d]) + 2 * max_block[d];
      const double mean_sum = std::max(mean[d], lane_maxima_[d]) + max_block[d];
      result[d].mean = std::max(result[d].mean, std::min(mean_sum, abs_sum[d]));
      result[d].max = std::min(max_sum, abs_sum[d]);
    }
  }
  return result;
}

// The mean running sum of the weights in the worst order, which adds the largest first.
double LongRowEvaluator::compute_mean_denominator(const ScoreRow& row) const {
  constexpr double kBinsPerScore = 8;
  constexpr int kBinCount = 256;
  std::array<double, kBinCount> bin_weights{}, bin_counts{};
  for (int64_t j = 0; j < row.keys.size(); ++j) {
    if (row.scores[j] == kHidden) continue;
    const auto bin = static_cast<int>(
        std::min((row.max_score - row.scores[j]) * kBinsPerScore, kBinCount - 1.0));
    bin_weights[bin] += weights_[j];
    ++bin_counts[bin];
  }
  // The mean prefix of descending weights whose ratio is below 1.14 is under 0.52 of their sum.
  constexpr double kMeanFractionOfBin = 0.52;
  double prefix = sink_weight_, sum = 0;
  for (int bin = 0; bin < kBinCount; ++bin) {
    const double fraction = bin + 1 < kBinCount ? kMeanFractionOfBin : 1;
    sum += (bin_counts[bin] * (prefix + fraction * bin_weights[bin])) + bin_weights[bin];
    prefix += bin_weights[bin];
  }
  return std::min(1.0, sum / visible_count_);
}

std::vector<double> LongRowEvaluator::compute_bound(const ScoreRow& row, const double* exact) {
  load_values(row);
  compute_weights(row);
  sum_keys(row);
  add_partial_result_errors();

  const std::span scores(row.scores, row.keys.size());
  const int64_t max_update_count = std::max(count_max_updates(scores.begin(), scores.end()),
                                            count_max_updates(scores.rbegin(), scores.rend()));
  const double key_count = visible_count_;
  const double rescaling =
      terms_.wide_roundoff *
      std::min(key_count, terms_.rescale_roundoffs * max_update_count + key_count / kBlockKeys);
  const double addition = terms_.wide_roundoff * model_.count_sum_roundoffs(visible_count_);
  std::vector<double> bound(width_, HUGE_VAL);
  if (addition + rescaling >= 1) return bound;
  // The computed running sums include all earlier errors.
  const double growth = 1 / (1 - addition - rescaling);
  const OutputBound quotient = model_.get_quotient_bound(
      growth * (denominator_error_ + addition * compute_mean_denominator(row) + rescaling),
      visible_count_);
  const std::vector<RunningSum> running = compute_running_sums();
  for (int64_t d = 0; d < width_; ++d) {
    const double summation = addition * running[d].mean + rescaling * running[d].max;
    bound[d] = quotient.compute_bound(growth * (numerator_errors_[d] + summation), 0, exact[d]);
  }
  return bound;
}

}  // namespace attncheck
