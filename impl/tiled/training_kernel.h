// The tiled kernel with dropout and a backward pass. As in FlashAttention, the forward pass saves
// only its output and log-sum-exp, and the backward pass recomputes the weights tile by tile:
//
//   P = exp(S - lse)    dP = dO V^T    delta = dO . O - dlse    dS = P * (dP - delta)
//   dV = P^T dO         dQ = scale dS K                         dK = scale dS^T Q
//
// Each step is a virtual function, so that a derived kernel overrides only the steps that differ.
#pragma once

#include <cstdint>
#include <vector>

#include "impl/tiled/kernel.h"

namespace attncheck::tiled {

// The `takes` of a backend that runs a TrainingKernel.
inline constexpr const char* kTrainingArguments =
    "all backward grad_subsets dout_strides dmask dsinks dlse dropout";

template <class Real>
class TrainingKernel : public Kernel<Real> {
 protected:
  using Base = Kernel<Real>;
  using Base::block, Base::call, Base::extent, Base::head, Base::k_panel, Base::kv_head;
  using Base::get_head_count, Base::get_head_dim, Base::get_kv_head_count, Base::get_v_dim;
  using Base::get_key_row, Base::get_query_row, Base::get_query_state, Base::get_tile_row;
  using Base::kHidden, Base::sequence, Base::tiling, Base::v_panel;
  using typename Base::PartialSoftmax;
  using typename Base::TileRow;

  // The backward pass's state for one query of the current block.
  struct QueryGradient {
    Real* query;  // The factor of dK, which load_query() does not affect.
    Real* dout;
    Real* dq;  // Not yet scaled. Like the two above, the rows of a block are consecutive.
    Real lse;  // +inf in a row with no visible key, so that its weights are 0.
    Real delta;
  };

  // The forward pass.
  void attend_batch() override;
  void apply_softcap(TileRow tile_row) override;
  void accumulate_values(TileRow tile_row, PartialSoftmax& partial) override;
  void write_output(int64_t i, const PartialSoftmax& total) override;
  // Adds the product of the weights that dropout kept with V to `out`.
  virtual void multiply_values(TileRow weights, Real* out);
  virtual void save_lse(int64_t i, const PartialSoftmax& total);

  // Dropout, in both passes. The decisions of a row are a counter-based stream of random bits.
  virtual uint64_t get_dropout_stream(int64_t i);
  virtual double get_keep_probability();
  virtual Real get_keep_scale();
  // Sets each element to 0 or to get_keep_scale().
  virtual void fill_keep_factors(TileRow factors);

  // The loops of the backward pass, outermost first.
  virtual void differentiate_batch();
  virtual void differentiate_kv_head();
  virtual void differentiate_head();
  virtual void differentiate_block();
  virtual void differentiate_tile(Span keys);
  // Leaves the kept weights in get_tile_row(), and dS in get_gradient_row().
  virtual void differentiate_row(int64_t i, Span keys);

  // The state of a query.
  virtual void load_query_gradient(int64_t i);
  virtual Real load_lse(int64_t i);
  virtual Real compute_delta(int64_t i);
  virtual Real load_lse_gradient(int64_t i);

  // The steps of one row of a tile. `gradients` holds dP first, and then dS.
  virtual void recompute_weights(TileRow weights);
  virtual void compute_weight_gradients(TileRow gradients);
  virtual void compute_score_gradients(TileRow weights, TileRow gradients);
  virtual void apply_softcap_derivative(TileRow gradients);

  // Sums.
  virtual void accumulate_query_gradient(TileRow gradients);
  virtual void accumulate_key_gradient(Span keys);
  virtual void accumulate_value_gradient(Span keys);
  virtual void accumulate_mask_gradient(TileRow gradients);
  virtual void accumulate_sink_gradient(int64_t i);
  // Adds the transpose of a tile, whose first row is `factors`, times the block's `rows` to `sums`.
  virtual void add_transposed_product(TileRow factors, const Real* rows, int64_t dim,
                                      Panel<Real>& sums);

  // Results.
  virtual void write_query_gradient(int64_t i);
  // Writes `sums` times `factor` to the slots `keys` of `tensor`, which is dk or dv.
  virtual void write_key_gradient(const attncheck_tensor& tensor, Span keys, Panel<Real>& sums,
                                  Real factor);

  int64_t get_group_size() const { return get_head_count() / get_kv_head_count(); }
  QueryGradient& get_query_gradient(int64_t i) { return query_gradients_[i - block.begin]; }
  TileRow get_gradient_row(int64_t i, Span keys) {
    return {i, keys, gradient_tile_.data() + (i - block.begin) * tiling.keys};
  }
  // Calls fill_keep_factors() on a buffer that is valid until the next call.
  TileRow compute_keep_factors(int64_t i, Span keys);

  // The sums of the current key head. dK is not yet scaled.
  Panel<Real> dk_panel;
  Panel<Real> dv_panel;
  std::vector<Real> dmask_sums;  // In the layout of call.dmask.
  std::vector<Real> dsinks_sums;
  std::vector<Real> softcap_tanh;  // For the row that compute_scores() computed last.

 private:
  void allocate_gradient_buffers();

  std::vector<QueryGradient> query_gradients_;
  std::vector<Real> query_gradient_storage_;
  std::vector<Real> gradient_tile_;
  std::vector<Real> keep_factors_;
  std::vector<Real> gradient_row_buffer_;  // Holds one row of out, dk or dv.
};

extern template class TrainingKernel<float>;
extern template class TrainingKernel<double>;

}  // namespace attncheck::tiled
