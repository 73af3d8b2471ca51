// Attention by online softmax over tiles of keys, with hidden tiles skipped and long rows split.
//
// Tiles and splits start at fixed key slots, so an output row depends bitwise only on its visible
// keys: not on other rows, and not on whether it is computed in a prefill or in a decoding step.
// Each step is a virtual function, so that a derived kernel overrides only the steps that differ.
#pragma once

#include <cstdint>
#include <vector>

#include "attncheck/backend.h"
#include "attncheck/tensor.h"
#include "impl/tiled/lanes.h"

namespace attncheck::tiled {

// The half-open range of slot indices [begin, end).
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool contains(int64_t i) const { return begin <= i && i < end; }
};

inline Span intersect_spans(Span a, Span b) {
  return {a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
}

struct Tiling {
  int64_t queries = 16;
  int64_t keys = 64;     // A multiple of kLanes.
  int64_t split = 1024;  // A multiple of `keys`.
};

// The slot counts of one sequence, and the ranges of its queries and keys that are not padding.
struct Extent {
  int64_t q_len = 0;
  int64_t kv_len = 0;
  Span queries;
  Span keys;
  int64_t prefix_end = 0;  // The slot after the last key of the prefix.
};

template <class Real>
class Kernel {
 public:
  virtual ~Kernel() = default;

  // Throws if `arguments` is inconsistent.
  void run_attention(const attncheck_call& arguments, attncheck_reply& reply);

 protected:
  static constexpr Real kHidden = kMinusInfinity<Real>;

  // One query's row of a tile. `values` holds scores first, and then unnormalized weights.
  struct TileRow {
    int64_t query;
    Span keys;
    Real* values;

    Real& operator[](int64_t key) const { return values[key - keys.begin]; }
    Real* begin() const { return values; }
    Real* end() const { return values + keys.size(); }
  };

  // The softmax state for a subset of a row's keys. `sum` and `out` are scaled by exp(-max).
  struct PartialSoftmax {
    Real max;
    Real sum;
    Real* out;
  };

  // One query of the current block.
  struct QueryState {
    Real* values;
    Span visible;
    PartialSoftmax split;
    PartialSoftmax total;
  };

  // The loops, outermost first.
  virtual void validate_arguments();
  virtual void attend_batch();
  virtual void attend_sequence();
  virtual void attend_head();
  virtual void attend_block();
  virtual void attend_split(Span keys);
  virtual void attend_tile(Span keys);
  // Returns the smallest range containing the block's visible keys. Other tiles are skipped.
  virtual Span get_block_key_range();

  // Memory addressing.
  virtual Extent compute_extent();
  virtual int64_t get_kv_head(int64_t query_head);
  virtual Row get_query_row(const attncheck_tensor& tensor, int64_t i);
  virtual Row get_key_row(const attncheck_tensor& tensor, int64_t j);
  virtual Row get_mask_row(int64_t i);
  virtual void append_to_cache(const attncheck_tensor& rows, const attncheck_tensor& cache);
  virtual void load_panel(const attncheck_tensor& tensor, Span keys, Panel<Real>& panel);
  virtual void load_query(int64_t i, Real* values);

  // Scores.
  virtual int64_t get_position(int64_t i);
  // Returns the keys visible to query `i` under the padding, causal, window and chunk rules.
  virtual Span get_visible_keys(int64_t i);
  // Runs the next six steps.
  virtual void compute_scores(TileRow tile_row);
  virtual void compute_dot_products(TileRow tile_row);
  virtual void apply_softcap(TileRow tile_row);
  virtual void add_alibi(TileRow tile_row);
  virtual void apply_mask(TileRow tile_row);
  virtual void mask_keys_by_label(TileRow tile_row);
  virtual void mask_keys_by_position(TileRow tile_row);

  // Softmax and results.
  virtual void reset_partial(PartialSoftmax& partial);
  virtual void add_sink(PartialSoftmax& total);
  // Runs the next three steps.
  virtual void update_softmax(TileRow tile_row, PartialSoftmax& partial);
  virtual void update_max(PartialSoftmax& partial, Real score);
  virtual void exponentiate_scores(TileRow tile_row, Real max);
  virtual void accumulate_values(TileRow tile_row, PartialSoftmax& partial);
  virtual void merge_split(PartialSoftmax& split, PartialSoftmax& total);
  virtual void write_output(int64_t i, const PartialSoftmax& total);
  virtual void write_lse(int64_t i, const PartialSoftmax& total);
  virtual void write_weights(int64_t i, const PartialSoftmax& total);

  void allocate_buffers();
  int64_t get_head_count() const { return call.q.shape[1]; }
  int64_t get_kv_head_count() const { return call.k.shape[1]; }
  int64_t get_head_dim() const { return call.q.shape[3]; }
  int64_t get_v_dim() const { return call.v.shape[3]; }
  QueryState& get_query_state(int64_t i) { return queries_[i - block.begin]; }
  // Returns the keys of the tile starting at `first`. The last tile is padded to a multiple of
  // kLanes.
  Span get_tile_keys(int64_t first) const {
    return intersect_spans({first, first + tiling.keys}, {0, round_up(extent.keys.end, kLanes)});
  }
  // Returns the buffer for the scores of query `i` against `keys`.
  TileRow get_tile_row(int64_t i, Span keys) {
    return {i, keys, scores_.data() + (i - block.begin) * tiling.keys};
  }

  attncheck_call call{};
  Tiling tiling;

  // The current loop state.
  int64_t sequence = 0;
  Extent extent;
  int64_t head = 0;
  int64_t kv_head = 0;
  Span block;
  Panel<Real> k_panel;
  Panel<Real> v_panel;

 private:
  std::vector<QueryState> queries_;
  std::vector<Real> query_storage_;
  std::vector<Real> scores_;
  std::vector<Real> row_buffer_;  // Holds one row of q, k, v, out or a tile.
  bool merged_splits_ = false;
  bool skipped_tiles_ = false;
};

extern template class Kernel<float>;
extern template class Kernel<double>;

}  // namespace attncheck::tiled
