// The backward pass over blocks of query rows, in the notation of docs/gradient-bound.md. Each
// product that gives a gradient has a twin, of errors and magnitudes, that gives its bound.
#include "oracles/gradient_oracle.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "oracles/gradient_error_model.h"
#include "spec/simd_dispatch.h"
#include "spec/tensor_table.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "oracles/gradient_oracle.cc"
#include "hwy/foreach_target.h"

// These must come after foreach_target.h.
#include "hwy/highway.h"
#include "oracles/score_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::HWY_NAMESPACE {
namespace {

// A recomputed weight above this may overflow in a product, so it has no bound.
constexpr double kMaxWeight = 16;

int64_t round_up_to_vectors(int64_t count) {
  return (count + get_lane_count() - 1) / get_lane_count() * get_lane_count();
}

// Returns 1 for a visible key and 0 for a hidden one, whose weight is -0.
HWY_INLINE Vec get_visibility(Vec weight) {
  return hn::Max(hn::CopySign(broadcast_scalar(1), weight), broadcast_scalar(0));
}

// dk or dv of one key head: a sum over queries of a score-shaped factor times a row of `operand`.
struct KeyGradient {
  // Sums in the results, which are zero, unless their rows need padding to whole vectors.
  void select_head(const Array& values, const Array& bound_values, int64_t b, int64_t kv_head,
                   int64_t column_count) {
    columns = column_count;
    stride = round_up_to_vectors(column_count);
    if (values.empty()) return;
    const int64_t size = values.get_shape()[2] * stride;
    if (stride != columns) padded.assign(2 * size, 0);
    sums = stride == columns ? get_row_data(values, b, kv_head, 0) : padded.data();
    bounds = stride == columns ? get_row_data(bound_values, b, kv_head, 0) : padded.data() + size;
  }

  void reset_operand(int64_t row_count) {
    operand.assign(row_count * stride, 0);
    abs_operand.assign(row_count * stride, 0);
  }

  // Returns the row as float64.
  const double* load_operand_row(int64_t r, const Row& row, double floor) {
    double* values = &operand[r * stride];
    convert_to_double(row, columns, values);
    for (int64_t d = 0; d < columns; ++d) abs_operand[r * stride + d] = std::abs(values[d]) + floor;
    return values;
  }

  // `factors` and `errors` are laid out [key][row], with `width` elements for each key.
  void add_tile(Span tile, const double* factors, const double* errors, int64_t width) {
    const int64_t row_count = std::ssize(operand) / stride;
    multiply_matrices<WriteMode::kAdd>({factors, tile.size(), row_count, width, 1}, operand.data(),
                                       stride, &sums[tile.begin * stride]);
    multiply_matrices<WriteMode::kAdd>({errors, tile.size(), row_count, width, 1},
                                       abs_operand.data(), stride, &bounds[tile.begin * stride]);
  }

  int64_t columns = 0;
  int64_t stride = 0;
  double* sums = nullptr;
  double* bounds = nullptr;
  Buffer padded, operand, abs_operand;
};

class GradientOracle : ScoreBlock {
 public:
  GradientOracle() {
    keeps_tanh_ = true;
    // The block's rows are the inner dimension of the products for dk and dv.
    max_block_vectors_ = 2 * kBlockVectors;
  }

  void fill_reference(const Problem& problem, const Array& kernel_out,
                      const GradientErrorModel& model, GradientReference& result) {
    const Case& c = problem.c;
    kernel_out_ = &kernel_out;
    model_ = &model;
    result_ = &result;
    for (int64_t b = 0; b < c.batch; ++b) {
      for (int64_t kv_head = 0; kv_head < c.kv_heads(); ++kv_head) {
        dk_.select_head(result.value.dk, result.bound.dk, b, kv_head, c.head_dim);
        dv_.select_head(result.value.dv, result.bound.dv, b, kv_head, c.v_dim);
        term_counts_.assign(c.kv_len, 0);
        query_sum_error_ =
            model.forward.get_sum_error(count_active_rows(problem, b, kv_head), c.group * c.q_len);
        for_each_block(problem, b, kv_head, {}, [&]() HWY_ATTR { process_block(); });
        write_key_gradient(dk_, &Output::dk, kv_head, c.scale);
        write_key_gradient(dv_, &Output::dv, kv_head, 1);
      }
    }
  }

 private:
  // Buffers with one number for each row.
  enum GradientBuffer : uint8_t {
    kActive,    // 1 if dout or dlse is not zero in the row, and otherwise 0
    kDotError,  // of dP, for each unit of a value's norm
    kSumDp,     // the sum of w * dP
    kSumWeightAbsDp,
    kSumErrorAbsDp,
    kSumAbsDp,
    kSumValueNorm,  // the sum of w * |v|
    kPerWeight,     // P = kPerWeight * w
    kErrorPerT,     // the error of P is kErrorPerT * t + kErrorPerWeight * w, and underflow
    kErrorPerWeight,
    kDelta,
    kDeltaError,
    kKeySumError,  // of the sum over the row's keys
    kGradientBufferCount
  };
  double* get_buffer(GradientBuffer buffer) { return &gradient_rows_[buffer * width_]; }

  static bool has_gradient(const Problem& problem, int64_t b, int64_t h, int64_t i) {
    const Row dout = problem.dout.get_row(b, h, i);
    for (int64_t d = 0; d < dout.size; ++d) {
      if (dout[d] != 0) return true;
    }
    return !problem.dlse.empty() && problem.dlse.get_row(b, h, i)[0] != 0;
  }

  // Also fills `is_active_`, in the order of the blocks' rows.
  int64_t count_active_rows(const Problem& problem, int64_t b, int64_t kv_head) {
    const int64_t group = problem.c.group;
    is_active_.resize(problem.c.q_len * group);
    for (int64_t r = 0; r < std::ssize(is_active_); ++r)
      is_active_[r] = has_gradient(problem, b, kv_head * group + r % group, r / group);
    return std::ranges::count(is_active_, 1);
  }

  void process_block() {
    const Case& c = problem_->c;
    load_output_gradients();
    const RowError error = prepare_rows(model_->forward);
    for (Buffer* grid : {&t_, &dp_}) resize_grid(*grid);
    value_norms_.resize(c.kv_len);
    for (const Span tile : tiles_) sum_tile(tile, error);
    for (size_t r = 0; r < queries_.size(); ++r) finish_row_sums(r, error);
    for (Buffer* sums : {&dq_, &dq_bound_, &mean_key_}) sums->assign(c.head_dim * width_, 0);
    for (Buffer* buffer :
         {&ds_, &dq_error_, &dk_error_, &weight_, &weight_error_, &common_, &dmask_, &dmask_error_})
      buffer->resize(kTileKeys * width_);
    for (const Span tile : tiles_) accumulate_tile(tile);
    if (!result_->value.dq.empty()) write_query_gradient();
  }

  void load_output_gradients() {
    const Case& c = problem_->c;
    const int64_t row_count = std::ssize(queries_);
    gradient_rows_.assign(kGradientBufferCount * width_, 0);
    dout_.assign(c.v_dim * width_, 0);
    dk_.reset_operand(row_count);
    dv_.reset_operand(row_count);
    for (int64_t r = 0; r < row_count; ++r) {
      const auto [head, index] = queries_[r];
      const double active = is_active_[index * c.group + head % c.group];
      dk_.load_operand_row(r, problem_->q.get_row(b_, head, index), model_->operand_floor);
      const double* dout = dv_.load_operand_row(r, problem_->dout.get_row(b_, head, index),
                                                active * model_->operand_floor);
      for (int64_t d = 0; d < c.v_dim; ++d) dout_[d * width_ + r] = dout[d];
      get_buffer(kActive)[r] = active;
      get_buffer(kDotError)[r] =
          model_->get_dot_error(c.v_dim - std::count(dout, dout + c.v_dim, 0.0)) *
          (compute_norm(dout, c.v_dim) + active * model_->subnormal_floor);
    }
  }

  // Second pass: the weights, dP, and the sums over keys that give delta and its error.
  void sum_tile(Span tile, const RowError& error) {
    const int64_t v_dim = problem_->c.v_dim;
    const int64_t width = width_;
    const double* values = cache_.get_values(tile);
    double* norms = &value_norms_[tile.begin];
    for (int64_t j = 0; j < tile.size(); ++j)
      norms[j] = compute_norm(values + j * v_dim, v_dim) + model_->subnormal_floor;
    const double* weights = get_tile_scores(tile);
    double* errors = get_tile(t_, tile);
    double* dps = get_tile(dp_, tile);
    multiply_matrices<WriteMode::kReplace>({values, tile.size(), v_dim, v_dim, 1}, dout_.data(),
                                           width, dps);
    const double* keep = load_keep_factors(tile);
    for (int64_t r = 0; r < width; r += get_lane_count()) {
      exponentiate_scores(tile, r, error, errors);
      Vec sum_dp = broadcast_scalar(0), weight_abs_dp = sum_dp, error_abs_dp = sum_dp;
      Vec sum_abs_dp = sum_dp, value_norm = sum_dp;
      for (int64_t j = 0, n = r; j < tile.size(); ++j, n += width) {
        const Vec w = load_vector(weights + n);
        Vec dp = hn::Mul(load_vector(dps + n), get_visibility(w));
        if (keep) dp = hn::Mul(dp, load_vector(keep + n));
        store_vector(dp, dps + n);
        sum_dp = hn::MulAdd(w, dp, sum_dp);
        weight_abs_dp = hn::MulAdd(w, hn::Abs(dp), weight_abs_dp);
        error_abs_dp = hn::MulAdd(load_vector(errors + n), hn::Abs(dp), error_abs_dp);
        sum_abs_dp = hn::Add(sum_abs_dp, hn::Abs(dp));
        value_norm = hn::MulAdd(w, broadcast_scalar(norms[j]), value_norm);
      }
      add_to_buffer(sum_dp, get_buffer(kSumDp) + r);
      add_to_buffer(weight_abs_dp, get_buffer(kSumWeightAbsDp) + r);
      add_to_buffer(error_abs_dp, get_buffer(kSumErrorAbsDp) + r);
      add_to_buffer(sum_abs_dp, get_buffer(kSumAbsDp) + r);
      add_to_buffer(value_norm, get_buffer(kSumValueNorm) + r);
    }
  }

  static HWY_INLINE void add_to_buffer(Vec value, double* to) {
    store_vector(hn::Add(load_vector(to), value), to);
  }

  // Computes the factors of a row's weights and of their errors, and delta with its error.
  void finish_row_sums(size_t r, const RowError& error) {
    const Problem& p = *problem_;
    const GradientErrorModel& model = *model_;
    const auto [head, index] = queries_[r];
    const auto visible = static_cast<int64_t>(get_row_buffer(kVisible)[r]);
    const double active = get_buffer(kActive)[r];
    const double sum = get_row_buffer(kSum)[r];
    *get_row_data(result_->max_weight, b_, head, index) = visible > 0 && active > 0 ? 1 / sum : 1;
    if (visible == 0) return;

    const double max_score = get_row_buffer(kMaxScore)[r];
    const double key_sum_error = model.forward.get_sum_error(visible, p.c.kv_len);
    // t includes the errors of the forward pass's sums. They affect a weight only through the lse.
    const double shift = model.forward.compute_lse_bound({visible, get_row_buffer(kT)[r] / sum},
                                                         max_score + std::log(sum)) -
                         key_sum_error - model.forward.get_long_row_terms().partial_roundoff;
    const double error_per_weight = std::expm1(shift) / sum;
    const double error_per_t = error_per_weight + 1 / sum;
    get_buffer(kPerWeight)[r] = 1 / sum;
    get_buffer(kErrorPerT)[r] = error_per_t;
    get_buffer(kErrorPerWeight)[r] = error_per_weight;
    get_buffer(kKeySumError)[r] = key_sum_error;
    get_buffer(kDotError)[r] *= p.keep_scale;

    const double* dout = &dv_.operand[r * dv_.stride];
    const double* out = get_row_data(*kernel_out_, b_, head, index);
    double returned_delta = 0, abs_delta = 0;
    for (int64_t d = 0; d < p.c.v_dim; ++d) {
      const double term = dout[d] == 0 ? 0 : dout[d] * out[d];
      returned_delta += term;
      abs_delta += std::abs(term);
    }
    const double exact_delta = get_buffer(kSumDp)[r] / sum;
    const double dlse = p.dlse.empty() ? 0
                                       : p.dlse.get_row(b_, head, index)[0] *
                                             (p.lse_base_2 ? std::numbers::log2e : 1);
    const double dot_error =
        get_buffer(kDotError)[r] + key_sum_error * compute_norm(dout, p.c.v_dim) * p.keep_scale;
    const double delta_error =
        std::abs(returned_delta - exact_delta) + model.delta_rounding * abs_delta +
        error_per_t * get_buffer(kSumErrorAbsDp)[r] +
        (error_per_weight + model.dp_rounding / sum) * get_buffer(kSumWeightAbsDp)[r] +
        model.weight_underflow * get_buffer(kSumAbsDp)[r] +
        dot_error * get_buffer(kSumValueNorm)[r] / sum + active * model.dp_underflow +
        model.dp_rounding * std::abs(dlse);
    get_buffer(kDelta)[r] = exact_delta - dlse;
    get_buffer(kDeltaError)[r] = delta_error;
    if (result_->value.dsinks.empty()) return;

    // The sink is a key whose value is 0.
    const double sink = p.sinks[head];
    const double weight = std::exp(sink - max_score) / sum;
    const double weight_error = weight * std::expm1(get_row_buffer(kConstant)[r] +
                                                    error.per_score * std::abs(sink) + shift) +
                                model.weight_underflow;
    const double magnitude = std::abs(get_buffer(kDelta)[r]) + delta_error;
    const int64_t row_count = p.c.batch * p.c.q_len;
    const double rounding = model.ds_rounding + model.forward.get_sum_error(row_count, row_count);
    *get_row_data(result_->value.dsinks, 0, head, 0) -= weight * get_buffer(kDelta)[r];
    *get_row_data(result_->bound.dsinks, 0, head, 0) +=
        (weight_error + rounding * (weight + weight_error)) * magnitude + weight * delta_error +
        active * model.ds_underflow;
  }

  // Third pass: adds the terms of `tile` to every gradient and bound.
  void accumulate_tile(Span tile) {
    const double* keep = load_keep_factors(tile);
    for (int64_t r = 0; r < width_; r += get_lane_count()) compute_score_gradients(tile, r, keep);
    if (!result_->value.dv.empty())
      dv_.add_tile(tile, weight_.data(), weight_error_.data(), width_);
    if (!result_->value.dk.empty()) dk_.add_tile(tile, ds_.data(), dk_error_.data(), width_);
    if (!result_->value.dmask.empty()) accumulate_mask_gradient(tile);
    if (result_->value.dq.empty()) return;
    const int64_t dim = problem_->c.head_dim;
    const double* keys = cache_.get_keys(tile);
    const double floor = model_->operand_floor;
    abs_keys_.resize(tile.size() * dim);
    double* HWY_RESTRICT abs_keys = abs_keys_.data();
    for (int64_t n = 0; n < tile.size() * dim; ++n) abs_keys[n] = std::abs(keys[n]) + floor;
    const Matrix transposed{keys, dim, tile.size(), 1, dim};
    multiply_matrices<WriteMode::kAdd>(transposed, ds_.data(), width_, dq_.data());
    multiply_matrices<WriteMode::kAdd>(transposed, common_.data(), width_, mean_key_.data());
    multiply_matrices<WriteMode::kAdd>({abs_keys, dim, tile.size(), 1, dim}, dq_error_.data(),
                                       width_, dq_bound_.data());
  }

  // Fills the tile buffers for the vector of rows that starts at `r`.
  void compute_score_gradients(Span tile, int64_t r, const double* keep) {
    const GradientErrorModel& model = *model_;
    const Case& c = problem_->c;
    const auto load_row = [&](GradientBuffer buffer)
                              HWY_ATTR { return load_vector(get_buffer(buffer) + r); };
    const Vec active = load_row(kActive), per_weight = load_row(kPerWeight);
    const Vec error_per_t = load_row(kErrorPerT), error_per_weight = load_row(kErrorPerWeight);
    const Vec delta = load_row(kDelta), delta_error = load_row(kDeltaError);
    const Vec dot_error = load_row(kDotError);
    const Vec dp_rounding = broadcast_scalar(model.dp_rounding);
    const Vec dp_constant = hn::MulAdd(dp_rounding, hn::Abs(delta),
                                       hn::Mul(active, broadcast_scalar(model.dp_underflow)));
    const Vec dq_rounding = hn::Add(load_row(kKeySumError), broadcast_scalar(model.ds_rounding));
    const double query_error = query_sum_error_ + model.group_rounding;
    const Vec dk_rounding = broadcast_scalar(query_error + model.ds_rounding);
    const Vec dv_rounding = broadcast_scalar(query_error + model.dv_rounding);
    const Vec ds_underflow = hn::Mul(active, broadcast_scalar(model.ds_underflow));
    const Vec weight_underflow = broadcast_scalar(model.weight_underflow);
    const Vec max_ds = broadcast_scalar(model.largest / std::max(1.0, std::abs(c.scale)) /
                                        std::max(1.0, c.softcap));
    const Vec infinity = broadcast_scalar(HUGE_VAL);
    const double* weights = get_tile_scores(tile);
    const double* errors = get_tile(t_, tile);
    const double* dps = get_tile(dp_, tile);
    const double* norms = &value_norms_[tile.begin];
    const bool has_dmask = !result_->value.dmask.empty();
    const int64_t width = width_;
    for (int64_t j = 0, n = r; j < tile.size(); ++j, n += width) {
      const Vec w = load_vector(weights + n);
      const Vec visible = get_visibility(w);
      const auto is_visible = hn::Gt(visible, broadcast_scalar(0));
      const auto store_if_visible = [&](Vec value, Buffer& to) HWY_ATTR {
        store_vector(hn::IfThenElseZero(is_visible, value), &to[n]);
      };
      term_counts_[tile.begin + j] += hn::GetLane(hn::SumOfLanes(kTag, hn::Mul(visible, active)));
      const Vec p = hn::Mul(w, per_weight);
      Vec p_error = hn::MulAdd(load_vector(errors + n), error_per_t,
                               hn::MulAdd(w, error_per_weight, weight_underflow));
      p_error = hn::IfThenElse(hn::Lt(p_error, broadcast_scalar(kMaxWeight)), p_error, infinity);
      const Vec keep_factor = keep ? load_vector(keep + n) : visible;
      store_vector(hn::Mul(p, keep_factor), &weight_[n]);
      store_if_visible(hn::Mul(keep_factor, hn::MulAdd(dv_rounding, hn::Add(p, p_error), p_error)),
                       weight_error_);

      const Vec dp = load_vector(dps + n);
      const Vec dp_error = hn::MulAdd(dot_error, broadcast_scalar(norms[j]),
                                      hn::MulAdd(dp_rounding, hn::Abs(dp), dp_constant));
      const Vec difference = hn::Sub(dp, delta);
      Vec ds = hn::Mul(p, difference);
      // `error` omits `common * delta_error`, whose sign is the same throughout the row.
      Vec error = hn::MulAdd(p_error, hn::Add(hn::Add(hn::Abs(difference), delta_error), dp_error),
                             hn::Mul(p, dp_error));
      Vec common = p;
      const Vec underflow = hn::Mul(visible, ds_underflow);
      if (has_dmask) {
        store_vector(ds, &dmask_[n]);
        store_if_visible(hn::Add(hn::MulAdd(common, delta_error, error), underflow), dmask_error_);
      }
      const Vec uncapped_magnitude = hn::MulAdd(common, delta_error, hn::Abs(ds));
      error = hn::IfThenElse(hn::Lt(hn::Add(uncapped_magnitude, error), max_ds), error, infinity);
      if (c.softcap > 0) {
        const auto [slope, slope_error] = compute_softcap_slope(tile, j, r);
        error = hn::MulAdd(error, hn::Add(slope, slope_error),
                           hn::Mul(uncapped_magnitude, slope_error));
        ds = hn::Mul(ds, slope);
        common = hn::Mul(common, slope);
      }
      const Vec with_common = hn::MulAdd(common, delta_error, error);
      const Vec magnitude = hn::Add(hn::Abs(ds), with_common);
      store_vector(ds, &ds_[n]);
      store_vector(common, &common_[n]);
      store_if_visible(hn::MulAdd(dq_rounding, magnitude, hn::Add(error, underflow)), dq_error_);
      store_if_visible(hn::MulAdd(dk_rounding, magnitude, hn::Add(with_common, underflow)),
                       dk_error_);
    }
  }

  struct Slope {
    Vec value;
    Vec error;
  };

  // The derivative of the softcap, 1 - tanh^2, for key `j` of `tile`.
  HWY_INLINE Slope compute_softcap_slope(Span tile, int64_t j, int64_t r) {
    const Vec one = broadcast_scalar(1);
    const Vec tanh = hn::Abs(load_vector(get_tile(tanh_, tile) + j * width_ + r));
    const Vec slope = hn::NegMulAdd(tanh, tanh, one);
    const Vec key_norm = broadcast_scalar(cache_.get_key_norms(tile)[j] + model_->subnormal_floor);
    const Vec argument_error =
        hn::Div(hn::MulAdd(load_vector(get_row_buffer(kPerKeyNorm) + r), key_norm,
                           load_vector(get_row_buffer(kScoreUnderflow) + r)),
                broadcast_scalar(problem_->c.softcap));
    // Within a distance a <= 1/2, the slope grows by a factor of at most exp(2a) <= 1 + 4a.
    const Vec max_slope =
        hn::IfThenElse(hn::Lt(argument_error, broadcast_scalar(0.5)),
                       hn::Mul(slope, hn::MulAdd(broadcast_scalar(4), argument_error, one)), one);
    const Vec tanh_error = hn::Min(
        hn::MulAdd(argument_error, max_slope, hn::Mul(tanh, broadcast_scalar(model_->tanh_error))),
        broadcast_scalar(2));
    return {slope, hn::MulAdd(tanh_error, hn::Add(hn::Add(tanh, tanh), tanh_error),
                              broadcast_scalar(model_->tanh_error))};
  }

  void accumulate_mask_gradient(Span tile) {
    const Case& c = problem_->c;
    const Shape& shape = result_->value.dmask.get_shape();
    const int64_t term_count =
        c.batch * c.heads * c.q_len * c.kv_len / (shape[0] * shape[1] * shape[2] * shape[3]);
    const double rounding = model_->ds_rounding + get_dtype_info(c.mask_dtype).roundoff +
                            model_->forward.get_sum_error(term_count, term_count);
    const double underflow = get_dtype_info(c.mask_dtype).underflow;
    for (size_t r = 0; r < queries_.size(); ++r) {
      double* sums = get_row_data(result_->value.dmask, b_, queries_[r].head, queries_[r].index);
      double* bounds = get_row_data(result_->bound.dmask, b_, queries_[r].head, queries_[r].index);
      for (int64_t j = 0; j < tile.size(); ++j) {
        const int64_t column = shape[3] == 1 ? 0 : tile.begin + j;
        const double term = dmask_[j * width_ + r], error = dmask_error_[j * width_ + r];
        sums[column] += term;
        if (error != 0) bounds[column] += error + rounding * (std::abs(term) + error) + underflow;
      }
    }
  }

  void write_query_gradient() {
    const Case& c = problem_->c;
    for (size_t r = 0; r < queries_.size(); ++r) {
      double* values = get_row_data(result_->value.dq, b_, queries_[r].head, queries_[r].index);
      double* bounds = get_row_data(result_->bound.dq, b_, queries_[r].head, queries_[r].index);
      const auto term_count =
          static_cast<int64_t>(get_row_buffer(kVisible)[r] * get_buffer(kActive)[r]);
      for (int64_t d = 0, n = static_cast<int64_t>(r); d < c.head_dim; ++d, n += width_) {
        values[d] = c.scale * dq_[n];
        bounds[d] = model_->finish_bound(
            dq_[n], dq_bound_[n] + get_buffer(kDeltaError)[r] * std::abs(mean_key_[n]), c.scale,
            term_count);
      }
    }
  }

  void write_key_gradient(const KeyGradient& gradient, Array Output::* member, int64_t kv_head,
                          double scale) {
    if ((result_->value.*member).empty()) return;
    // A local copy cannot alias the results, so its members stay in registers.
    const GradientErrorModel model = *model_;
    for (int64_t j = 0; j < problem_->c.kv_len; ++j) {
      double* values = get_row_data(result_->value.*member, b_, kv_head, j);
      double* bounds = get_row_data(result_->bound.*member, b_, kv_head, j);
      const auto term_count = static_cast<int64_t>(term_counts_[j]);
      for (int64_t d = 0, n = j * gradient.stride; d < gradient.columns; ++d, ++n) {
        const double sum = gradient.sums[n];
        bounds[d] = model.finish_bound(sum, gradient.bounds[n], scale, term_count);
        values[d] = scale * sum;
      }
    }
  }

  const Array* kernel_out_ = nullptr;
  const GradientErrorModel* model_ = nullptr;
  GradientReference* result_ = nullptr;

  // For one key head.
  KeyGradient dk_, dv_;
  std::vector<uint8_t> is_active_;
  Buffer term_counts_;  // for each key, the active rows that see it
  double query_sum_error_ = 0;
  // For one block.
  Buffer gradient_rows_, dout_, value_norms_, t_, dp_, dq_, dq_bound_, mean_key_;
  // For one tile.
  Buffer ds_, dq_error_, dk_error_, weight_, weight_error_, common_, dmask_, dmask_error_,
      abs_keys_;
};

}  // namespace

void fill_gradient_reference(const Problem& problem, const Array& kernel_out,
                             const GradientErrorModel& model, GradientReference& result) {
  thread_local GradientOracle oracle;
  oracle.fill_reference(problem, kernel_out, model, result);
}

}  // namespace attncheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace attncheck {
ATTNCHECK_SIMD_EXPORT(fill_gradient_reference)
}  // namespace attncheck

#if HWY_ONCE
namespace attncheck {
namespace {

// Adds the final rounding to the bounds of a gradient that is summed over broadcast axes.
void finish_reduced_gradient(const Array& values, const Array& bounds, const DtypeInfo& dtype,
                             const GradientErrorModel& model) {
  for_each_row(values.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const auto* value = static_cast<const double*>(values.get_row(b, h, i).data);
    auto* bound = static_cast<double*>(bounds.get_row(b, h, i).data);
    for (int64_t j = 0; j < values.get_shape()[3]; ++j) {
      if (bound[j] == 0) continue;
      // The bound is NaN where an infinite error of a weight was multiplied by 0.
      const bool may_overflow = !(bound[j] / (2 * model.narrow_roundoff) <= dtype.largest);
      bound[j] = may_overflow
                     ? HUGE_VAL
                     : model.finish_bound(value[j], bound[j], 1, 1) +
                           dtype.roundoff * (std::abs(value[j]) + bound[j]) + dtype.underflow;
    }
  });
}

}  // namespace

GradientReference compute_gradient_reference(const Problem& problem, const Array& kernel_out,
                                             uint32_t precision) {
  const Case& c = problem.c;
  GradientReference result{.max_weight = Array(ATTNCHECK_F64, {c.batch, c.heads, c.q_len, 1})};
  for (const TensorInfo& info : kTensorTable) {
    if (info.role != TensorRole::kInputGradient || !has_tensor(c, info)) continue;
    for (Output* arrays : {&result.value, &result.bound})
      arrays->*info.result = Array(ATTNCHECK_F64, get_logical_shape(c, info));
  }
  const GradientErrorModel model(c, precision);
  ATTNCHECK_SIMD_DISPATCH(fill_gradient_reference)(problem, kernel_out, model, result);
  finish_reduced_gradient(result.value.dmask, result.bound.dmask, get_dtype_info(c.mask_dtype),
                          model);
  finish_reduced_gradient(result.value.dsinks, result.bound.dsinks, get_dtype_info(Dtype::kF32),
                          model);
  return result;
}

}  // namespace attncheck
#endif
