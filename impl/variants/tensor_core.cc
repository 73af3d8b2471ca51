// Correct kernels whose matrix products have the truncating arithmetic of tensor cores.
#include "impl/variants/tensor_core.h"

#include <vector>

#include "impl/variants/training_steps.h"

namespace attncheck::catalog {
namespace {

static_assert(kTensorColumns == kLanes, "one call of the unit covers one run of K's panel");

// The products of a row with a Panel, on one tensor core.
class PanelMultiplier {
 public:
  PanelMultiplier(const TensorCore& unit, const attncheck_call& call) : unit_(unit), call_(call) {}

  // Inputs that are not all of one 16-bit type use the base kernel's float32 arithmetic.
  bool has_unit_dtype() const {
    return is_16_bit(call_.q.dtype) && call_.k.dtype == call_.q.dtype &&
           call_.v.dtype == call_.q.dtype;
  }

  void accumulate(const float* a, const float* b, int64_t b_stride, int64_t count,
                  float* sums) const {
    const float min_normal = call_.q.dtype == ATTNCHECK_F16 ? 0x1p-14F : 0x1p-126F;
    accumulate_products(unit_, min_normal, a, b, b_stride, count, sums);
  }

  // products[j] = factor * (row . panel[keys.begin + j])
  void compute_key_products(const float* row, int64_t dim, double factor, Panel& panel, Span keys,
                            float* products) const {
    std::fill_n(products, keys.size(), 0.F);
    for (int64_t j = 0; j < keys.size(); j += kLanes)
      accumulate(row, &panel.at(keys.begin + j, 0), kLanes, dim, products + j);
    for (int64_t j = 0; j < keys.size(); ++j) products[j] *= static_cast<float>(factor);
  }

  // Copies the panel that add_weighted_rows() reads.
  void load_rows(Panel& panel, int64_t key_count, int64_t dim) {
    dim_ = dim;
    rows_.assign(round_up(key_count, kLanes) * get_row_stride(), 0);
    for (int64_t j = 0; j < key_count; ++j) {
      for (int64_t d = 0; d < dim; ++d) rows_[j * get_row_stride() + d] = panel.at(j, d);
    }
  }

  // out += the sum of weights[j] * row[keys.begin + j]
  void add_weighted_rows(const float* weights, Span keys, float* out) const {
    for (int64_t d = 0; d < dim_; d += kTensorColumns) {
      const int64_t column_count = std::min(kTensorColumns, dim_ - d);
      std::array<float, kTensorColumns> sums{};
      std::copy_n(out + d, column_count, sums.begin());
      accumulate(weights, &rows_[keys.begin * get_row_stride() + d], get_row_stride(), keys.size(),
                 sums.data());
      std::copy_n(sums.begin(), column_count, out + d);
    }
  }

 private:
  int64_t get_row_stride() const { return round_up(dim_, kTensorColumns); }

  const TensorCore& unit_;
  const attncheck_call& call_;
  int64_t dim_ = 0;
  std::vector<float> rows_;  // [key][column], with zeros in the padding
};

// `Base` is Kernel or a TrainingKernel.
template <const TensorCore& kUnit, class Base>
class TensorCoreScores : public Base {
 public:
  // With no splits, the truncation errors of the whole row accumulate in one sum.
  TensorCoreScores() { this->tiling.split = 1 << 30; }

 protected:
  // The forward pass sums the rows of V, and the backward pass those of K.
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    Base::load_panel(tensor, keys, panel);
    const Panel& summed_panel = this->call.is_backward ? this->k_panel : this->v_panel;
    if (&panel == &summed_panel && multiplier.has_unit_dtype())
      multiplier.load_rows(panel, keys.end, tensor.shape[3]);
  }

  void compute_dot_products(Base::TileRow tile_row) override {
    if (!multiplier.has_unit_dtype()) return Base::compute_dot_products(tile_row);
    multiplier.compute_key_products(this->get_query_state(tile_row.query).values,
                                    this->get_head_dim(), this->call.scale, this->k_panel,
                                    tile_row.keys, tile_row.values);
  }

  PanelMultiplier multiplier{kUnit, this->call};
};

template <const TensorCore& kUnit>
class TensorCoreKernel : public TensorCoreScores<kUnit, Kernel> {
  void accumulate_values(Kernel::TileRow tile_row, Kernel::PartialSoftmax& partial) override {
    if (!this->multiplier.has_unit_dtype()) return Kernel::accumulate_values(tile_row, partial);
    partial.sum += tiled::compute_sum(tile_row.values, tile_row.keys.size());
    for (float& weight : tile_row) weight = round_to_dtype(weight, this->call.v.dtype);
    this->multiplier.add_weighted_rows(tile_row.values, tile_row.keys, partial.out);
  }
};

template <const TensorCore& kUnit>
class TensorCoreTrainingKernel : public TensorCoreScores<kUnit, RoundedOperands> {
  using TileRow = Kernel::TileRow;

  bool uses_unit() const {
    return this->multiplier.has_unit_dtype() && this->call.out.dtype == this->call.q.dtype;
  }

  void multiply_values(TileRow weights, float* out) override {
    if (!uses_unit()) return RoundedOperands::multiply_values(weights, out);
    round_elements(weights, this->call.v.dtype);
    this->multiplier.add_weighted_rows(weights.values, weights.keys, out);
  }

  void compute_weight_gradients(TileRow gradients) override {
    if (!uses_unit()) return RoundedOperands::compute_weight_gradients(gradients);
    this->multiplier.compute_key_products(this->get_query_gradient(gradients.query).dout,
                                          this->get_v_dim(), 1, this->v_panel, gradients.keys,
                                          gradients.values);
  }

  void accumulate_query_gradient(TileRow gradients) override {
    if (!uses_unit()) return RoundedOperands::accumulate_query_gradient(gradients);
    this->multiplier.add_weighted_rows(gradients.values, gradients.keys,
                                       this->get_query_gradient(gradients.query).dq);
  }

  void add_transposed_product(TileRow factors, const float* rows, int64_t dim,
                              Panel& sums) override {
    if (!uses_unit()) return RoundedOperands::add_transposed_product(factors, rows, dim, sums);
    std::vector<float> column(this->block.size());
    for (int64_t d = 0; d < dim; ++d) {
      for (size_t r = 0; r < column.size(); ++r) column[r] = rows[r * dim + d];
      for (int64_t j = factors.keys.begin; j < factors.keys.end; j += kLanes) {
        this->multiplier.accumulate(column.data(), &factors[j], this->tiling.keys,
                                    std::ssize(column), &sums.at(j, d));
      }
    }
  }
};

constexpr double kEffort = 0.7;
constexpr double kTrainingEffort = 0.5;

const RegisteredKernel<TensorCoreKernel<kA100>> kA100Kernel{
    "arithmetic",
    "tensor-core-a100",
    "16-bit products are truncated to 24 fraction bits and added in blocks of 8",
    {.effort = kEffort}};
const RegisteredKernel<TensorCoreKernel<kH100>> kH100Kernel{
    "arithmetic",
    "tensor-core-h100",
    "16-bit products are truncated to 25 fraction bits and added in blocks of 16",
    {.effort = kEffort}};
const RegisteredKernel<TensorCoreTrainingKernel<kA100>> kA100TrainingKernel{
    kBackwardKind,
    "backward-tensor-core-a100",
    "all seven products have the arithmetic of tensor-core-a100",
    {.effort = kTrainingEffort}};
const RegisteredKernel<TensorCoreTrainingKernel<kH100>> kH100TrainingKernel{
    kBackwardKind,
    "backward-tensor-core-h100",
    "all seven products have the arithmetic of tensor-core-h100",
    {.effort = kTrainingEffort}};

}  // namespace
}  // namespace attncheck::catalog
