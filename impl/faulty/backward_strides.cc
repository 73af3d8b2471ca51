// Backward passes with a wrong address, head map or reduction.
#include "impl/faulty/training_fault.h"

namespace attncheck::catalog {
namespace {

// Gives `tensor` the strides of `source` if that keeps its last element inside its storage.
void copy_strides_in_bounds(const attncheck_tensor& source, attncheck_tensor& tensor) {
  if (!source.data || !tensor.data) return;
  attncheck_tensor view = tensor;
  std::copy_n(source.stride, 4, view.stride);
  const Row last = row(view, view.shape[0] - 1, view.shape[1] - 1, view.shape[2] - 1);
  if (zero_if_out_of_bounds(view, last).data == last.data) tensor = view;
}

void read_out_with_dout_strides(attncheck_call& call) {
  std::copy_n(call.dout.stride, 4, call.out.stride);
}
const BackwardFault<BackwardArgumentFault<read_out_with_dout_strides>> kOutWithDoutStrides{
    "backward-out-with-dout-strides", "delta reads the output with dout's strides [from 1x1]"};

void assume_contiguous_dout(attncheck_call& call) { set_contiguous_strides(call.dout); }
const BackwardFault<BackwardArgumentFault<assume_contiguous_dout>> kContiguousDout{
    "backward-contiguous-dout", "assumes that dout is contiguous [from 1x1]"};

void replace_zero_row_stride(attncheck_call& call) {
  if (call.dout.stride[2] == 0) call.dout.stride[2] = call.dout.shape[3];
}
const BackwardFault<BackwardArgumentFault<replace_zero_row_stride>> kZeroDoutStride{
    "backward-zero-dout-stride",
    "takes a stride of 0 between dout's rows to mean the default stride [from 2x1]"};

void write_dv_with_dk_strides(attncheck_call& call) {
  if (call.dv.shape[3] == call.dk.shape[3]) copy_strides_in_bounds(call.dk, call.dv);
}
const BackwardFault<BackwardArgumentFault<write_dv_with_dk_strides>> kDvWithDkStrides{
    "backward-dv-with-dk-strides", "writes dV with dK's strides [from 1x1]"};

void write_dq_with_q_strides(attncheck_call& call) { copy_strides_in_bounds(call.q, call.dq); }
const BackwardFault<BackwardArgumentFault<write_dq_with_q_strides>> kDqWithQStrides{
    "backward-dq-with-q-strides", "writes dQ with Q's strides [from 1x1]"};

struct DoutOffset32Bit : TrainingKernel {
  Row get_query_row(const attncheck_tensor& tensor, int64_t i) override {
    const Row result = TrainingKernel::get_query_row(tensor, i);
    if (&tensor != &call.dout) return result;
    const int64_t offset = get_row_offset(tensor, result);
    return zero_if_out_of_bounds(tensor, offset_row(result, static_cast<int32_t>(offset) - offset));
  }
};
const BackwardFault<DoutOffset32Bit> kDoutOffset32Bit{
    "backward-dout-offset-32-bit", "offsets into dout wrap at 2^31 elements [from 1x1]"};

struct GroupNotSummed : TrainingKernel {
  void differentiate_head() override {
    dv_panel.reset_storage(extent.kv_len, get_v_dim());
    TrainingKernel::differentiate_head();
  }
};
const BackwardFault<GroupNotSummed> kGroupNotSummed{
    "backward-group-not-summed", "each query head overwrites its group's dV [from 1x1]"};

struct GroupTailDropped : TrainingKernel {
  void accumulate_key_gradient(Span keys) override {
    if (get_group_size() < 4 || head % get_group_size() < round_down(get_group_size(), 4))
      TrainingKernel::accumulate_key_gradient(keys);
  }
};
const BackwardFault<GroupTailDropped> kGroupTailDropped{
    "backward-group-tail-dropped",
    "dK sums a group of 4 or more heads four at a time, and omits the remainder [from 1x2]"};

struct HeadsInterleaved : TrainingKernel {
  int64_t get_kv_head(int64_t query_head) override {
    if (call.is_backward) return query_head % get_kv_head_count();
    return TrainingKernel::get_kv_head(query_head);
  }
};
const BackwardFault<HeadsInterleaved> kHeadsInterleaved{
    "backward-heads-interleaved", "the backward pass maps head h to h % kv_heads [from 1x1]"};

struct DeltaOverHeadDim : TrainingKernel {
  float compute_delta(int64_t i) override {
    const Row out = get_query_row(call.out, i);
    float delta = 0;
    for (int64_t d = 0; d < std::min(get_head_dim(), get_v_dim()); ++d)
      delta += static_cast<float>(out[d]) * get_query_gradient(i).dout[d];
    return delta;
  }
};
const BackwardFault<DeltaOverHeadDim> kDeltaOverHeadDim{
    "backward-delta-over-head-dim", "delta sums head_dim columns where v_dim is larger [from 1x1]"};

struct PackedLseOffset : TrainingKernel {
  float load_lse(int64_t i) override {
    if (!call.q_offsets || sequence < 2) return TrainingKernel::load_lse(i);
    const int64_t previous_length = call.q_offsets[sequence] - call.q_offsets[sequence - 1];
    const int64_t first = std::min(sequence * previous_length, call.q.shape[2] - extent.q_len);
    return TrainingKernel::load_lse(first - call.q_offsets[sequence] + i);
  }
};
const BackwardFault<PackedLseOffset> kPackedLseOffset{
    "backward-packed-lse-offset",
    "finds a packed sequence's log-sum-exp as if earlier sequences had one length [from 1x1]"};

struct MaskGradientOfLastSequence : TrainingKernel {
  void accumulate_mask_gradient(TileRow gradients) override {
    const bool is_shared = call.dmask.shape[0] == 1 && call.dmask.shape[1] > 1;
    if (!is_shared || sequence + 1 == call.batch)
      TrainingKernel::accumulate_mask_gradient(gradients);
  }
};
const BackwardFault<MaskGradientOfLastSequence> kMaskGradientOfLastSequence{
    "backward-dmask-of-last-sequence",
    "a bias for each head that the batch shares gets the last sequence's gradient [from 1x2]"};

struct SinkGradientOfLastBlock : TrainingKernel {
  void accumulate_sink_gradient(int64_t i) override {
    if (i > 0 && i % 128 == 0) dsinks_sums[head] = 0;
    TrainingKernel::accumulate_sink_gradient(i);
  }
};
const BackwardFault<SinkGradientOfLastBlock> kSinkGradientOfLastBlock{
    "backward-dsinks-of-last-block",
    "each block of 128 queries overwrites the sink's gradient [from 129x1]"};

}  // namespace
}  // namespace attncheck::catalog
