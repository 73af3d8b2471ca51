// Fused attention with an online softmax.
//
// A block processes 16 queries of one head, 4 per warp, and iterates over the keys in tiles of 32.
// Each lane handles one key when computing scores, and one column when accumulating V. All
// intermediates are float32, and the output is rounded once.
#pragma once

#include "sequence.cuh"

extern __shared__ float shared_memory[];

namespace fused {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kLanes;
constexpr int kWarpRows = 4;
constexpr int kBlockRows = kWarps * kWarpRows;
constexpr int kTileKeys = kLanes;
constexpr int kTileColumns = 128;  // Wider heads are loaded in slices of this width.
constexpr int kSplitKeys = 256;

// The partition of a call into blocks, and the layout of each block's shared memory.
struct Plan {
  int heads, head_dim, v_dim;
  int q_len;        // The maximum query count of any sequence.
  int row_blocks;   // The block count along the query axis of a head.
  int splits;       // The block count along the key axis.
  int tile_pitch;   // Odd, so that lanes reading one column of the tile hit different banks.
  float* partials;  // With several splits: [batch, heads, q_len, splits] of Partial.

  __host__ __device__ int get_tile_offset() const { return kBlockRows * head_dim; }
  __host__ __device__ int get_weights_offset() const {
    return get_tile_offset() + kTileKeys * tile_pitch;
  }
  __host__ __device__ int get_sums_offset() const {
    return get_weights_offset() + kBlockRows * kTileKeys;
  }
  __host__ __device__ int get_shared_float_count() const {
    return get_sums_offset() + kBlockRows * v_dim;
  }
};

// The partial softmax result of one query over one split of the keys.
struct Partial {
  static constexpr int kScalarCount = 2;

  __device__ Partial(const Plan& plan, int64_t b, int head, int i, int split)
      : data(plan.partials + (((b * plan.heads + head) * plan.q_len + i) * plan.splits + split) *
                                 (kScalarCount + plan.v_dim)) {}

  __device__ float& get_max_score() const { return data[0]; }
  __device__ float& get_denominator() const { return data[1]; }
  __device__ float& get_weighted_sum(int d) const { return data[kScalarCount + d]; }

  float* data;
};

__device__ inline int get_lane_index() { return threadIdx.x % kLanes; }
__device__ inline int get_warp_index() { return threadIdx.x / kLanes; }

// Returns index % size, and divides `index` by `size`. The grid is one-dimensional because only its
// first axis may exceed 65,535.
__device__ inline int pop_coordinate(unsigned& index, int size) {
  const int coordinate = index % size;
  index /= size;
  return coordinate;
}

__device__ inline float reduce_warp_max(float value) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ inline float reduce_warp_sum(float value) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Returns exp(score - max_score), or 0 for a masked score, since -inf - -inf would be NaN.
__device__ inline float compute_weight(float score, float max_score) {
  return score == kHidden ? 0 : expf(score - max_score);
}

// Called by a whole warp: adds the sink, normalizes and stores row `i`. `denominator` and
// get_weighted_sum(d) are scaled by exp(-max_score).
template <class Sum>
__device__ void store_row(const Sequence& sequence, int head, int i, float max_score,
                          float denominator, Sum get_weighted_sum) {
  const attncheck_call& call = sequence.call;
  const float sink = call.sinks ? call.sinks[head] : kHidden;
  const float final_max = fmaxf(max_score, sink);
  const float rescale = compute_weight(max_score, final_max);
  denominator = denominator * rescale + compute_weight(sink, final_max);
  const Row out = sequence.get_query_row(call.out, head, i);
  for (int d = get_lane_index(); d < call.out.shape[3]; d += kLanes) {
    out.set_element(d, denominator == 0 ? 0 : get_weighted_sum(d) * rescale / denominator);
  }
  if (get_lane_index() != 0) return;
  const float lse = final_max + logf(denominator);
  if (call.lse.data) sequence.get_query_row(call.lse, head, i).set_element(0, lse);
  if (call.saved_lse.data) sequence.get_query_row(call.saved_lse, head, i).set_element(0, lse);
}

// The per-thread state and computation of a block.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): shared memory is small.
class Attention {
 public:
  __device__ Attention(const Sequence& sequence, const Plan& plan, int head, int block_row)
      : call_(sequence.call),
        sequence_(sequence),
        plan_(plan),
        head_(head),
        kv_head_(head / (plan.heads / static_cast<int>(call_.k.shape[1]))),
        block_row_(block_row),
        first_row_(block_row + get_warp_index() * kWarpRows),
        q_(shared_memory + get_warp_index() * kWarpRows * plan.head_dim),
        tile_(shared_memory + plan.get_tile_offset()),
        weights_(shared_memory + plan.get_weights_offset() +
                 get_warp_index() * kWarpRows * kTileKeys),
        sums_(shared_memory + plan.get_sums_offset() + get_warp_index() * kWarpRows * plan.v_dim) {}

  __device__ void attend_split(int split) {
    initialize_rows();
    const Span keys = get_block_key_range(split);
    for (int tile = keys.begin / kTileKeys * kTileKeys; tile < keys.end; tile += kTileKeys) {
      float scores[kWarpRows];
      const bool has_visible_key = fill_bias(tile + get_lane_index(), scores);
      if (!__syncthreads_or(has_visible_key)) continue;
      add_products(tile, scores);
      float rescale[kWarpRows];
      if (has_rows()) update_softmax(scores, rescale);
      add_values(tile, rescale);
    }
    finalize_rows(split);
  }

 private:
  // A warp with no queries still loads tiles, and must reach every barrier.
  __device__ bool has_rows() const { return first_row_ < sequence_.q_len; }

  __device__ void initialize_rows() {
    for (int r = 0; r < kWarpRows; ++r) {
      const int i = first_row_ + r;
      key_ranges_[r] = sequence_.get_key_range(i);
      max_scores_[r] = kHidden;
      denominators_[r] = 0;
      if (!has_rows()) continue;
      const Row q = sequence_.get_query_row(call_.q, head_, i);
      for (int d = get_lane_index(); d < plan_.head_dim; d += kLanes) {
        q_[r * plan_.head_dim + d] = sequence_.queries.contains(i) ? q[d] : 0;
      }
      for (int d = get_lane_index(); d < plan_.v_dim; d += kLanes) sums_[r * plan_.v_dim + d] = 0;
    }
  }

  // Returns the block's key range in `split`. Tiles outside every query's range are skipped.
  __device__ Span get_block_key_range(int split) const {
    Span keys = {sequence_.keys.end, 0};
    for (int i = block_row_; i < block_row_ + kBlockRows && i < sequence_.q_len; ++i) {
      const Span range = sequence_.get_key_range(i);
      if (range.begin < range.end) keys = {min(keys.begin, range.begin), max(keys.end, range.end)};
    }
    if (plan_.splits == 1) return keys;
    return {max(keys.begin, split * kSplitKeys), min(keys.end, (split + 1) * kSplitKeys)};
  }

  // Sets `scores` to the biases of key `j`. Returns whether it is visible to any query of the warp.
  __device__ bool fill_bias(int j, float (&scores)[kWarpRows]) const {
    bool has_visible_key = false;
    for (int r = 0; r < kWarpRows; ++r) {
      scores[r] =
          key_ranges_[r].contains(j) ? sequence_.compute_bias(head_, first_row_ + r, j) : kHidden;
      has_visible_key |= scores[r] != kHidden;
    }
    return has_visible_key;
  }

  // The block copies a slice of K or V into the tile, with 4 threads per key. Slots outside
  // sequence_.keys may hold NaN or have no page, so they are zero-filled without being read.
  __device__ void load_tile(const attncheck_tensor& tensor, const attncheck_tensor& descale,
                            int tile, int column, int width) const {
    constexpr int kThreadsPerKey = kThreads / kTileKeys;
    const int key = threadIdx.x / kThreadsPerKey;
    const int first = threadIdx.x % kThreadsPerKey;
    float* destination = tile_ + key * plan_.tile_pitch;
    __syncthreads();  // Every warp has finished reading the previous tile.
    if (sequence_.keys.contains(tile + key)) {
      const Row source = sequence_.get_key_row(tensor, kv_head_, tile + key);
      const float factor = sequence_.get_descale(descale, kv_head_, tile + key);
      for (int d = first; d < width; d += kThreadsPerKey)
        destination[d] = factor * source[column + d];
    } else {
      for (int d = first; d < width; d += kThreadsPerKey) destination[d] = 0;
    }
    __syncthreads();  // The new contents are complete.
  }

  __device__ void add_products(int tile, float (&scores)[kWarpRows]) const {
    float dots[kWarpRows] = {};
    for (int column = 0; column < plan_.head_dim; column += kTileColumns) {
      const int width = min(kTileColumns, plan_.head_dim - column);
      load_tile(call_.k, call_.k_descale, tile, column, width);
      if (!has_rows()) continue;
      const float* key = tile_ + get_lane_index() * plan_.tile_pitch;
      for (int d = 0; d < width; ++d) {
        for (int r = 0; r < kWarpRows; ++r) dots[r] += q_[r * plan_.head_dim + column + d] * key[d];
      }
    }
    const float scale = call_.scale;
    const float cap = call_.softcap;
    for (int r = 0; r < kWarpRows; ++r) {
      if (scores[r] == kHidden) continue;
      scores[r] += cap != 0 ? cap * tanhf(dots[r] * scale / cap) : dots[r] * scale;
    }
  }

  // Each lane sums the weights of its own keys, so only the maximum is reduced, and only when it
  // increases. The barriers in load_tile() make the weights visible to the other lanes.
  __device__ void update_softmax(const float (&scores)[kWarpRows], float (&rescale)[kWarpRows]) {
    for (int r = 0; r < kWarpRows; ++r) {
      rescale[r] = 1;
      if (key_ranges_[r].begin < key_ranges_[r].end &&
          __any_sync(kAllLanes, scores[r] > max_scores_[r])) {
        const float max_score = reduce_warp_max(scores[r]);
        rescale[r] = compute_weight(max_scores_[r], max_score);
        max_scores_[r] = max_score;
      }
      const float key_weight = compute_weight(scores[r], max_scores_[r]);
      denominators_[r] = denominators_[r] * rescale[r] + key_weight;
      weights_[r * kTileKeys + get_lane_index()] = key_weight;
    }
  }

  __device__ void add_values(int tile, const float (&rescale)[kWarpRows]) const {
    for (int column = 0; column < plan_.v_dim; column += kTileColumns) {
      const int width = min(kTileColumns, plan_.v_dim - column);
      load_tile(call_.v, call_.v_descale, tile, column, width);
      if (!has_rows()) continue;
      for (int d = get_lane_index(); d < width; d += kLanes) {
        float tile_sums[kWarpRows] = {};
        for (int key = 0; key < kTileKeys; ++key) {
          const float value = tile_[key * plan_.tile_pitch + d];
          for (int r = 0; r < kWarpRows; ++r) tile_sums[r] += weights_[r * kTileKeys + key] * value;
        }
        for (int r = 0; r < kWarpRows; ++r) {
          float& sum = sums_[r * plan_.v_dim + column + d];
          sum = sum * rescale[r] + tile_sums[r];
        }
      }
    }
  }

  __device__ void finalize_rows(int split) const {
    for (int r = 0; r < kWarpRows; ++r) {
      const int i = first_row_ + r;
      if (i >= sequence_.q_len) continue;
      const float denominator = reduce_warp_sum(denominators_[r]);
      const float* sums = sums_ + r * plan_.v_dim;
      if (plan_.splits == 1) {
        store_row(sequence_, head_, i, max_scores_[r], denominator, [&](int d) { return sums[d]; });
        continue;
      }
      const Partial partial(plan_, sequence_.b, head_, i, split);
      for (int d = get_lane_index(); d < plan_.v_dim; d += kLanes)
        partial.get_weighted_sum(d) = sums[d];
      if (get_lane_index() == 0) {
        partial.get_max_score() = max_scores_[r];
        partial.get_denominator() = denominator;
      }
    }
  }

  const attncheck_call& call_;
  const Sequence& sequence_;
  const Plan& plan_;
  const int head_, kv_head_;
  const int block_row_, first_row_;  // The first query of the block, and of this warp.

  // Shared memory. tile_ is shared by the block; the other arrays are private to this warp.
  float* const q_;        // [kWarpRows, head_dim]
  float* const tile_;     // [kTileKeys, tile_pitch]
  float* const weights_;  // [kWarpRows, kTileKeys]
  float* const sums_;     // [kWarpRows, v_dim]: the unnormalized weighted sum of V.

  Span key_ranges_[kWarpRows];
  float max_scores_[kWarpRows];    // The running maximum.
  float denominators_[kWarpRows];  // This lane's partial sum, scaled by exp(-max_scores_).
};
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

// A block for each [batch, heads, row_blocks, splits].
static __global__ void __launch_bounds__(kThreads)
    attend_tiles(const __grid_constant__ attncheck_call call, const __grid_constant__ Plan plan) {
  unsigned index = blockIdx.x;
  const int split = pop_coordinate(index, plan.splits);
  const int block_row = pop_coordinate(index, plan.row_blocks) * kBlockRows;
  const int head = pop_coordinate(index, plan.heads);
  const Sequence sequence(call, index);
  if (block_row < sequence.q_len) Attention(sequence, plan, head, block_row).attend_split(split);
}

// A warp for each [batch, heads, q_len].
static __global__ void merge_splits(const __grid_constant__ attncheck_call call,
                                    const __grid_constant__ Plan plan) {
  unsigned index = blockIdx.x;
  const int i = pop_coordinate(index, plan.q_len);
  const int head = pop_coordinate(index, plan.heads);
  const Sequence sequence(call, index);
  if (i >= sequence.q_len) return;
  const auto get_partial = [&](int split) { return Partial(plan, sequence.b, head, i, split); };

  float max_score = kHidden;
  for (int s = get_lane_index(); s < plan.splits; s += kLanes)
    max_score = fmaxf(max_score, get_partial(s).get_max_score());
  max_score = reduce_warp_max(max_score);
  float denominator = 0;
  for (int s = get_lane_index(); s < plan.splits; s += kLanes) {
    denominator += get_partial(s).get_denominator() *
                   compute_weight(get_partial(s).get_max_score(), max_score);
  }
  store_row(sequence, head, i, max_score, reduce_warp_sum(denominator), [&](int d) {
    float sum = 0;
    for (int s = 0; s < plan.splits; ++s)
      sum += get_partial(s).get_weighted_sum(d) *
             compute_weight(get_partial(s).get_max_score(), max_score);
    return sum;
  });
}

// A warp for each new row, [batch, kv_heads, q_len].
static __global__ void append_to_cache(const __grid_constant__ attncheck_call call) {
  unsigned index = blockIdx.x;
  const int i = pop_coordinate(index, call.k_new.shape[2]);
  const int kv_head = pop_coordinate(index, call.k_new.shape[1]);
  const Sequence sequence(call, index);
  const int slot = sequence.keys.end - sequence.q_len + i;
  const auto append_row = [&](const attncheck_tensor& rows, const attncheck_tensor& cache) {
    const Row source(rows, sequence.b, kv_head, i);
    const Row destination = sequence.get_key_row(cache, kv_head, slot);
    for (int d = get_lane_index(); d < rows.shape[3]; d += kLanes)
      destination.set_element(d, source[d]);
  };
  append_row(call.k_new, call.k);
  append_row(call.v_new, call.v);
}

}  // namespace fused
