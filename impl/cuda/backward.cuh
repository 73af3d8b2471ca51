// The backward pass. It recomputes the weights from the saved log-sum-exp.
//
// A block owns one row of dq, or one row of dk and dv, so it needs no atomics and is deterministic.
// It iterates over the other axis in tiles. Each thread handles one query-key pair of a tile when
// computing factors, and one column when accumulating rows.
#pragma once

#include "kernels.cuh"

namespace fused {

constexpr int kTilePairs = 2 * kLanes;  // Also the thread count of a block.

struct BackwardPlan {
  int heads, kv_heads, head_dim, v_dim;
  int q_len, kv_len;  // The maximum slot counts of any sequence.
  float* deltas;      // [batch, heads, q_len]: dout . out - dlse

  __host__ __device__ int get_shared_float_count() const {
    return 2 * kTilePairs + head_dim + v_dim;
  }
  __device__ float& get_delta(int64_t b, int head, int i) const {
    return deltas[(b * heads + head) * q_len + i];
  }
};

__device__ inline float compute_dot(const Row& a, const Row& b, int size) {
  float sum = 0;
  for (int d = 0; d < size; ++d) sum += a[d] * b[d];
  return sum;
}

// The factors of one query-key pair. Both are 0 if the key is masked.
struct PairFactors {
  float weight = 0;
  float dot_gradient = 0;  // The gradient of q . k.
};

__device__ inline PairFactors compute_pair_factors(const Sequence& sequence,
                                                   const BackwardPlan& plan, int head, int i,
                                                   int j) {
  const attncheck_call& call = sequence.call;
  if (!sequence.get_key_range(i).contains(j)) return {};
  const float bias = sequence.compute_bias(head, i, j);
  if (bias == kHidden) return {};
  const auto compute_row_dot = [&](const attncheck_tensor& queries, const attncheck_tensor& keys) {
    return compute_dot(sequence.get_query_row(queries, head, i),
                       sequence.get_key_row(keys, head / (plan.heads / plan.kv_heads), j),
                       keys.shape[3]);
  };
  const float scale = call.scale;
  const float cap = call.softcap;
  float score = compute_row_dot(call.q, call.k) * scale;
  float slope = scale;
  if (cap != 0) {
    const float ratio = tanhf(score / cap);
    score = cap * ratio;
    slope *= 1 - ratio * ratio;
  }
  const float lse = sequence.get_query_row(call.saved_lse, head, i)[0];
  const float weight = compute_weight(bias + score, lse);
  const float dp = compute_row_dot(call.dout, call.v);
  return {weight, weight * (dp - plan.get_delta(sequence.b, head, i)) * slope};
}

// A weighted sum of rows, in shared memory. Column d belongs to thread d % kTilePairs.
class RowSum {
 public:
  // `memory` has kTilePairs + `size` elements.
  __device__ RowSum(float* memory, int size)
      : factors_(memory), sums_(memory + kTilePairs), size_(size) {
    for (int d = threadIdx.x; d < size_; d += kTilePairs) sums_[d] = 0;
  }

  __device__ void set_thread_factor(float factor) const { factors_[threadIdx.x] = factor; }

  // Adds get_row(t) times the factor of thread t. A row whose factor is 0 is not read.
  template <class GetRow>
  __device__ void add_tile(GetRow get_row) const {
    if (static_cast<int>(threadIdx.x) >= size_) return;
    for (int t = 0; t < kTilePairs; ++t) {
      if (factors_[t] == 0) continue;
      const Row row = get_row(t);
      for (int d = threadIdx.x; d < size_; d += kTilePairs) sums_[d] += factors_[t] * row[d];
    }
  }

  __device__ void store_sums(const Row& destination) const {
    for (int d = threadIdx.x; d < size_; d += kTilePairs) destination.set_element(d, sums_[d]);
  }

 private:
  float* factors_;
  float* sums_;
  int size_;
};

// A warp for each [batch, heads, row_blocks], and a lane for each query.
static __global__ void compute_deltas(const __grid_constant__ attncheck_call call,
                                      const __grid_constant__ BackwardPlan plan, int row_blocks) {
  unsigned index = blockIdx.x;
  const int i = pop_coordinate(index, row_blocks) * kLanes + get_lane_index();
  const int head = pop_coordinate(index, plan.heads);
  const Sequence sequence(call, index);
  if (!sequence.queries.contains(i)) return;
  const float dlse = call.dlse.data ? sequence.get_query_row(call.dlse, head, i)[0] : 0;
  plan.get_delta(sequence.b, head, i) =
      compute_dot(sequence.get_query_row(call.dout, head, i),
                  sequence.get_query_row(call.out, head, i), plan.v_dim) -
      dlse;
}

// A block for each [batch, heads, q_len].
static __global__ void compute_query_gradients(const __grid_constant__ attncheck_call call,
                                               const __grid_constant__ BackwardPlan plan) {
  unsigned index = blockIdx.x;
  const int i = pop_coordinate(index, plan.q_len);
  const int head = pop_coordinate(index, plan.heads);
  const int kv_head = head / (plan.heads / plan.kv_heads);
  const Sequence sequence(call, index);
  if (i >= sequence.q_len) return;
  const RowSum dq(shared_memory, plan.head_dim);
  const Span keys = sequence.get_key_range(i);
  for (int tile = keys.begin; tile < keys.end; tile += kTilePairs) {
    const int j = tile + threadIdx.x;
    dq.set_thread_factor(compute_pair_factors(sequence, plan, head, i, j).dot_gradient);
    __syncthreads();  // The factors of dq are complete.
    dq.add_tile([&](int t) { return sequence.get_key_row(call.k, kv_head, tile + t); });
    __syncthreads();  // Every warp has finished reading them.
  }
  dq.store_sums(sequence.get_query_row(call.dq, head, i));
}

// A block for each [batch, kv_heads, kv_len].
static __global__ void compute_key_gradients(const __grid_constant__ attncheck_call call,
                                             const __grid_constant__ BackwardPlan plan) {
  unsigned index = blockIdx.x;
  const int j = pop_coordinate(index, plan.kv_len);
  const int kv_head = pop_coordinate(index, plan.kv_heads);
  const Sequence sequence(call, index);
  if (j >= sequence.kv_len) return;
  const RowSum dk(shared_memory, plan.head_dim);
  const RowSum dv(shared_memory + kTilePairs + plan.head_dim, plan.v_dim);
  // Row r is query r / group of the group's head r % group.
  const int group = plan.heads / plan.kv_heads;
  const auto get_head = [&](int r) { return kv_head * group + r % group; };
  const auto get_row = [&](const attncheck_tensor& tensor, int r) {
    return sequence.get_query_row(tensor, get_head(r), r / group);
  };
  for (int tile = 0; tile < sequence.q_len * group; tile += kTilePairs) {
    const int r = tile + threadIdx.x;
    const PairFactors pair = compute_pair_factors(sequence, plan, get_head(r), r / group, j);
    dk.set_thread_factor(pair.dot_gradient);
    dv.set_thread_factor(pair.weight);
    if (!__syncthreads_or(pair.weight != 0)) continue;
    if (call.dk.data) dk.add_tile([&](int t) { return get_row(call.q, tile + t); });
    if (call.dv.data) dv.add_tile([&](int t) { return get_row(call.dout, tile + t); });
    __syncthreads();  // Every warp has finished reading the factors.
  }
  if (call.dk.data) dk.store_sums(sequence.get_key_row(call.dk, kv_head, j));
  if (call.dv.data) dv.store_sums(sequence.get_key_row(call.dv, kv_head, j));
}

// A warp for each head. The sink is a key whose value is 0.
static __global__ void compute_sink_gradients(const __grid_constant__ attncheck_call call,
                                              const __grid_constant__ BackwardPlan plan) {
  const int head = blockIdx.x;
  float sum = 0;
  for (int b = 0; b < call.batch; ++b) {
    const Sequence sequence(call, b);
    for (int i = sequence.queries.begin + get_lane_index(); i < sequence.queries.end; i += kLanes) {
      const float lse = sequence.get_query_row(call.saved_lse, head, i)[0];
      sum -= compute_weight(call.sinks[head], lse) * plan.get_delta(b, head, i);
    }
  }
  sum = reduce_warp_sum(sum);
  if (get_lane_index() == 0) Row(call.dsinks, 0, head, 0).set_element(0, sum);
}

}  // namespace fused
