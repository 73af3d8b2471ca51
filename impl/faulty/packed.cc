// Faults with packed (concatenated) sequences.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "packed";

int64_t get_sequence_length(const int32_t* offsets, int64_t b) {
  return offsets[b + 1] - offsets[b];
}

struct PackedSharesOffsets : ArgumentFault {
  void corrupt_arguments() override {
    if (call.kv_offsets && call.q_offsets[call.batch] == call.kv_offsets[call.batch]) {
      call.kv_offsets = call.q_offsets;
    }
  }
};
const RegisteredKernel<PackedSharesOffsets> kPackedSharesOffsets{
    kKind, "packed-shares-offsets",
    "equal token totals are treated as self-attention, with the queries' offsets"};

struct PackedDiagonalOfLongest : Kernel {
  int64_t get_position(int64_t i) override {
    if (!call.q_offsets || !call.bottom_right) return Kernel::get_position(i);
    int64_t max_q_len = 0;
    for (int64_t b = 0; b < call.batch; ++b)
      max_q_len = std::max(max_q_len, get_sequence_length(call.q_offsets, b));
    return Kernel::get_position(i) + extent.q_len - max_q_len;
  }
};
const RegisteredKernel<PackedDiagonalOfLongest> kPackedDiagonalOfLongest{
    kKind, "packed-diagonal-of-longest",
    "a decoding step packed with a prefill is aligned by the prefill's length [from 2x1]"};

struct PackedEmptyShiftsKeys : Kernel {
  void attend_sequence() override {
    if (call.kv_offsets && extent.q_len == 0) skipped_key_count += extent.kv_len;
    Kernel::attend_sequence();
  }
  Row get_key_row(const attncheck_tensor& tensor, int64_t j) override {
    return Kernel::get_key_row(tensor, j - skipped_key_count);
  }
  int64_t skipped_key_count = 0;
};
const RegisteredKernel<PackedEmptyShiftsKeys> kPackedEmptyShiftsKeys{
    kKind, "packed-empty-shifts-keys",
    "skips a sequence with no queries without advancing the key offset [from 1x1]"};

struct PackedReadsNeighbour : Kernel {
  Extent compute_extent() override {
    Extent result = Kernel::compute_extent();
    if (call.kv_offsets && !call.causal && !call.bottom_right && result.kv_len > 16) {
      const int64_t remaining_key_count = call.kv_offsets[call.batch] - call.kv_offsets[sequence];
      result.keys.end = std::min(round_up(result.keys.end, 4), remaining_key_count);
    }
    return result;
  }
};
const RegisteredKernel<PackedReadsNeighbour> kPackedReadsNeighbour{
    kKind, "packed-reads-neighbour",
    "without a causal rule, a tail past 16 keys runs into the next sequence [from 1x17]"};

struct PackedLseTransposed : ArgumentFault {
  void corrupt_arguments() override {
    if (!call.q_offsets) return;
    call.lse.stride[1] = 1;
    call.lse.stride[2] = get_head_count();
  }
};
const RegisteredKernel<PackedLseTransposed> kPackedLseTransposed{
    kKind, "packed-lse-transposed", "writes a packed log-sum-exp as [tokens, heads] [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
