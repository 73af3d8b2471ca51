// The scores and unnormalized weights of a block of query rows, for the forward and the gradient
// oracle. Each vector lane holds one row, so buffers are laid out [key or column][row], and nothing
// needs a transpose or a sum across lanes. Highway includes this once for each instruction set.
#if defined(ATTNCHECK_ORACLES_SCORE_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_ORACLES_SCORE_BLOCK_INL_H
#undef ATTNCHECK_ORACLES_SCORE_BLOCK_INL_H
#else
#define ATTNCHECK_ORACLES_SCORE_BLOCK_INL_H
#endif

#include <algorithm>
#include <array>
#include <vector>

#include "oracles/error_model.h"
#include "oracles/lanes-inl.h"
#include "oracles/oracle.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::HWY_NAMESPACE {

inline constexpr int64_t kTileKeys = 64;                // keys at a time
inline constexpr int64_t kMaxBlockScores = 1 << 22;     // in one block of rows
inline constexpr int64_t kMaxCachedElements = 1 << 21;  // elements of K and V kept as doubles

// One query row of a block.
struct Query {
  int64_t head;
  int64_t index;
};

// Caches a range of the keys and values of one head, converted to double.
class KeyValueCache {
 public:
  void select_head(const Problem& problem, int64_t b, int64_t kv_head, bool reused) {
    problem_ = &problem;
    b_ = b;
    kv_head_ = kv_head;
    cached_ranges_ = {};
    const int64_t width = problem.c.head_dim + 2 * problem.c.v_dim;
    capacity_ =
        reused && problem.c.kv_len * width <= kMaxCachedElements ? problem.c.kv_len : kTileKeys;
  }

  // Each pointer refers to the data of `tile` and is valid until the next call.
  const double* get_keys(Span tile) { return &k_[load_tile(tile, kKeys) * problem_->c.head_dim]; }
  const double* get_key_norms(Span tile) const { return &k_norm_[tile.begin]; }
  const double* get_values(Span tile) { return &v_[load_tile(tile, kValues) * problem_->c.v_dim]; }
  const double* get_abs_values(Span tile) {
    return &abs_v_[load_tile(tile, kValues) * problem_->c.v_dim];
  }

 private:
  enum Part : uint8_t { kKeys, kValues };

  int64_t load_tile(Span tile, Part part) {
    Span& cached_range = cached_ranges_[part];
    if (tile.begin < cached_range.begin || tile.end > cached_range.end) {
      cached_range = capacity_ == kTileKeys ? tile : problem_->mask.sequences[b_].keys;
      if (part == kKeys) load_keys(cached_range);
      if (part == kValues) load_values(cached_range);
    }
    return tile.begin - cached_range.begin;
  }

  void load_keys(Span keys) {
    const int64_t dim = problem_->c.head_dim;
    k_.resize(keys.size() * dim);
    k_norm_.resize(problem_->c.kv_len);
    convert_to_double(problem_->k.get_row(b_, kv_head_, keys.begin), keys.size() * dim, k_.data());
    for (int64_t j = 0; j < keys.size(); ++j)
      k_norm_[keys.begin + j] = compute_norm(&k_[j * dim], dim);
  }

  void load_values(Span keys) {
    const int64_t count = keys.size() * problem_->c.v_dim;
    v_.resize(count);
    abs_v_.resize(count);
    convert_to_double(problem_->v.get_row(b_, kv_head_, keys.begin), count, v_.data());
    for (int64_t i = 0; i < count; ++i) abs_v_[i] = std::abs(v_[i]);
  }

  const Problem* problem_ = nullptr;
  int64_t b_ = 0;
  int64_t kv_head_ = 0;
  int64_t capacity_ = 0;
  std::array<Span, 2> cached_ranges_;
  Buffer k_, k_norm_, v_, abs_v_;
};

// A block of rows that share a key head. It keeps its buffers between problems.
class ScoreBlock {
 protected:
  // Computes the scores of each block of the selected rows of one key head, and calls `visit`.
  template <class Visit>
  void for_each_block(const Problem& problem, int64_t b, int64_t kv_head, const RowFilter& filter,
                      Visit visit) {
    problem_ = &problem;
    b_ = b;
    const Case& c = problem.c;
    const int64_t rows = c.q_len * c.group;
    const int64_t vectors =
        std::clamp<int64_t>(kMaxBlockScores / c.kv_len / get_lane_count(), 1, max_block_vectors_);
    const int64_t block = vectors * get_lane_count();
    cache_.select_head(problem, b, kv_head, rows > block);
    for (int64_t r = 0; r < rows;) {
      queries_.clear();
      for (; r < rows && std::ssize(queries_) < block; ++r) {
        const Query query{kv_head * c.group + r % c.group, r / c.group};
        if (!filter || filter(b, query.head, query.index)) queries_.push_back(query);
      }
      if (queries_.empty()) continue;
      load_queries();
      compute_scores();
      visit();
    }
  }

  // Buffers with one number for each row.
  enum RowBuffer : uint8_t {
    kBegin,
    kEnd,
    kPosition,
    kSlope,
    kQNorm,
    kProducts,
    kMaxScore,
    kVisible,
    kSum,
    kT,
    kPerKeyNorm,
    kPerCap,
    kConstant,
    kScoreUnderflow,
    kRowBufferCount
  };
  double* get_row_buffer(RowBuffer buffer) { return &per_row_[buffer * width_]; }

  void load_queries() {
    const Problem& p = *problem_;
    const auto count = static_cast<int64_t>(queries_.size());
    width_ = (count + get_lane_count() - 1) / get_lane_count() * get_lane_count();
    per_row_.assign(kRowBufferCount * width_, 0);
    q_.assign(p.c.head_dim * width_, 0);
    scratch_row_.resize(std::max({p.c.head_dim, p.c.v_dim, kTileKeys}));
    keys_ = {p.c.kv_len, 0};
    for (int64_t r = 0; r < count; ++r) {
      const auto [head, index] = queries_[r];
      convert_to_double(p.q.get_row(b_, head, index), p.c.head_dim, scratch_row_.data());
      for (int64_t d = 0; d < p.c.head_dim; ++d) q_[d * width_ + r] = scratch_row_[d];
      const Span key_range = p.mask.get_key_range(b_, index);
      if (key_range.size() > 0)
        keys_ = {std::min(keys_.begin, key_range.begin), std::max(keys_.end, key_range.end)};
      get_row_buffer(kBegin)[r] = key_range.begin;
      get_row_buffer(kEnd)[r] = key_range.end;
      get_row_buffer(kPosition)[r] = p.mask.get_query_position(b_, index);
      get_row_buffer(kSlope)[r] = p.slopes.empty() ? 0 : p.slopes[head];
      get_row_buffer(kQNorm)[r] = compute_norm(scratch_row_.data(), p.c.head_dim);
      get_row_buffer(kProducts)[r] =
          p.c.head_dim - std::count(scratch_row_.begin(), scratch_row_.begin() + p.c.head_dim, 0.0);
      get_row_buffer(kMaxScore)[r] = p.sinks.empty() ? kHidden : p.sinks[head];
    }
  }

  // Fills bias_ for a mask that is not banded. Returns whether `tile` is visible to any row.
  bool load_bias(Span tile) {
    bias_.assign(tile.size() * width_, kHidden);
    bool any = false;
    for (size_t r = 0; r < queries_.size(); ++r) {
      problem_->mask.write_bias(b_, queries_[r].head, queries_[r].index, tile, scratch_row_.data());
      for (int64_t j = 0; j < tile.size(); ++j) {
        bias_[j * width_ + r] = scratch_row_[j];
        any |= scratch_row_[j] != kHidden;
      }
    }
    return any;
  }

  // `grid` has one element for each score of the block.
  void resize_grid(Buffer& grid) const {
    grid.resize(std::max<size_t>(grid.size(), keys_.size() * width_));
  }
  double* get_tile(Buffer& grid, Span tile) const {
    return &grid[(tile.begin - keys_.begin) * width_];
  }
  double* get_tile_scores(Span tile) { return get_tile(scores_, tile); }

  // First pass: computes all scores and the maximum of each row.
  void compute_scores() {
    const Case& c = problem_->c;
    resize_grid(scores_);
    if (keeps_tanh_ && c.softcap > 0) resize_grid(tanh_);
    tiles_.clear();
    for (int64_t begin = keys_.begin; begin < keys_.end; begin += kTileKeys) {
      const Span tile{begin, std::min(begin + kTileKeys, keys_.end)};
      if (!problem_->mask.is_banded() && !load_bias(tile)) continue;
      tiles_.push_back(tile);
      multiply_matrices<WriteMode::kReplace>(
          {cache_.get_keys(tile), tile.size(), c.head_dim, c.head_dim, 1}, q_.data(), width_,
          get_tile_scores(tile));
      for (int64_t r = 0; r < width_; r += get_lane_count()) finish_scores(tile, r);
    }
  }

  // Converts the dot products of `tile` to scores, for the vector of rows that starts at `r`.
  void finish_scores(Span tile, int64_t r) {
    const Problem& p = *problem_;
    const Vec begin = load_vector(get_row_buffer(kBegin) + r);
    const Vec end = load_vector(get_row_buffer(kEnd) + r);
    const Vec position = load_vector(get_row_buffer(kPosition) + r);
    const Vec slope = load_vector(get_row_buffer(kSlope) + r);
    const Vec scale = broadcast_scalar(p.c.scale);
    const double softcap = p.c.softcap;
    const bool has_alibi = !p.slopes.empty();
    const double* bias = p.mask.is_banded() ? nullptr : &bias_[r];
    Vec max_score = load_vector(get_row_buffer(kMaxScore) + r);
    Vec visible = load_vector(get_row_buffer(kVisible) + r);
    double* scores = get_tile_scores(tile) + r;
    double* tanh = keeps_tanh_ && softcap > 0 ? get_tile(tanh_, tile) + r : nullptr;
    const int64_t width = width_;
    for (int64_t j = 0; j < tile.size(); ++j) {
      const Vec slot = broadcast_scalar(static_cast<double>(tile.begin + j));
      Vec s = hn::Mul(load_vector(scores + j * width), scale);
      if (softcap > 0) {
        s = hn::CallTanh(kTag, hn::Div(s, broadcast_scalar(softcap)));
        if (tanh) store_vector(s, tanh + j * width);
        s = hn::Mul(broadcast_scalar(softcap), s);
      }
      auto is_visible = hn::And(hn::Ge(slot, begin), hn::Lt(slot, end));
      if (bias) {
        const Vec bias_value = load_vector(bias + j * width);
        is_visible = hn::Ne(bias_value, broadcast_scalar(kHidden));
        s = hn::Add(s, bias_value);
      }
      if (has_alibi) {
        const Vec distance = hn::Sub(position, slot);
        s = hn::NegMulAdd(slope, p.signed_alibi ? distance : hn::Abs(distance), s);
      }
      s = hn::IfThenElse(is_visible, s, broadcast_scalar(kHidden));
      max_score = hn::Max(max_score, s);
      visible = hn::Add(visible, hn::IfThenElseZero(is_visible, broadcast_scalar(1)));
      store_vector(s, scores + j * width);
    }
    store_vector(max_score, get_row_buffer(kMaxScore) + r);
    store_vector(visible, get_row_buffer(kVisible) + r);
  }

  // Fills the row buffers that exponentiate_scores() reads, and adds the sinks to the sums. Returns
  // the error terms that are the same for every row.
  RowError prepare_rows(const ErrorModel& model) {
    RowError error;
    for (size_t r = 0; r < queries_.size(); ++r) {
      double& max_score = get_row_buffer(kMaxScore)[r];
      if (max_score == kHidden) max_score = 0;
      error = model.compute_row_error(get_row_buffer(kQNorm)[r], get_row_buffer(kProducts)[r],
                                      get_row_buffer(kVisible)[r], get_row_buffer(kSlope)[r]);
      get_row_buffer(kPerKeyNorm)[r] = error.per_key_norm;
      get_row_buffer(kPerCap)[r] = error.per_cap;
      get_row_buffer(kScoreUnderflow)[r] = error.score_underflow;
      get_row_buffer(kConstant)[r] = error.constant + error.per_score * std::abs(max_score);
      if (problem_->sinks.empty()) continue;
      const double sink = problem_->sinks[queries_[r].head];
      get_row_buffer(kSum)[r] = std::exp(sink - max_score);
      get_row_buffer(kT)[r] =
          get_row_buffer(kSum)[r] *
          std::expm1(get_row_buffer(kConstant)[r] + error.per_score * std::abs(sink));
    }
    return error;
  }

  // Turns scores into w in place, and fills `tile_errors` with t, an upper limit on
  // w * (exp(x) - 1). A hidden key gets -0, which distinguishes it from a weight that underflows.
  void exponentiate_scores(Span tile, int64_t r, const RowError& error, double* tile_errors) {
    const Vec max_score = load_vector(get_row_buffer(kMaxScore) + r);
    const Vec per_key_norm = load_vector(get_row_buffer(kPerKeyNorm) + r);
    const Vec per_cap = load_vector(get_row_buffer(kPerCap) + r);
    const Vec constant = load_vector(get_row_buffer(kConstant) + r);
    const Vec per_score = broadcast_scalar(error.per_score);
    const Vec cap = broadcast_scalar(error.cap);
    Vec sum = load_vector(get_row_buffer(kSum) + r);
    Vec t_sum = load_vector(get_row_buffer(kT) + r);
    double* scores = get_tile_scores(tile) + r;
    double* ts = tile_errors + r;
    const double* k_norm = cache_.get_key_norms(tile);
    const int64_t width = width_;
    for (int64_t j = 0; j < tile.size(); ++j) {
      const Vec s = load_vector(scores + j * width);
      const auto hidden = hn::Eq(s, broadcast_scalar(kHidden));
      const Vec shifted_score = hn::Sub(s, max_score);
      const Vec w = compute_exp_or_zero(shifted_score);
      Vec x = hn::MulAdd(per_key_norm, broadcast_scalar(k_norm[j]),
                         hn::MulAdd(per_score, hn::Abs(s), constant));
      x = hn::IfThenZeroElse(
          hidden, hn::Add(x, hn::Min(hn::Mul(per_cap, broadcast_scalar(k_norm[j])), cap)));
      // exp(x) - 1 is below x + x^2 for x up to 1, and always below x * exp(x).
      Vec t = hn::Mul(w, hn::MulAdd(x, x, x));
      if (const auto large = hn::Gt(x, broadcast_scalar(1)); !hn::AllFalse(kTag, large)) {
        t = hn::IfThenElse(large,
                           hn::Mul(x, compute_exp_or_zero(hn::Min(hn::Add(shifted_score, x),
                                                                  broadcast_scalar(100)))),
                           t);
      }
      sum = hn::Add(sum, w);
      t_sum = hn::Add(t_sum, t);
      store_vector(hn::IfThenElse(hidden, broadcast_scalar(-0.0), w), scores + j * width);
      store_vector(t, ts + j * width);
    }
    store_vector(sum, get_row_buffer(kSum) + r);
    store_vector(t_sum, get_row_buffer(kT) + r);
  }

  // Returns dropout's factor for each weight of `tile`, or nullptr if there is no dropout.
  const double* load_keep_factors(Span tile) {
    if (problem_->keep.empty()) return nullptr;
    keep_.assign(tile.size() * width_, 0);
    for (size_t r = 0; r < queries_.size(); ++r) {
      problem_->keep.get_row(b_, queries_[r].head, queries_[r].index)
          .load(scratch_row_.data(), tile.begin, tile.size());
      for (int64_t j = 0; j < tile.size(); ++j)
        keep_[j * width_ + r] = scratch_row_[j] * problem_->keep_scale;
    }
    return keep_.data();
  }

  bool keeps_tanh_ = false;  // whether `tanh_` receives the softcap's tanh of each score
  int64_t max_block_vectors_ = kBlockVectors;
  const Problem* problem_ = nullptr;
  int64_t b_ = 0;
  int64_t width_ = 0;  // rows in the block, rounded up to whole vectors
  Span keys_;          // union of the key ranges of the block's rows
  std::vector<Query> queries_;
  std::vector<Span> tiles_;  // tiles with at least one visible key
  KeyValueCache cache_;
  Buffer per_row_, scratch_row_, q_, bias_, scores_, tanh_, keep_;
};

}  // namespace attncheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
