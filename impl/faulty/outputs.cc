// Faults in the log-sum-exp and weights that a kernel returns, and with mixed dtypes.
#include "impl/faulty/fault.h"
#include "impl/variants/declarable.h"

namespace attncheck::catalog {
namespace {

const RegisteredKernel<Base2Lse> kLseInBase2{
    "lse", "lse-in-base-2", "returns the log-sum-exp in base 2 without declaring it [from 1x1]"};

struct EmptyLseZero : Kernel {
  void write_lse(int64_t i, const PartialSoftmax& total) override {
    Kernel::write_lse(i, total.sum == 0 ? PartialSoftmax{0, 1, total.out} : total);
  }
};
const RegisteredKernel<EmptyLseZero> kEmptyLseZero{
    "lse", "empty-lse-zero", "an empty row has a log-sum-exp of 0 [from 1x1]"};

struct LseWithoutSink : Kernel {
  void write_lse(int64_t i, const PartialSoftmax& total) override {
    const float sink = call.sinks ? std::exp(call.sinks[head] - total.max) : 0;
    Kernel::write_lse(i, {total.max, std::max(total.sum - sink, 0.F), total.out});
  }
};
const RegisteredKernel<LseWithoutSink> kLseWithoutSink{
    "lse", "lse-without-sink", "the log-sum-exp leaves out the sink [from 1x1]"};

struct LseOfLastSplit : Kernel {
  void write_lse(int64_t i, const PartialSoftmax& total) override {
    const bool split = get_block_key_range().size() > tiling.split;
    Kernel::write_lse(i, split ? get_query_state(i).split : total);
  }
};
const RegisteredKernel<LseOfLastSplit> kLseOfLastSplit{
    "lse", "lse-of-last-split",
    "merges the outputs of splits, but returns the last one's log-sum-exp [from 1x1025]"};

struct LseRounded : Kernel {
  void write_lse(int64_t i, const PartialSoftmax& total) override {
    Kernel::write_lse(i, {round_to_dtype(total.max, call.q.dtype), total.sum, total.out});
  }
};
const RegisteredKernel<LseRounded> kLseRoundedMax{
    "lse", "lse-rounded-max",
    "the maximum in the log-sum-exp is rounded to Q's 16-bit type [from 1x1]"};

struct WeightsOfRunningMax : Kernel {
  void write_weights(int64_t i, const PartialSoftmax& total) override {
    running_max = kHidden;
    is_writing_weights = true;
    Kernel::write_weights(i, total);
    is_writing_weights = false;
  }
  void exponentiate_scores(TileRow tile_row, float max) override {
    if (is_writing_weights && !call.sinks) {
      running_max =
          std::max(running_max, tiled::compute_max(tile_row.values, tile_row.keys.size()));
      if (running_max != kHidden) max = running_max;
    }
    Kernel::exponentiate_scores(tile_row, max);
  }
  float running_max = kHidden;
  bool is_writing_weights = false;
};
const RegisteredKernel<WeightsOfRunningMax> kWeightsOfRunningMax{
    "weights", "weights-of-running-max",
    "returned weights are not corrected when a later tile raises the maximum [from 1x65]"};

struct SkippedWeightsUnwritten : Kernel {
  Row get_query_row(const attncheck_tensor& tensor, int64_t i) override {
    Row row = Kernel::get_query_row(tensor, i);
    if (&tensor == &call.weights) {
      row.size = std::min(row.size, round_up(get_block_key_range().end + 1, tiling.keys));
    }
    return row;
  }
};
const RegisteredKernel<SkippedWeightsUnwritten> kSkippedWeightsUnwritten{
    "weights", "skipped-weights-unwritten",
    "leaves the weights of skipped tiles unwritten [from 1x65]"};

struct WeightsIgnoreSoftcap : Kernel {
  void write_weights(int64_t i, const PartialSoftmax& total) override {
    const double softcap = call.softcap;
    call.softcap = 0;
    Kernel::write_weights(i, total);
    call.softcap = softcap;
  }
};
const RegisteredKernel<WeightsIgnoreSoftcap> kWeightsIgnoreSoftcap{
    "weights", "weights-ignore-softcap",
    "the pass that returns the weights has no softcap [from 1x1]"};

struct ValuesInKeyType : KeyAddressFault {
  Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) override {
    Row row = get_correct_row(tensor, j);
    if (is_16_bit(row.dtype) && is_16_bit(call.k.dtype)) row.dtype = call.k.dtype;
    return row;
  }
};
const RegisteredKernel<ValuesInKeyType> kValuesInKeyType{
    "dtypes", "values-in-key-type", "reads a 16-bit V in K's 16-bit format [from 1x1]"};

struct OutputInQueryFormat : ArgumentFault {
  void corrupt_arguments() override {
    if (is_16_bit(call.out.dtype) && is_16_bit(call.q.dtype)) call.out.dtype = call.q.dtype;
  }
};
const RegisteredKernel<OutputInQueryFormat> kOutputInQueryFormat{
    "dtypes", "output-in-query-format", "writes a 16-bit output in Q's 16-bit format [from 1x1]"};

struct QueryInCacheType : Kernel {
  void load_query(int64_t i, float* values) override {
    Kernel::load_query(i, values);
    for (int64_t d = 0; d < get_head_dim(); ++d)
      values[d] = round_to_dtype(values[d], call.k.dtype);
  }
};
const RegisteredKernel<QueryInCacheType> kQueryInCacheType{
    "dtypes", "query-in-cache-type",
    "converts Q to K's narrower type without declaring it [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
