// The backward pass as direct nested loops. It recomputes the softmax, and saves nothing.
#include <numeric>

#include "impl/naive/weights.h"

namespace naive {
namespace {

// A dense float64 copy of the rows of one key head, or of their gradients.
struct KeyRows {
  KeyRows(int64_t row_count, int64_t column_count)
      : columns(column_count), values(row_count * column_count) {}

  double* get_row(int64_t j) { return &values[j * columns]; }

  int64_t columns;
  Vector values;
};

// The gradients that are summed over sequences, heads or queries.
struct ReducedGradients {
  explicit ReducedGradients(const attncheck_call& call)
      : mask(call.dmask.shape[0] * call.dmask.shape[1] * call.dmask.shape[2] * call.dmask.shape[3]),
        mask_view(call.dmask),
        sinks(call.q.shape[1]) {
    mask_view.data = mask.data();
    mask_view.dtype = ATTNCHECK_F64;
  }

  Vector mask;
  attncheck_tensor mask_view;
  Vector sinks;
};

double compute_dot(const Vector& a, const double* b) {
  return std::transform_reduce(a.begin(), a.end(), b, 0.0);
}

void add_scaled(const double* from, double factor, int64_t size, double* to) {
  for (int64_t d = 0; d < size; ++d) to[d] += factor * from[d];
}

class HeadBackward {
 public:
  HeadBackward(const attncheck_call& call, int64_t b, int64_t kv_head)
      : call_(call),
        b_(b),
        kv_head_(kv_head),
        sequence_(call, b),
        k_(sequence_.kv_len, call.k.shape[3]),
        v_(sequence_.kv_len, call.v.shape[3]),
        dk_(k_),
        dv_(v_),
        q_(k_.columns),
        dout_(v_.columns),
        slopes_(sequence_.kv_len),
        dp_(sequence_.kv_len) {
    for (int64_t j = sequence_.kv_begin; j < sequence_.kv_end; ++j) {
      sequence_.key_row(call.k, kv_head, j).load(k_.get_row(j));
      sequence_.key_row(call.v, kv_head, j).load(v_.get_row(j));
    }
  }

  void add_query(int64_t h, int64_t i, ReducedGradients& reduced) {
    sequence_.query_row(call_.q, h, i).load(q_.data());
    sequence_.query_row(call_.dout, h, i).load(dout_.data());
    const double lse = compute_weights(h, i);
    double delta = call_.dlse.data ? -sequence_.query_row(call_.dlse, h, i)[0] : 0;
    for (int64_t j = 0; j < sequence_.kv_len; ++j) {
      if (weights_[j] == 0) continue;
      const double keep_factor = get_keep_factor(call_, b_, h, i, j);
      dp_[j] = keep_factor * compute_dot(dout_, v_.get_row(j));
      delta += weights_[j] * dp_[j];
      add_scaled(dout_.data(), weights_[j] * keep_factor, v_.columns, dv_.get_row(j));
    }
    dq_.assign(k_.columns, 0);
    const attncheck::Row dmask =
        call_.dmask.data ? row(reduced.mask_view, b_, h, i) : attncheck::Row{};
    for (int64_t j = 0; j < sequence_.kv_len; ++j) {
      if (weights_[j] == 0) continue;
      const double ds = weights_[j] * (dp_[j] - delta);
      if (dmask.data) static_cast<double*>(dmask.data)[j * dmask.stride] += ds;
      add_scaled(k_.get_row(j), ds * slopes_[j], k_.columns, dq_.data());
      add_scaled(q_.data(), ds * slopes_[j], k_.columns, dk_.get_row(j));
    }
    if (call_.sinks) reduced.sinks[h] -= std::exp(call_.sinks[h] - lse) * delta;
    if (call_.dq.data) sequence_.query_row(call_.dq, h, i).store(dq_.data());
  }

  void store_key_gradients() {
    for (int64_t j = 0; j < sequence_.kv_len; ++j) {
      if (call_.dk.data) sequence_.key_row(call_.dk, kv_head_, j).store(dk_.get_row(j));
      if (call_.dv.data) sequence_.key_row(call_.dv, kv_head_, j).store(dv_.get_row(j));
    }
  }

 private:
  // Fills `weights_`, and `slopes_` with the derivative of each score by its dot product. Returns
  // the log-sum-exp.
  double compute_weights(int64_t h, int64_t i) {
    fill_bias(call_, b_, h, i, weights_);
    for (int64_t j = 0; j < sequence_.kv_len; ++j) {
      if (weights_[j] == kHidden) continue;
      const double score = call_.scale * compute_dot(q_, k_.get_row(j));
      const double tanh = call_.softcap != 0 ? std::tanh(score / call_.softcap) : 0;
      weights_[j] += call_.softcap != 0 ? call_.softcap * tanh : score;
      slopes_[j] = call_.scale * (1 - tanh * tanh);
    }
    return apply_softmax(weights_, call_.sinks ? call_.sinks[h] : kHidden);
  }

  const attncheck_call& call_;
  int64_t b_, kv_head_;
  Sequence sequence_;
  KeyRows k_, v_, dk_, dv_;
  Vector q_, dout_, slopes_, dp_, weights_, dq_;
};

}  // namespace

void run_backward(const attncheck_call& call) {
  const int64_t group = call.q.shape[1] / call.k.shape[1];
  ReducedGradients reduced(call);
  for (int64_t b = 0; b < call.batch; ++b) {
    for (int64_t kv_head = 0; kv_head < call.k.shape[1]; ++kv_head) {
      HeadBackward head(call, b, kv_head);
      for (int64_t r = 0; r < Sequence(call, b).q_len * group; ++r)
        head.add_query(kv_head * group + r % group, r / group, reduced);
      head.store_key_gradients();
    }
  }
  // Both tensors are contiguous.
  attncheck::Row{call.dmask.data, call.dmask.dtype, std::ssize(reduced.mask), 1}.store(
      reduced.mask.data());
  attncheck::Row{call.dsinks.data, call.dsinks.dtype, call.dsinks.shape[1], 1}.store(
      reduced.sinks.data());
}

}  // namespace naive
