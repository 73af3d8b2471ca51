// Kernels that adjust inconsistent arguments instead of rejecting them. Each adjustment also
// corrupts the output of some valid calls.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "arguments";

struct LengthsClamped : Kernel {
  void validate_arguments() override {}
  Extent compute_extent() override {
    Extent result = Kernel::compute_extent();
    const bool is_paged = call.page_table != nullptr;
    result.keys.end = std::min(std::max<int64_t>(result.keys.end, is_paged ? 0 : 1), result.kv_len);
    return result;
  }
};
const RegisteredKernel<LengthsClamped> kLengthsClamped{
    kKind, "lengths-clamped",
    "accepts any key length, and clamps it to between 1 and the size of K [from 1x1]"};

struct MaskShapeUnchecked : Kernel {
  void validate_arguments() override {}
  Row get_mask_row(int64_t i) override {
    const attncheck_tensor& mask = call.mask;
    const int64_t plane = (sequence * get_head_count() + head) % (mask.shape[0] * mask.shape[1]);
    return zero_if_out_of_bounds(
        mask, row(mask, plane / mask.shape[1], plane % mask.shape[1], i % mask.shape[2]));
  }
};
const RegisteredKernel<MaskShapeUnchecked> kMaskShapeUnchecked{
    kKind, "mask-shape-unchecked",
    "accepts a mask of any shape, and repeats it where it should broadcast [from 1x1]"};

struct ValueSizeUnchecked : Kernel {
  void validate_arguments() override {}
  void write_output(int64_t i, const PartialSoftmax& total) override {
    if (get_v_dim() > get_head_dim())
      std::fill(total.out + get_head_dim(), total.out + get_v_dim(), 0.F);
    Kernel::write_output(i, total);
  }
};
const RegisteredKernel<ValueSizeUnchecked> kValueShapeUnchecked{
    kKind, "value-shape-unchecked",
    "never compares V's shape with K's, and uses K's head size for both [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
