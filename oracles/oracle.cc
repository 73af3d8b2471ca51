// Plain two-pass softmax over blocks of query rows.
#include "oracles/oracle.h"

#include <algorithm>
#include <cmath>

#include "oracles/error_model.h"
#include "oracles/long_rows.h"
#include "spec/dtype.h"
#include "spec/encoded_inputs.h"
#include "spec/simd_dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "oracles/oracle.cc"
#include "hwy/foreach_target.h"

// These must come after foreach_target.h.
#include "hwy/highway.h"
#include "oracles/score_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::HWY_NAMESPACE {
namespace {

// The long-row bound is evaluated only where it may be below this fraction of the worst case.
constexpr double kMaxLongRowRatio = 0.75;

class BlockOracle : ScoreBlock {
 public:
  void fill_reference(const Problem& problem, const ErrorModel& model, Reference& result) {
    for_each_block(problem, {}, [&]() HWY_ATTR {
      accumulate_weighted_values(model);
      write_rows(model, result);
    });
  }

  void for_each_score_row(const Problem& problem, const RowFilter& filter,
                          const ScoreRowVisitor& visit) {
    std::vector<double> scores;
    for_each_block(problem, filter, [&]() HWY_ATTR {
      for (size_t r = 0; r < queries_.size(); ++r) {
        scores.assign(keys_.size(), kHidden);
        for (const Span tile : tiles_) {
          for (int64_t j = 0; j < tile.size(); ++j)
            scores[tile.begin - keys_.begin + j] = get_tile_scores(tile)[j * width_ + r];
        }
        visit({.b = b_,
               .head = queries_[r].head,
               .index = queries_[r].index,
               .keys = keys_,
               .scores = scores.data(),
               .key_norms = cache_.get_key_norms(keys_),
               .max_score = get_row_buffer(kMaxScore)[r],
               .query_norm = get_row_buffer(kQNorm)[r],
               .product_count = static_cast<int64_t>(get_row_buffer(kProducts)[r])});
      }
    });
  }

 private:
  template <class Visit>
  void for_each_block(const Problem& problem, const RowFilter& filter, Visit visit) {
    for (int64_t b = 0; b < problem.c.batch; ++b) {
      for (int64_t kv_head = 0; kv_head < problem.c.kv_heads(); ++kv_head)
        ScoreBlock::for_each_block(problem, b, kv_head, filter, visit);
    }
  }

  // Second pass: the sums of w, w * v, t and t * |v|, with weights w not yet normalized.
  void accumulate_weighted_values(const ErrorModel& model) {
    const int64_t v_dim = problem_->c.v_dim;
    const RowError error = prepare_rows(model);
    out_.assign(v_dim * width_, 0);
    t_times_v_.assign(v_dim * width_, 0);
    v_sums_.assign(v_dim, 0);
    t_.resize(kTileKeys * width_);
    for (const Span tile : tiles_) {
      for (int64_t r = 0; r < width_; r += get_lane_count())
        exponentiate_scores(tile, r, error, t_.data());
      if (const double* keep = load_keep_factors(tile)) {
        for (int64_t n = 0; n < tile.size() * width_; ++n) {
          get_tile_scores(tile)[n] *= keep[n];
          t_[n] *= keep[n];
        }
      }
      const double* abs_v = cache_.get_abs_values(tile);
      multiply_matrices<WriteMode::kAdd>({cache_.get_values(tile), v_dim, tile.size(), 1, v_dim},
                                         get_tile_scores(tile), width_, out_.data());
      multiply_matrices<WriteMode::kAdd>({abs_v, v_dim, tile.size(), 1, v_dim}, t_.data(), width_,
                                         t_times_v_.data());
      add_rows(abs_v, tile.size(), v_dim, v_sums_.data());
    }
  }

  double get_min_key_norm() const {
    double min_norm = HUGE_VAL;
    for (const Span tile : tiles_) {
      const double* norms = cache_.get_key_norms(tile);
      for (int64_t j = 0; j < tile.size(); ++j) min_norm = std::min(min_norm, norms[j]);
    }
    return min_norm;
  }

  // Fills row r of Reference::min_bound. It equals `bound` if the row is not to be tightened.
  void write_min_bound(const ErrorModel& model, size_t r, double min_key_norm, const double* out,
                       const double* bound, double* min_bound) {
    const int64_t v_dim = problem_->c.v_dim;
    const auto visible = static_cast<int64_t>(get_row_buffer(kVisible)[r]);
    bool may_shrink = false;
    if (model.has_long_row_bound(visible)) {
      const RowError residual = model.get_residual_error(
          get_row_buffer(kQNorm)[r], get_row_buffer(kProducts)[r], get_row_buffer(kSlope)[r]);
      const double from_norm = residual.per_key_norm * min_key_norm;
      const OutputBound floor = model.get_long_row_floor(
          visible,
          from_norm + get_row_buffer(kConstant)[r] + get_row_buffer(kPerCap)[r] * min_key_norm,
          from_norm + residual.constant +
              residual.per_score * std::abs(get_row_buffer(kMaxScore)[r]));
      for (int64_t d = 0; d < v_dim; ++d) {
        const double t_times_v = t_times_v_[d * width_ + r] / get_row_buffer(kSum)[r];
        min_bound[d] = std::min(bound[d], floor.compute_bound(t_times_v, 0, out[d]));
        may_shrink |= min_bound[d] < kMaxLongRowRatio * bound[d];
      }
    }
    if (!may_shrink) std::copy_n(bound, v_dim, min_bound);
  }

  void write_rows(const ErrorModel& model, Reference& result) {
    const double min_key_norm = result.min_bound.empty() ? 0 : get_min_key_norm();
    for (size_t r = 0; r < queries_.size(); ++r) {
      const auto get_output_row = [&](const Array& array) {
        return static_cast<double*>(array.get_row(b_, queries_[r].head, queries_[r].index).data);
      };
      const double sum = get_row_buffer(kSum)[r];
      *get_output_row(result.visible) = get_row_buffer(kVisible)[r];
      *get_output_row(result.lse) = get_row_buffer(kMaxScore)[r] + std::log(sum);
      if (get_row_buffer(kVisible)[r] == 0) continue;
      const RowSums sums{.visible = static_cast<int64_t>(get_row_buffer(kVisible)[r]),
                         .t = get_row_buffer(kT)[r] / sum};
      *get_output_row(result.lse_bound) =
          model.compute_lse_bound(sums, *get_output_row(result.lse));
      double* out = get_output_row(result.out);
      double* bound = get_output_row(result.bound);
      const OutputBound linear = model.compute_output_bound(sums);
      for (int64_t d = 0; d < problem_->c.v_dim; ++d) {
        out[d] = out_[d * width_ + r] / sum;
        bound[d] = linear.compute_bound(t_times_v_[d * width_ + r] / sum, v_sums_[d], out[d]);
      }
      if (!result.min_bound.empty())
        write_min_bound(model, r, min_key_norm, out, bound, get_output_row(result.min_bound));
    }
  }

  Buffer t_, out_, t_times_v_, v_sums_;
};

BlockOracle& get_block_oracle() {
  thread_local BlockOracle oracle;
  return oracle;
}

}  // namespace

void fill_reference(const Problem& problem, const ErrorModel& model, Reference& result) {
  get_block_oracle().fill_reference(problem, model, result);
}

void for_each_score_row(const Problem& problem, const RowFilter& filter,
                        const ScoreRowVisitor& visit) {
  get_block_oracle().for_each_score_row(problem, filter, visit);
}

}  // namespace attncheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace attncheck {
ATTNCHECK_SIMD_EXPORT(fill_reference)
ATTNCHECK_SIMD_EXPORT(for_each_score_row)
}  // namespace attncheck

#if HWY_ONCE
namespace attncheck {

Reference compute_worst_case_reference(const Problem& problem, uint32_t precision) {
  if (needs_decoding(problem))
    return compute_worst_case_reference(decode_inputs(problem), precision);
  const Case& c = problem.c;
  const Array wide(ATTNCHECK_F64, {c.batch, c.heads, c.q_len, c.v_dim});
  const Array narrow(ATTNCHECK_F64, {c.batch, c.heads, c.q_len, 1});
  const ErrorModel model(problem, precision);
  Reference result{wide, wide, narrow, narrow, narrow};
  if (model.has_long_row_bound(c.kv_len)) result.min_bound = wide;
  ATTNCHECK_SIMD_DISPATCH(fill_reference)(problem, model, result);
  return result;
}

void tighten_long_rows(const Problem& problem, uint32_t precision, const RowFilter& filter,
                       Reference& exact) {
  if (exact.min_bound.empty()) return;
  if (needs_decoding(problem))
    return tighten_long_rows(decode_inputs(problem), precision, filter, exact);
  const int64_t v_dim = problem.c.v_dim;
  const auto get_row = [](const Array& array, int64_t b, int64_t h, int64_t i) {
    return static_cast<double*>(array.get_row(b, h, i).data);
  };
  const RowFilter is_selected = [&](int64_t b, int64_t h, int64_t i) {
    const double* bound = get_row(exact.bound, b, h, i);
    return !std::equal(bound, bound + v_dim, get_row(exact.min_bound, b, h, i)) &&
           (!filter || filter(b, h, i));
  };
  LongRowEvaluator evaluator(problem, ErrorModel(problem, precision));
  const ScoreRowVisitor tighten_row = [&](const ScoreRow& row) {
    const std::vector<double> long_row_bound =
        evaluator.compute_bound(row, get_row(exact.out, row.b, row.head, row.index));
    double* bound = get_row(exact.bound, row.b, row.head, row.index);
    double* min_bound = get_row(exact.min_bound, row.b, row.head, row.index);
    for (int64_t d = 0; d < v_dim; ++d) {
      if (long_row_bound[d] < bound[d]) bound[d] = std::max(long_row_bound[d], min_bound[d]);
      min_bound[d] = bound[d];
    }
  };
  ATTNCHECK_SIMD_DISPATCH(for_each_score_row)(problem, is_selected, tighten_row);
}

Reference compute_reference(const Problem& problem, uint32_t precision) {
  Reference result = compute_worst_case_reference(problem, precision);
  tighten_long_rows(problem, precision, {}, result);
  return result;
}

Reference compute_reference_weights(const Problem& problem, uint32_t precision) {
  Problem identity = decode_inputs(problem);
  Case& c = identity.c;
  c.v_dim = c.kv_len;
  identity.v = Array(identity.v.get_dtype(), {c.batch, c.kv_heads(), c.kv_len, c.kv_len});
  for_each_row(identity.v.get_shape(),
               [&](int64_t b, int64_t h, int64_t j) { identity.v.get_row(b, h, j).set(j, 1); });
  // Each column has one non-zero term, so no errors average out.
  return compute_worst_case_reference(identity, precision);
}

}  // namespace attncheck
#endif
