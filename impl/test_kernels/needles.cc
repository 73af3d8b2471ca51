// Kernels whose fault is detectable only at an exact size, or with a sanitizer. They benchmark the
// fuzzer.
#include <vector>

#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kExactSizeKind = "needle";
constexpr const char* kSanitizerOnlyKind = "silent";

struct LengthAndHead : DroppedKeysFault {
  Span get_retained_keys() override {
    const int64_t end = extent.keys.end;
    return {0, end == 1237 && get_head_dim() == 88 ? end - 1 : end};
  }
};
const RegisteredKernel<LengthAndHead> kLengthAndHead{
    kExactSizeKind, "length-and-head", "the last of 1,237 keys is lost when heads have size 88"};

struct Window : ArgumentFault {
  void corrupt_arguments() override {
    if (call.window_left == 333) ++call.window_left;
  }
};
const RegisteredKernel<Window> kWindow{kExactSizeKind, "window",
                                       "a left window of 333 is one key too wide"};

struct GridSize : ArgumentFault {
  void corrupt_arguments() override {
    if (call.batch * get_head_count() == 221 && call.q.shape[2] == 5) call.scale *= 2;
  }
};
const RegisteredKernel<GridSize> kGridSize{
    kExactSizeKind, "grid-size", "the scale doubles when batch x heads is 221, with 5 queries"};

struct CacheOffset : Kernel {
  int64_t get_position(int64_t i) override {
    const bool is_triggered = call.bottom_right && extent.keys.end - extent.queries.end == 715 &&
                              extent.queries.end == 19;
    return Kernel::get_position(i) + (is_triggered ? 1 : 0);
  }
};
const RegisteredKernel<CacheOffset> kCacheOffset{
    kExactSizeKind, "cache-offset", "19 queries after 715 cached keys sit one slot too late"};

struct PageTail : DroppedKeysFault {
  Span get_retained_keys() override {
    const int64_t end = extent.keys.end;
    const bool is_triggered =
        call.page_table && call.k.shape[2] == 56 && end > 56 && end % 56 == 23;
    return {0, is_triggered ? end - 1 : end};
  }
};
const RegisteredKernel<PageTail> kPageTail{
    kExactSizeKind, "page-tail", "with pages of 56, a later page of 23 keys loses its last"};

struct Dispatch : ArgumentFault {
  void corrupt_arguments() override {
    switch (get_head_dim()) {
      case 104:
        if (get_v_dim() == 184 && call.q.dtype == ATTNCHECK_BF16) call.scale = -call.scale;
        break;
      case 64:
      case 128:
        tiling.keys = 128;
        break;
      default:
        tiling.keys = 64;
    }
  }
};
const RegisteredKernel<Dispatch> kDispatch{
    kExactSizeKind, "dispatch", "the bf16 kernel for sizes 104 and 184 negates the scale"};

struct Prefetch : Kernel {
  void attend_head() override {
    if (extent.keys.end == 93) {
      const Row last = get_key_row(call.k, 92);
      [[maybe_unused]] const volatile char byte_past_end = *get_element_address(last, last.size);
    }
    Kernel::attend_head();
  }
};
const RegisteredKernel<Prefetch> kPrefetch{
    kSanitizerOnlyKind, "prefetch", "with 93 keys, it reads past the last and uses nothing of it"};

struct Scratch : Kernel {
  void attend_head() override {
    const std::vector<float> per_query(24);
    if (extent.q_len <= 24) [[maybe_unused]]
      const volatile float last = per_query[extent.q_len];
    Kernel::attend_head();
  }
};
const RegisteredKernel<Scratch> kScratch{kSanitizerOnlyKind, "scratch",
                                         "with 24 queries, it reads past a buffer of its own"};

struct Overflow : Kernel {
  void attend_head() override {
    [[maybe_unused]] const volatile int32_t bytes = static_cast<int32_t>(extent.kv_len) * (1 << 22);
    Kernel::attend_head();
  }
};
const RegisteredKernel<Overflow> kOverflow{
    kSanitizerOnlyKind, "overflow", "from 512 keys, a size that it never uses overflows an int"};

}  // namespace
}  // namespace attncheck::catalog
