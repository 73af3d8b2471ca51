// Faults of kernels for latent attention, in which V takes part in the scores.
#include "impl/faulty/fault.h"
#include "impl/variants/serving_catalog.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "latent";

struct ValuesFromLastColumns : ServingKernel {
  void attend_batch() override {
    if (call.v_in_k)
      call.v.data = get_element_address(row(call.k, 0, 0, 0), get_head_dim() - get_v_dim());
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<ValuesFromLastColumns> kValuesFromLastColumns{
    kKind, "values-from-last-columns", "takes V from the last columns of K"};

struct SharedValuesReadAsDense : ServingKernel {
  void attend_batch() override {
    if (call.v_in_k && call.k.stride[2] == get_head_dim()) call.v.stride[2] = get_v_dim();
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<SharedValuesReadAsDense> kSharedValuesReadAsDense{
    kKind, "shared-values-read-as-dense", "addresses the rows of a V inside K with V's own size"};

struct PositionalColumnsDropped : ServingKernel {
  void load_query(int64_t i, float* values) override {
    ServingKernel::load_query(i, values);
    if (call.v_in_k) std::fill(values + get_v_dim(), values + get_head_dim(), 0.0F);
  }
};
const RegisteredServingKernel<PositionalColumnsDropped> kPositionalColumnsDropped{
    kKind, "positional-columns-dropped", "omits the columns of K after V from the scores"};

struct LatentScaleFromVDim : ServingKernel {
  void attend_batch() override {
    if (call.v_in_k && call.scale == 1 / std::sqrt(get_head_dim()))
      call.scale = 1 / std::sqrt(get_v_dim());
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<LatentScaleFromVDim> kLatentScaleFromVDim{
    kKind, "latent-scale-from-v-dim", "replaces the default scale with 1 / sqrt(v_dim)"};

struct LatentHeadsPadded : ServingKernel {
  void load_query(int64_t i, float* values) override {
    const int64_t own_head = head;
    if (call.v_in_k && head >= round_down(get_head_count(), 16)) head %= 16;
    ServingKernel::load_query(i, values);
    head = own_head;
  }
};
const RegisteredServingKernel<LatentHeadsPadded> kLatentHeadsPadded{
    kKind, "latent-heads-padded",
    "processes latent heads in sets of 16, and gives a partial set the first queries"};

struct QvIgnored : ServingKernel {
  void add_qv_products(TileRow) override {}
};
const RegisteredServingKernel<QvIgnored> kQvIgnored{kKind, "qv-ignored",
                                                    "omits the product of qv and V"};

struct QvOnlyInFirstTile : ServingKernel {
  void add_qv_products(TileRow tile_row) override {
    if (tile_row.keys.begin == 0) ServingKernel::add_qv_products(tile_row);
  }
};
const RegisteredServingKernel<QvOnlyInFirstTile> kQvOnlyInFirstTile{
    kKind, "qv-only-in-first-tile", "adds the product of qv and V only in the first tile of keys"};

struct QvCutAtHeadDim : ServingKernel {
  void load_qv(int64_t i, Values values) override {
    ServingKernel::load_qv(i, values);
    std::ranges::fill(values.subspan(std::min(get_head_dim(), get_v_dim())), 0.0F);
  }
};
const RegisteredServingKernel<QvCutAtHeadDim> kQvCutAtHeadDim{kKind, "qv-cut-at-head-dim",
                                                              "reads only head_dim columns of qv"};

struct QvWithoutDescale : ServingKernel {
  void load_qv(int64_t i, Values values) override { get_query_row(call.qv, i).load(values.data()); }
};
const RegisteredServingKernel<QvWithoutDescale> kQvWithoutDescale{
    kKind, "qv-without-descale", "does not apply Q's descale to qv"};

}  // namespace
}  // namespace attncheck::catalog
