// Faults with page tables.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "paged";

// Base for kernels that compute the wrong page index, or the wrong row index within a page.
struct PagedLookup : KeyAddressFault {
  virtual Row look_up_row(const attncheck_tensor& tensor, int64_t j) = 0;

  Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) override {
    return call.page_table ? look_up_row(tensor, j) : get_correct_row(tensor, j);
  }
  int64_t get_page_size() const { return call.k.shape[2]; }
  int64_t get_page_index(int64_t j) const {
    return call.page_table[sequence * call.pages_per_sequence + j / get_page_size()];
  }
};

struct PageSizeMasked : PagedLookup {
  Row look_up_row(const attncheck_tensor& tensor, int64_t j) override {
    return row(tensor, get_page_index(j), kv_head, j & (get_page_size() - 1));
  }
};
const RegisteredKernel<PageSizeMasked> kPageSizePowerOfTwo{
    kKind, "page-size-power-of-two", "finds the row in a page with a bit mask [from 1x2]"};

struct PagePerTile : PagedLookup {
  Row look_up_row(const attncheck_tensor& tensor, int64_t j) override {
    const int64_t first = get_page_size() >= 16 ? round_down(j, 16) : j;
    return row(tensor, get_page_index(first), kv_head, first % get_page_size() + j - first);
  }
};
const RegisteredKernel<PagePerTile> kPagePer16Keys{
    kKind, "page-per-16-keys",
    "with pages of 16 or more, looks one up for each 16 keys [from 1x18]"};

struct PageNumberUint16 : PagedLookup {
  Row look_up_row(const attncheck_tensor& tensor, int64_t j) override {
    return row(tensor, static_cast<uint16_t>(get_page_index(j)), kv_head, j % get_page_size());
  }
};
const RegisteredKernel<PageNumberUint16> kPageNumberUint16{kKind, "page-number-uint16",
                                                           "page numbers wrap at 2^16 [from 1x1]"};

struct PageOffsetInt32 : PagedLookup {
  Row look_up_row(const attncheck_tensor& tensor, int64_t j) override {
    return offset_row(row(tensor, 0, kv_head, j % get_page_size()),
                      static_cast<int32_t>(get_page_index(j) * tensor.stride[0]));
  }
};
const RegisteredKernel<PageOffsetInt32> kPageOffsetInt32{
    kKind, "page-offset-int32", "a page's number times its stride wraps at 2^31 [from 1x1]"};

struct TableStrideOfOwnLength : PagedLookup {
  Row look_up_row(const attncheck_tensor& tensor, int64_t j) override {
    const int64_t used_page_count = round_up(extent.keys.end, get_page_size()) / get_page_size();
    return row(tensor, call.page_table[sequence * used_page_count + j / get_page_size()], kv_head,
               j % get_page_size());
  }
};
const RegisteredKernel<TableStrideOfOwnLength> kTableStrideOfOwnLength{
    kKind, "table-stride-of-own-length",
    "uses a sequence's page count as the row stride of the page table [from 1x1]"};

struct FullLastPageDropped : DroppedKeysFault {
  Span get_retained_keys() override {
    const int64_t page_size = call.k.shape[2];
    const bool is_last_page_full =
        call.page_table && page_size > 1 && extent.keys.end % page_size == 0;
    return {0, extent.keys.end - (is_last_page_full ? page_size : 0)};
  }
};
const RegisteredKernel<FullLastPageDropped> kFullLastPageDropped{
    kKind, "full-last-page-dropped",
    "uses length % page_size as the last page's key count [from 1x2]"};

struct StalePageTimesZero : Kernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    if (call.page_table && keys.end % tensor.shape[2] == 0 && keys.end < extent.kv_len) ++keys.end;
    Kernel::load_panel(tensor, keys, panel);
  }
};
const RegisteredKernel<StalePageTimesZero> kStalePageTimesZero{
    kKind, "stale-page-times-zero",
    "after a full page, loads from the next, stale entry and multiplies by 0 [from 1x1]"};

struct PageTailTimesZero : Kernel {
  void load_panel(const attncheck_tensor& tensor, Span keys, Panel& panel) override {
    if (call.page_table && &panel == &v_panel) keys.end = round_up(keys.end, tensor.shape[2]);
    Kernel::load_panel(tensor, keys, panel);
  }
};
const RegisteredKernel<PageTailTimesZero> kPageTailTimesZero{
    kKind, "page-tail-times-zero",
    "loads all of V's last page and multiplies its tail by 0 [from 1x1]"};

struct WindowByPages : Kernel {
  Span get_visible_keys(int64_t i) override {
    Span keys = Kernel::get_visible_keys(i);
    if (call.page_table && call.window_left >= 0 && !keys.empty()) {
      keys.begin = std::max(extent.keys.begin, round_down(keys.begin, call.k.shape[2]));
    }
    return keys;
  }
};
const RegisteredKernel<WindowByPages> kWindowByPages{
    kKind, "window-by-pages",
    "a window over a paged cache starts at the start of a page [from 1x2]"};

}  // namespace
}  // namespace attncheck::catalog
