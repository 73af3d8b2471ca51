#include "ci/bench/plain_attention.h"

#include <cmath>
#include <numeric>

#include "spec/dtype.h"
#include "spec/tensor_table.h"

namespace attncheck::bench {
namespace {

double round_to_dtype(Dtype dtype, double value) {
  visit_float_codec(get_dtype_info(dtype).code,
                    [&](auto codec) { value = codec.decode(codec.encode(value)); });
  return value;
}

template <class Real>
std::vector<Real> load_head(const Array& array, int64_t b, int64_t h) {
  const int64_t size = array.get_shape()[3];
  std::vector<Real> values(array.get_shape()[2] * size);
  for (int64_t j = 0; j < array.get_shape()[2]; ++j) array.get_row(b, h, j).load(&values[j * size]);
  return values;
}

template <class Real>
class PlainHead {
 public:
  PlainHead(const Problem& problem, Dtype intermediate_dtype, int64_t b, int64_t h)
      : p_(problem), c_(problem.c), intermediate_dtype_(intermediate_dtype), b_(b), h_(h) {
    for (Real& value : q_) value = round_intermediate(value * c_.scale);
    if (p_.dout.empty()) return;
    dout_ = load_head<Real>(p_.dout, b, h);
    dk_.resize(k_.size());
    dv_.resize(v_.size());
  }

  void add_to_output(const Output& output) {
    for (int64_t i = 0; i < c_.q_len; ++i) {
      if (!compute_weights(i)) continue;
      std::vector<Real> out(c_.v_dim);
      for (int64_t j = 0; j < c_.kv_len; ++j)
        add_scaled(&v_[j * c_.v_dim], apply_dropout(weights_[j], i, j), c_.v_dim, out.data());
      output.out.get_row(b_, h_, i).store(out.data());
      if (!dout_.empty()) differentiate_row(i, output);
    }
    add_to_group_sum(dk_, output.dk);
    add_to_group_sum(dv_, output.dv);
  }

 private:
  Real round_intermediate(double value) const {
    return static_cast<Real>(round_to_dtype(intermediate_dtype_, value));
  }

  Real compute_dot(const Real* a, const Real* b, int64_t size) const {
    return round_intermediate(std::transform_reduce(a, a + size, b, Real{0}));
  }

  static void add_scaled(const Real* from, Real factor, int64_t size, Real* to) {
    for (int64_t d = 0; d < size; ++d) to[d] += factor * from[d];
  }

  Real apply_dropout(Real value, int64_t i, int64_t j) const {
    if (p_.keep.empty()) return value;
    return round_intermediate(value * p_.keep_scale * p_.keep.get_row(b_, h_, i)[j]);
  }

  // Fills `weights_` and `tanh_`. Returns false if query `i` has no visible key and no sink.
  bool compute_weights(int64_t i) {
    p_.mask.write_bias(b_, h_, i, {0, c_.kv_len}, scores_.data());
    const double sink = p_.sinks.empty() ? kHidden : p_.sinks[h_];
    double max_score = sink;
    for (int64_t j = 0; j < c_.kv_len; ++j) {
      if (scores_[j] == kHidden) continue;
      Real score = compute_dot(&q_[i * c_.head_dim], &k_[j * c_.head_dim], c_.head_dim);
      if (c_.softcap > 0) {
        tanh_[j] = round_intermediate(std::tanh(round_intermediate(score / c_.softcap)));
        score = round_intermediate(c_.softcap * tanh_[j]);
      }
      if (c_.alibi) scores_[j] -= p_.slopes[h_] * std::abs(p_.mask.get_query_position(b_, i) - j);
      scores_[j] = round_intermediate(score + scores_[j]);
      max_score = std::max(max_score, scores_[j]);
    }
    if (max_score == kHidden) return false;
    double sum = std::exp(sink - max_score);
    for (double& score : scores_) sum += score = std::exp(static_cast<Real>(score - max_score));
    for (int64_t j = 0; j < c_.kv_len; ++j) weights_[j] = round_intermediate(scores_[j] / sum);
    return true;
  }

  void differentiate_row(int64_t i, const Output& output) {
    const Real* dout = &dout_[i * c_.v_dim];
    std::vector<Real> dp(c_.kv_len), dq(c_.head_dim);
    Real delta = 0;
    for (int64_t j = 0; j < c_.kv_len; ++j) {
      if (weights_[j] == 0) continue;
      add_scaled(dout, apply_dropout(weights_[j], i, j), c_.v_dim, &dv_[j * c_.v_dim]);
      dp[j] = apply_dropout(compute_dot(dout, &v_[j * c_.v_dim], c_.v_dim), i, j);
      delta += weights_[j] * dp[j];
    }
    for (int64_t j = 0; j < c_.kv_len; ++j) {
      if (weights_[j] == 0) continue;
      Real ds = round_intermediate(weights_[j] * (dp[j] - delta));
      if (c_.dmask) {
        const Row dmask = output.dmask.get_row(b_, h_, i);
        dmask.set(j, dmask[j] + ds);
      }
      if (c_.softcap > 0) {
        ds = round_intermediate(round_intermediate(ds * c_.softcap) * (1 - tanh_[j] * tanh_[j]));
        ds = round_intermediate(ds / c_.softcap);
      }
      add_scaled(&k_[j * c_.head_dim], ds, c_.head_dim, dq.data());
      add_scaled(&q_[i * c_.head_dim], ds, c_.head_dim, &dk_[j * c_.head_dim]);
    }
    for (Real& value : dq) value = static_cast<Real>(round_intermediate(value) * c_.scale);
    output.dq.get_row(b_, h_, i).store(dq.data());
  }

  void add_to_group_sum(const std::vector<Real>& gradient, const Array& sums) const {
    for (size_t n = 0; n < gradient.size(); ++n)
      get_row_data(sums, b_, h_ / c_.group, 0)[n] += round_intermediate(gradient[n]);
  }

  const Problem& p_;
  const Case& c_;
  Dtype intermediate_dtype_;
  int64_t b_, h_;
  std::vector<Real> q_ = load_head<Real>(p_.q, b_, h_);  // times the scale
  std::vector<Real> k_ = load_head<Real>(p_.k, b_, h_ / c_.group);
  std::vector<Real> v_ = load_head<Real>(p_.v, b_, h_ / c_.group);
  std::vector<Real> dout_, dk_, dv_;
  // For one query.
  std::vector<double> scores_ = std::vector<double>(c_.kv_len);
  std::vector<Real> weights_ = std::vector<Real>(c_.kv_len);
  std::vector<Real> tanh_ = weights_;
};

}  // namespace

Output compute_plain_attention(const Problem& problem, Dtype intermediate_dtype) {
  const Case& c = problem.c;
  Output output;
  for (const TensorInfo& info : kTensorTable) {
    if (info.result && has_tensor(c, info))
      output.*info.result = Array(ATTNCHECK_F64, get_logical_shape(c, info));
  }
  for_each_row({c.batch, c.heads, 1}, [&](int64_t b, int64_t h, int64_t) {
    if (c.dtype == Dtype::kF64) {
      PlainHead<double>(problem, intermediate_dtype, b, h).add_to_output(output);
    } else {
      PlainHead<float>(problem, intermediate_dtype, b, h).add_to_output(output);
    }
  });
  for (Array* result : {&output.out, &output.dq, &output.dk, &output.dv, &output.dmask})
    *result = round_array_to_dtype(c.dtype, *result);
  return output;
}

Array round_array_to_dtype(Dtype dtype, const Array& values) {
  Array rounded = values;
  auto* first = static_cast<double*>(rounded.get_row(0, 0, 0).data);
  const size_t count = rounded.get_bytes().size() / sizeof(double);
  std::transform(first, first + count, first,
                 [&](double value) { return round_to_dtype(dtype, value); });
  return rounded;
}

}  // namespace attncheck::bench
