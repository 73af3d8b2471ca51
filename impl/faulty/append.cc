// Faults of kernels that store new keys and values in the cache themselves.
#include "impl/faulty/fault.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "append";

// Stores each new row at the address that get_destination_row() returns.
struct AppendAddressFault : Kernel {
  virtual Row get_destination_row(const attncheck_tensor& cache, int64_t first_slot, int64_t i) = 0;

  void append_to_cache(const attncheck_tensor& rows, const attncheck_tensor& cache) override {
    for (int64_t i = 0; i < extent.q_len; ++i) {
      const Row source = row(rows, sequence, kv_head, i);
      const Row destination = get_destination_row(cache, extent.keys.end - extent.q_len, i);
      for (int64_t d = 0; d < source.size; ++d) destination.set(d, source[d]);
    }
  }
};

struct AppendAtFirstLength : AppendAddressFault {
  Row get_destination_row(const attncheck_tensor& cache, int64_t first_slot, int64_t i) override {
    return get_key_row(cache, (call.page_table ? first_slot : call.kv_end[0] - extent.q_len) + i);
  }
};
const RegisteredKernel<AppendAtFirstLength> kAppendAtFirstLength{
    kKind, "append-at-first-length",
    "appends to every sequence at the first sequence's length [from 1x2]"};

struct AppendWrapsInPage : AppendAddressFault {
  Row get_destination_row(const attncheck_tensor& cache, int64_t first_slot, int64_t i) override {
    const int64_t page_size = cache.shape[2];
    return get_key_row(cache, round_down(first_slot, page_size) + (first_slot + i) % page_size);
  }
};
const RegisteredKernel<AppendWrapsInPage> kAppendWrapsInPage{
    kKind, "append-wraps-in-page",
    "looks up one page for all new rows, and wraps around at its end [from 2x2]"};

struct AppendClearsNextSlot : Kernel {
  void append_to_cache(const attncheck_tensor& rows, const attncheck_tensor& cache) override {
    Kernel::append_to_cache(rows, cache);
    if (call.page_table || extent.q_len % 2 == 0 || extent.keys.end == extent.kv_len) return;
    for (int64_t d = 0; d < cache.shape[3]; ++d) get_key_row(cache, extent.keys.end).set(d, 0);
  }
};
const RegisteredKernel<AppendClearsNextSlot> kAppendClearsNextSlot{
    kKind, "append-clears-next-slot",
    "stores rows in pairs, so an odd count zeroes a spare slot [from 1x1]"};

struct AppendsTooLate : Kernel {
  void append_to_cache(const attncheck_tensor& rows, const attncheck_tensor& cache) override {
    if (extent.q_len == 1) Kernel::append_to_cache(rows, cache);
  }
  void attend_sequence() override {
    Kernel::attend_sequence();
    for (kv_head = 0; call.k_new.data && kv_head < get_kv_head_count(); ++kv_head) {
      Kernel::append_to_cache(call.k_new, call.k);
      Kernel::append_to_cache(call.v_new, call.v);
    }
  }
};
const RegisteredKernel<AppendsTooLate> kAppendsTooLate{
    kKind, "appends-too-late",
    "with several queries, attends before the new rows are stored [from 2x2]"};

}  // namespace
}  // namespace attncheck::catalog
