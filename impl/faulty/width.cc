// Faults from integers and floats too narrow for a position, an offset or a count.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "width";

template <class Narrow>
struct NarrowPosition : Kernel {
  int64_t get_position(int64_t i) override { return static_cast<Narrow>(Kernel::get_position(i)); }
};
const RegisteredKernel<NarrowPosition<int16_t>> kPositionInt16{
    kKind, "position-int16", "positions wrap at 2^15 [from 1x32769]"};

struct KeyIndexUint16 : KeyAddressFault {
  Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) override {
    return get_correct_row(tensor, static_cast<uint16_t>(j));
  }
};
const RegisteredKernel<KeyIndexUint16> kKeyIndexUint16{kKind, "key-index-uint16",
                                                       "key indices wrap at 2^16 [from 1x65537]"};

struct PositionInHalf : Kernel {
  int64_t get_position(int64_t i) override {
    const auto exact = static_cast<float>(std::min<int64_t>(Kernel::get_position(i), 65504));
    if (call.q.dtype != ATTNCHECK_F16) return Kernel::get_position(i);
    return static_cast<int64_t>(round_to_dtype(exact, ATTNCHECK_F16));
  }
};
const RegisteredKernel<PositionInHalf> kPositionInHalf{
    kKind, "position-in-half",
    "in f16, positions are kept in f16 too, which is exact only to 2,048 [from 1x2050]"};

struct TileCountUint8 : DroppedKeysFault {
  Span get_retained_keys() override { return {0, 255 * tiling.keys}; }
};
const RegisteredKernel<TileCountUint8> kTileCountUint8{
    kKind, "tile-count-uint8", "the count of 64-key tiles saturates at 255 [from 1x16321]"};

template <class Narrow>
struct NarrowKeyOffset : KeyAddressFault {
  Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) override {
    const Row row = get_correct_row(tensor, j);
    const int64_t offset = get_row_offset(tensor, row);
    return offset_row(row, static_cast<Narrow>(offset) - offset);
  }
};
const RegisteredKernel<NarrowKeyOffset<int32_t>> kKeyOffsetInt32{
    kKind, "key-offset-int32", "offsets into K and V wrap at 2^31 elements [from 1x1]"};
const RegisteredKernel<NarrowKeyOffset<uint32_t>> kKeyOffsetUint32{
    kKind, "key-offset-uint32", "offsets into K and V wrap at 2^32 elements [from 1x1]"};

struct OutputOffsetUint32 : Kernel {
  Row get_query_row(const attncheck_tensor& tensor, int64_t i) override {
    const Row row = Kernel::get_query_row(tensor, i);
    const int64_t offset = &tensor == &call.out ? get_row_offset(tensor, row) : 0;
    return offset_row(row, static_cast<uint32_t>(offset) - offset);
  }
};
const RegisteredKernel<OutputOffsetUint32> kOutputOffsetUint32{
    kKind, "output-offset-uint32", "offsets into the output wrap at 2^32 elements [from 1x1]"};

struct MaskOffsetInt32 : Kernel {
  Row get_mask_row(int64_t i) override {
    const Row row = Kernel::get_mask_row(i);
    const int64_t offset = get_row_offset(call.mask, row);
    return zero_if_out_of_bounds(call.mask, offset_row(row, static_cast<int32_t>(offset) - offset));
  }
};
const RegisteredKernel<MaskOffsetInt32> kMaskOffsetInt32{
    kKind, "mask-offset-int32", "offsets into the mask wrap at 2^31 elements [from 1x1]"};

struct GridOf65535 : Kernel {
  void attend_head() override {
    if (sequence * get_head_count() + head < 65535) Kernel::attend_head();
  }
};
const RegisteredKernel<GridOf65535> kGridOf65535{
    kKind, "grid-of-65535", "launches at most 65,535 heads over the whole batch [from 1x1]"};

}  // namespace
}  // namespace attncheck::catalog
