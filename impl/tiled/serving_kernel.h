// The tiled kernel with quantized inputs, latent attention, sparse patterns and rotary embeddings.
// Each step is a virtual function, so that a derived kernel overrides only the steps that differ.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "impl/tiled/training_kernel.h"

namespace attncheck::tiled {

// The words of `takes` that a ServingKernel adds to kTrainingArguments.
inline constexpr const char* kServingArguments =
    "e4m3 e5m2 int8 mxfp8 q8_0 q4_0 mixed_formats fp8_q tensor_descale head_descale token_descale "
    "v_in_k qv indices large_indices block_mask tree_mask rotary_interleaved rotary_half "
    "cache_batch_idx";

// K or V.
struct Cache {
  const attncheck_tensor& codes;
  const attncheck_tensor& descale;
  int32_t format;
  bool is_key;
};

template <class Real>
class ServingKernel : public TrainingKernel<Real> {
 protected:
  using Base = TrainingKernel<Real>;
  using Base::block, Base::call, Base::extent, Base::head, Base::k_panel, Base::kv_head;
  using Base::get_key_row, Base::get_query_row, Base::get_v_dim, Base::kHidden, Base::sequence;
  using Base::tiling, Base::v_panel;
  using typename Base::TileRow;
  using Values = std::span<Real>;
  using Selection = std::span<uint8_t>;  // One flag for each key slot.

  void append_to_cache(const attncheck_tensor& rows, const attncheck_tensor& cache) override;
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel<Real>& panel) override;
  void load_query(int64_t i, Real* values) override;
  void compute_dot_products(TileRow tile_row) override;
  void mask_keys_by_position(TileRow tile_row) override;

  // Quantized inputs.
  virtual void load_codes(const Cache& cache, int64_t j, Values values);
  virtual void apply_descales(const Cache& cache, int64_t j, Values values);
  virtual Row get_descale_row(const Cache& cache, int64_t j);
  virtual Real get_query_descale();

  // Latent attention.
  virtual void load_qv(int64_t i, Values values);
  virtual void add_qv_products(TileRow tile_row);

  // Sparse patterns. Each fills the selection of query `i`, which is initially all zero.
  virtual void select_listed_keys(int64_t i, Selection selection);
  virtual void select_blocks(int64_t i, Selection selection);
  virtual void select_ancestors(int64_t i, Selection selection);
  virtual Row get_index_list(int64_t i);

  // Rotary embeddings.
  virtual void rotate_row(int64_t table_row, Values values);
  virtual void rotate_pair(Real cosine, Real sine, Real& x, Real& y);
  virtual std::pair<int64_t, int64_t> get_pair_columns(int64_t pair);
  virtual int64_t get_query_table_row(int64_t i);
  virtual int64_t get_key_table_row(int64_t i);

  Cache get_cache(bool is_key) const {
    return is_key ? Cache{call.k, call.k_descale, call.k_format, true}
                  : Cache{call.v, call.v_descale, call.v_format, false};
  }
  int64_t get_first_new_slot() const { return extent.keys.end - extent.q_len; }
  int64_t get_pair_count() const { return call.rotary_cos.shape[3]; }
  bool is_sparse() const {
    return call.indices.data || call.block_mask.data || call.tree_mask.data;
  }
  Values get_qv(int64_t i) {
    return Values(qv_rows_).subspan((i - block.begin) * get_v_dim(), get_v_dim());
  }
  Selection get_selection(int64_t i) {
    return Selection(selections_).subspan((i - block.begin) * extent.kv_len, extent.kv_len);
  }

 private:
  std::vector<Real> qv_rows_;
  std::vector<Real> qv_products_;
  std::vector<uint8_t> selections_;
};

extern template class ServingKernel<float>;
extern template class ServingKernel<double>;

}  // namespace attncheck::tiled
