#include "impl/tiled/training_kernel.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/hash.h"

namespace attncheck::tiled {
namespace {

template <class TileRow>
void multiply_elements(TileRow values, TileRow factors) {
  for (int64_t j = 0; j < values.keys.size(); ++j) values.values[j] *= factors.values[j];
}

int64_t count_elements(const attncheck_tensor& tensor) {
  return tensor.shape[0] * tensor.shape[1] * tensor.shape[2] * tensor.shape[3];
}

template <class Real>
void store_contiguous(const std::vector<Real>& values, const attncheck_tensor& tensor) {
  Row{tensor.data, tensor.dtype, std::ssize(values), 1}.store(values.data());
}

}  // namespace

// The forward pass.

template <class Real>
void TrainingKernel<Real>::attend_batch() {
  if (call.dropout > 0) keep_factors_.resize(tiling.keys);
  if (call.is_backward) return differentiate_batch();
  Base::attend_batch();
}

template <class Real>
void TrainingKernel<Real>::apply_softcap(TileRow tile_row) {
  Base::apply_softcap(tile_row);
  if (!call.is_backward) return;
  const auto limit = static_cast<Real>(call.softcap);
  for (int64_t j = 0; j < tile_row.keys.size(); ++j) softcap_tanh[j] = tile_row.values[j] / limit;
}

template <class Real>
void TrainingKernel<Real>::accumulate_values(TileRow tile_row, PartialSoftmax& partial) {
  partial.sum += compute_sum(tile_row.values, tile_row.keys.size());
  if (call.dropout > 0)
    multiply_elements(tile_row, compute_keep_factors(tile_row.query, tile_row.keys));
  multiply_values(tile_row, partial.out);
}

template <class Real>
void TrainingKernel<Real>::multiply_values(TileRow weights, Real* out) {
  v_panel.add_weighted_values(weights.values, weights.keys.begin, weights.keys.size(), out);
}

template <class Real>
void TrainingKernel<Real>::write_output(int64_t i, const PartialSoftmax& total) {
  Base::write_output(i, total);
  if (call.gradients != 0) save_lse(i, total);
}

template <class Real>
void TrainingKernel<Real>::save_lse(int64_t i, const PartialSoftmax& total) {
  get_query_row(call.saved_lse, i).set(0, total.max + std::log(total.sum));
}

// Dropout.

template <class Real>
uint64_t TrainingKernel<Real>::get_dropout_stream(int64_t i) {
  return compute_hash(call.dropout_seed, call.dropout_call, sequence, head, i);
}

template <class Real>
double TrainingKernel<Real>::get_keep_probability() {
  return 1 - call.dropout;
}

template <class Real>
Real TrainingKernel<Real>::get_keep_scale() {
  return static_cast<Real>(1 / (1 - call.dropout));
}

template <class Real>
void TrainingKernel<Real>::fill_keep_factors(TileRow factors) {
  Rng rng(get_dropout_stream(factors.query) + factors.keys.begin * kGoldenGamma);
  const double probability = get_keep_probability();
  const Real scale = get_keep_scale();
  for (Real& factor : factors) factor = rng.sample_bernoulli(probability) ? scale : 0;
}

template <class Real>
auto TrainingKernel<Real>::compute_keep_factors(int64_t i, Span keys) -> TileRow {
  const TileRow factors{i, keys, keep_factors_.data()};
  fill_keep_factors(factors);
  return factors;
}

// The loops of the backward pass.

template <class Real>
void TrainingKernel<Real>::allocate_gradient_buffers() {
  const int64_t count = std::min(tiling.queries, call.q.shape[2]);
  query_gradient_storage_.resize(count * (2 * get_head_dim() + get_v_dim()));
  query_gradients_.resize(count);
  // The queries form one matrix, and so do the rows of dout.
  Real* queries = query_gradient_storage_.data();
  for (int64_t r = 0; r < count; ++r) {
    query_gradients_[r].query = queries + r * get_head_dim();
    query_gradients_[r].dq = queries + (count + r) * get_head_dim();
    query_gradients_[r].dout = queries + 2 * count * get_head_dim() + r * get_v_dim();
  }
  gradient_tile_.resize(count * tiling.keys);
  softcap_tanh.resize(tiling.keys);
  gradient_row_buffer_.resize(std::max(get_head_dim(), get_v_dim()));
  dmask_sums.assign(call.dmask.data ? count_elements(call.dmask) : 0, 0);
  dsinks_sums.assign(call.dsinks.data ? get_head_count() : 0, 0);
}

template <class Real>
void TrainingKernel<Real>::differentiate_batch() {
  this->allocate_buffers();
  allocate_gradient_buffers();
  for (sequence = 0; sequence < call.batch; ++sequence) {
    extent = this->compute_extent();
    for (kv_head = 0; kv_head < get_kv_head_count(); ++kv_head) differentiate_kv_head();
  }
  store_contiguous(dmask_sums, call.dmask);
  store_contiguous(dsinks_sums, call.dsinks);
}

template <class Real>
void TrainingKernel<Real>::differentiate_kv_head() {
  this->load_panel(call.k, extent.keys, k_panel);
  this->load_panel(call.v, extent.keys, v_panel);
  dk_panel.reset_storage(extent.kv_len, get_head_dim());
  dv_panel.reset_storage(extent.kv_len, get_v_dim());
  for (head = 0; head < get_head_count(); ++head) {
    if (this->get_kv_head(head) == kv_head) differentiate_head();
  }
  const Span slots{0, extent.kv_len};
  if (call.dk.data) write_key_gradient(call.dk, slots, dk_panel, static_cast<Real>(call.scale));
  if (call.dv.data) write_key_gradient(call.dv, slots, dv_panel, 1);
}

template <class Real>
void TrainingKernel<Real>::differentiate_head() {
  for (int64_t first = 0; first < extent.q_len; first += tiling.queries) {
    block = {first, std::min(first + tiling.queries, extent.q_len)};
    for (int64_t i = block.begin; i < block.end; ++i) {
      this->load_query(i, get_query_state(i).values);
      get_query_state(i).visible = this->get_visible_keys(i);
      load_query_gradient(i);
      if (call.dsinks.data) accumulate_sink_gradient(i);
    }
    differentiate_block();
    for (int64_t i = block.begin; call.dq.data && i < block.end; ++i) write_query_gradient(i);
  }
}

template <class Real>
void TrainingKernel<Real>::differentiate_block() {
  const Span keys = this->get_block_key_range();
  for (int64_t first = round_down(keys.begin, tiling.keys); first < keys.end; first += tiling.keys)
    differentiate_tile(this->get_tile_keys(first));
}

template <class Real>
void TrainingKernel<Real>::differentiate_tile(Span keys) {
  for (int64_t i = block.begin; i < block.end; ++i) {
    differentiate_row(i, keys);
    if (call.dq.data) accumulate_query_gradient(get_gradient_row(i, keys));
  }
  if (call.dk.data) accumulate_key_gradient(keys);
  if (call.dv.data) accumulate_value_gradient(keys);
}

template <class Real>
void TrainingKernel<Real>::differentiate_row(int64_t i, Span keys) {
  const TileRow weights = get_tile_row(i, keys);
  const TileRow gradients = get_gradient_row(i, keys);
  recompute_weights(weights);
  compute_weight_gradients(gradients);
  const TileRow factors = call.dropout > 0 ? compute_keep_factors(i, keys) : TileRow{};
  if (factors.values) multiply_elements(gradients, factors);
  compute_score_gradients(weights, gradients);
  if (factors.values) multiply_elements(weights, factors);
  // The mask is added after the softcap.
  if (call.dmask.data) accumulate_mask_gradient(gradients);
  if (call.softcap != 0) apply_softcap_derivative(gradients);
}

// The state of a query.

template <class Real>
void TrainingKernel<Real>::load_query_gradient(int64_t i) {
  QueryGradient& state = get_query_gradient(i);
  get_query_row(call.q, i).load(state.query);
  get_query_row(call.dout, i).load(state.dout);
  std::fill_n(state.dq, get_head_dim(), Real{0});
  state.lse = load_lse(i);
  state.delta = compute_delta(i);
  if (call.dlse.data) state.delta -= load_lse_gradient(i);
}

template <class Real>
Real TrainingKernel<Real>::load_lse(int64_t i) {
  const auto lse = static_cast<Real>(get_query_row(call.saved_lse, i)[0]);
  return lse == kHidden ? -kHidden : lse;
}

template <class Real>
Real TrainingKernel<Real>::compute_delta(int64_t i) {
  Real* out = gradient_row_buffer_.data();
  get_query_row(call.out, i).load(out);
  return std::inner_product(out, out + get_v_dim(), get_query_gradient(i).dout, Real{0});
}

template <class Real>
Real TrainingKernel<Real>::load_lse_gradient(int64_t i) {
  return static_cast<Real>(get_query_row(call.dlse, i)[0]);
}

// The steps of one row of a tile.

template <class Real>
void TrainingKernel<Real>::recompute_weights(TileRow weights) {
  this->compute_scores(weights);
  this->exponentiate_scores(weights, get_query_gradient(weights.query).lse);
}

template <class Real>
void TrainingKernel<Real>::compute_weight_gradients(TileRow gradients) {
  v_panel.compute_key_products(get_query_gradient(gradients.query).dout, 1, gradients.keys.begin,
                               gradients.keys.size(), gradients.values);
}

template <class Real>
void TrainingKernel<Real>::compute_score_gradients(TileRow weights, TileRow gradients) {
  const Real delta = get_query_gradient(gradients.query).delta;
  for (int64_t j = 0; j < gradients.keys.size(); ++j)
    gradients.values[j] = weights.values[j] * (gradients.values[j] - delta);
}

template <class Real>
void TrainingKernel<Real>::apply_softcap_derivative(TileRow gradients) {
  for (int64_t j = 0; j < gradients.keys.size(); ++j)
    gradients.values[j] *= 1 - softcap_tanh[j] * softcap_tanh[j];
}

// Sums.

template <class Real>
void TrainingKernel<Real>::accumulate_query_gradient(TileRow gradients) {
  k_panel.add_weighted_values(gradients.values, gradients.keys.begin, gradients.keys.size(),
                              get_query_gradient(gradients.query).dq);
}

template <class Real>
void TrainingKernel<Real>::accumulate_key_gradient(Span keys) {
  add_transposed_product(get_gradient_row(block.begin, keys), get_query_gradient(block.begin).query,
                         get_head_dim(), dk_panel);
}

template <class Real>
void TrainingKernel<Real>::accumulate_value_gradient(Span keys) {
  add_transposed_product(get_tile_row(block.begin, keys), get_query_gradient(block.begin).dout,
                         get_v_dim(), dv_panel);
}

template <class Real>
void TrainingKernel<Real>::add_transposed_product(TileRow factors, const Real* rows, int64_t dim,
                                                  Panel<Real>& sums) {
  const int64_t row_count = block.size();
  const int64_t stride = tiling.keys;
  for (int64_t j = factors.keys.begin; j < factors.keys.end; j += kLanes) {
    const Real* columns = &factors[j];
    Real* sum = &sums.at(j, 0);
    for (int64_t d = 0; d < dim; ++d, sum += kLanes) {
      Real lanes[kLanes] = {};
      for (int64_t r = 0; r < row_count; ++r) {
#pragma GCC unroll 16
        for (int64_t l = 0; l < kLanes; ++l)
          lanes[l] += rows[r * dim + d] * columns[r * stride + l];
      }
      for (int64_t l = 0; l < kLanes; ++l) sum[l] += lanes[l];
    }
  }
}

template <class Real>
void TrainingKernel<Real>::accumulate_mask_gradient(TileRow gradients) {
  attncheck_tensor view = call.dmask;
  view.data = dmask_sums.data();
  view.dtype = sizeof(Real) == sizeof(double) ? ATTNCHECK_F64 : ATTNCHECK_F32;
  const Row sums = row(view, sequence, head, gradients.query);
  const Span keys = intersect_spans(gradients.keys, extent.keys);
  for (int64_t j = keys.begin; j < keys.end; ++j)
    static_cast<Real*>(sums.data)[j * sums.stride] += gradients[j];
}

// The sink is a key whose value is 0.
template <class Real>
void TrainingKernel<Real>::accumulate_sink_gradient(int64_t i) {
  const QueryGradient& state = get_query_gradient(i);
  dsinks_sums[head] -= compute_exp(call.sinks[head] - state.lse) * state.delta;
}

// Results.

template <class Real>
void TrainingKernel<Real>::write_query_gradient(int64_t i) {
  Real* dq = get_query_gradient(i).dq;
  for (int64_t d = 0; d < get_head_dim(); ++d) dq[d] *= static_cast<Real>(call.scale);
  get_query_row(call.dq, i).store(dq);
}

template <class Real>
void TrainingKernel<Real>::write_key_gradient(const attncheck_tensor& tensor, Span keys,
                                              Panel<Real>& sums, Real factor) {
  for (int64_t j = keys.begin; j < keys.end; ++j) {
    const Real* column = &sums.at(j, 0);
    for (int64_t d = 0; d < tensor.shape[3]; ++d)
      gradient_row_buffer_[d] = factor * column[d * kLanes];
    get_key_row(tensor, j).store(gradient_row_buffer_.data());
  }
}

template class TrainingKernel<float>;
template class TrainingKernel<double>;

}  // namespace attncheck::tiled
