// Faults with strides, broadcasts, alignment and the mask's dtype.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "strides";

struct InnerStrideOne : KeyAddressFault {
  Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) override {
    Row row = get_correct_row(tensor, j);
    if (&tensor == &call.v) row.stride = 1;
    return row;
  }
};
const RegisteredKernel<InnerStrideOne> kInnerStrideOne{
    kKind, "inner-stride-one", "assumes that V's last axis is contiguous [from 1x1]"};

struct ValuesUseKeyStrides : KeyAddressFault {
  Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) override {
    attncheck_tensor view = tensor;
    if (get_head_dim() == get_v_dim()) view.stride[2] = call.k.stride[2];
    return get_correct_row(view, j);
  }
};
const RegisteredKernel<ValuesUseKeyStrides> kValuesUseKeyStrides{
    kKind, "values-use-key-strides",
    "steps through V with K's row stride when their sizes match [from 1x2]"};

struct ZeroStrideMeansDefault : KeyAddressFault {
  Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) override {
    attncheck_tensor view = tensor;
    if (view.stride[1] == 0) view.stride[1] = view.shape[2] * view.stride[2];
    if (view.stride[0] == 0) view.stride[0] = view.shape[1] * view.stride[1];
    return get_correct_row(view, j);
  }
};
const RegisteredKernel<ZeroStrideMeansDefault> kZeroStrideMeansDefault{
    kKind, "zero-stride-means-default",
    "treats the stride 0 of an expanded K or V as unset [from 1x1]"};

struct AssumesAlignment : KeyAddressFault {
  Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) override {
    const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % 16);
    const bool vectorized = tensor.shape[3] % 8 == 0;
    return offset_row(get_correct_row(tensor, j),
                      vectorized ? -misalignment / element_bytes(tensor.dtype) : 0);
  }
};
const RegisteredKernel<AssumesAlignment> kAssumesAlignment{
    kKind, "assumes-alignment",
    "if 8 divides the head size, loads drop the low bits of an unaligned address [from 1x1]"};

struct OutputAssumedContiguous : ArgumentFault {
  void corrupt_arguments() override { set_contiguous_strides(call.out); }
};
const RegisteredKernel<OutputAssumedContiguous> kOutputAssumedContiguous{
    kKind, "output-assumed-contiguous", "ignores the output's strides [from 1x1]"};

struct DecodeQueryContiguous : Kernel {
  Row get_query_row(const attncheck_tensor& tensor, int64_t i) override {
    if (&tensor != &call.q || tensor.shape[2] != 1) return Kernel::get_query_row(tensor, i);
    attncheck_tensor view = tensor;
    view.stride[0] = view.shape[1] * view.stride[1];
    return zero_if_out_of_bounds(tensor, Kernel::get_query_row(view, i));
  }
};
const RegisteredKernel<DecodeQueryContiguous> kDecodeQueryContiguous{
    kKind, "decode-query-contiguous",
    "with one query, Q's batch stride is derived from its head stride [from 1x1]"};

struct ClearsOutputGaps : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    Kernel::write_output(i, total);
    const bool has_gap = call.out.stride[3] == 1 && call.out.stride[2] > get_v_dim() &&
                         call.out.stride[2] < 2 * get_v_dim();
    if (has_gap && i + 1 < extent.q_len) get_query_row(call.out, i).set(get_v_dim(), 0);
  }
};
const RegisteredKernel<ClearsOutputGaps> kClearsOutputGaps{
    kKind, "clears-output-gaps",
    "writes zeros into the gap after each padded output row [from 2x1]"};

// The mask's strides are derived from its shape, and one axis of size 1 is indexed like the others.
template <int Axis>
struct MaskAxisIndexed : ArgumentFault {
  void corrupt_arguments() override {
    const int64_t sizes[] = {call.batch, get_head_count(), call.q.shape[2], call.k.shape[2]};
    attncheck_tensor& mask = call.mask;
    if (!mask.data || mask.shape[Axis] != 1) return;
    mask.stride[Axis] = 1;
    for (int axis = Axis + 1; axis < 4; ++axis) mask.stride[Axis] *= mask.shape[axis];
    mask.shape[Axis] = sizes[Axis];
  }
};
const RegisteredKernel<MaskAxisIndexed<0>> kMaskBatchAxisIndexed{
    kKind, "mask-batch-axis-indexed", "does not broadcast a mask over the batch [from 1x1]"};
const RegisteredKernel<MaskAxisIndexed<3>> kMaskKeyAxisIndexed{
    kKind, "mask-key-axis-indexed", "does not broadcast a mask over the keys [from 1x2]"};

struct MaskOfFirstHead : ArgumentFault {
  void corrupt_arguments() override {
    if (call.mask.shape[0] == 1) call.mask.shape[1] = 1;
  }
};
const RegisteredKernel<MaskOfFirstHead> kMaskOfFirstHead{
    kKind, "mask-of-first-head",
    "a mask shared by the batch is taken to be shared by the heads too [from 1x1]"};

struct Rank3MaskByBatch : ArgumentFault {
  void corrupt_arguments() override {
    attncheck_tensor& mask = call.mask;
    if (!mask.data || mask.rank != 3 || mask.shape[1] != call.batch) return;
    std::swap(mask.shape[0], mask.shape[1]);
    std::swap(mask.stride[0], mask.stride[1]);
  }
};
const RegisteredKernel<Rank3MaskByBatch> kRank3MaskByBatch{
    kKind, "rank-3-mask-by-batch",
    "a mask's first of three axes is read as the batch when the sizes allow [from 1x1]"};

struct MaskRowsAssumedDense : ArgumentFault {
  void corrupt_arguments() override {
    if (call.mask.stride[3] == 1) call.mask.stride[2] = call.mask.shape[3];
  }
};
const RegisteredKernel<MaskRowsAssumedDense> kMaskRowsAssumedDense{
    kKind, "mask-rows-assumed-dense", "uses the key count as the mask's row stride [from 2x1]"};

struct FloatMaskReadAsHalf : ArgumentFault {
  void corrupt_arguments() override {
    if (call.mask.dtype == ATTNCHECK_F32 && is_16_bit(call.q.dtype)) call.mask.dtype = call.q.dtype;
  }
};
const RegisteredKernel<FloatMaskReadAsHalf> kFloatMaskReadAsHalf{
    kKind, "float-mask-read-as-half", "reads a float32 mask in the 16-bit type of Q [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
