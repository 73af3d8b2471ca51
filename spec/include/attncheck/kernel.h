// Optional helpers for writing a backend in C++17 or later.
#pragma once

#include <cstdio>
#include <exception>
#include <stdexcept>
#include <type_traits>

#include "attncheck/backend.h"
#include "attncheck/tensor.h"

namespace attncheck {

// Throw this to decline a call. Any other exception is a failure.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One sequence of a call, addressed the same way whether it is padded, packed or paged.
class Sequence {
 public:
  Sequence(const attncheck_call& call, int64_t index) : call_(call), index_(index) {
    q_len = call.q_offsets ? call.q_offsets[index + 1] - call.q_offsets[index] : call.q.shape[2];
    kv_len = call.k.shape[2];
    if (call.kv_offsets) kv_len = call.kv_offsets[index + 1] - call.kv_offsets[index];
    if (call.page_table) kv_len = call.pages_per_sequence * call.k.shape[2];
    q_begin = call.q_begin ? call.q_begin[index] : 0;
    q_end = call.q_end ? call.q_end[index] : q_len;
    kv_begin = call.kv_begin ? call.kv_begin[index] : 0;
    kv_end = call.kv_end ? call.kv_end[index] : kv_len;
  }

  // Row i of q, out, lse or weights, or of a gradient or saved state of that shape.
  Row query_row(const attncheck_tensor& tensor, int64_t head, int64_t i) const {
    if (call_.q_offsets) return row(tensor, 0, head, call_.q_offsets[index_] + i);
    return row(tensor, index_, head, i);
  }

  // Slot j of k, v, dk or dv.
  Row key_row(const attncheck_tensor& tensor, int64_t kv_head, int64_t j) const {
    if (call_.page_table) {
      const int64_t page_size = tensor.shape[2];
      const int64_t page = call_.page_table[index_ * call_.pages_per_sequence + j / page_size];
      return row(tensor, page, kv_head, j % page_size);
    }
    if (call_.kv_offsets) return row(tensor, 0, kv_head, call_.kv_offsets[index_] + j);
    return row(tensor, call_.cache_batch_idx ? call_.cache_batch_idx[index_] : index_, kv_head, j);
  }

  // The descales of slot j: one, or one for each block. `descale` is k_descale or v_descale, and
  // must be present. `format` is k_format or v_format.
  Row descale_row(const attncheck_tensor& descale, int32_t format, int64_t kv_head,
                  int64_t j) const {
    const bool is_per_slot =
        format >= ATTNCHECK_FORMAT_MXFP8 || call_.descale == ATTNCHECK_DESCALE_TOKEN;
    return is_per_slot ? key_row(descale, kv_head, j) : row(descale, index_, kv_head, 0);
  }

  int64_t q_len, q_begin, q_end;     // Its query slots, and the real ones among them.
  int64_t kv_len, kv_begin, kv_end;  // Its key slots, and the real ones among them.

 private:
  const attncheck_call& call_;
  int64_t index_;
};

// Throws if the shapes of a call contradict each other.
inline void require_consistent(const attncheck_call& call) {
  const auto require = [](bool holds, const char* complaint) {
    if (!holds) throw std::invalid_argument(complaint);
  };
  require(call.k.shape[3] == call.q.shape[3], "q and k differ in head size");
  for (int axis = 0; axis < 3; ++axis) {
    require(call.k.shape[axis] == call.v.shape[axis], "k and v differ in shape");
  }
  require(call.q.shape[1] % call.k.shape[1] == 0, "key heads do not divide query heads");
  require(call.page_table || call.cache_batch_idx || call.k.shape[0] == call.q.shape[0],
          "q and k differ in batch size");
  for (int64_t b = 0; b < call.batch; ++b) {
    const Sequence sequence(call, b);
    require(sequence.kv_end <= sequence.kv_len, "a key length is past the end of k");
  }
  const int64_t scores[] = {call.batch, call.q.shape[1], call.q.shape[2], call.k.shape[2]};
  for (int axis = 0; call.mask.data && axis < 4; ++axis) {
    require(call.mask.shape[axis] == 1 || call.mask.shape[axis] == scores[axis],
            "the mask does not broadcast to the scores");
  }
}

// Calls `kernel(call)` or `kernel(call, reply)`, and turns its exceptions into a status.
template <class Kernel>
int32_t run_catching(Kernel&& kernel, const attncheck_call& call, attncheck_reply& reply) {
  try {
    if constexpr (std::is_invocable_v<Kernel, const attncheck_call&>) {
      kernel(call);
    } else {
      kernel(call, reply);
    }
    return ATTNCHECK_OK;
  } catch (const std::exception& error) {
    std::snprintf(reply.message, sizeof reply.message, "%s", error.what());
    return dynamic_cast<const Unsupported*>(&error) ? ATTNCHECK_UNSUPPORTED : ATTNCHECK_ERROR;
  }
}

// A descriptor that runs `Kernel`. Fill in its other fields as needed.
template <auto Kernel>
attncheck_backend make_backend(const char* takes, const char* supports = nullptr,
                               const char* declares = nullptr) {
  attncheck_backend backend{};
  backend.size = sizeof backend;
  backend.abi_version = ATTNCHECK_ABI_VERSION;
  backend.takes = takes;
  backend.supports = supports;
  backend.declares = declares;
  backend.run = [](void*, const attncheck_call* call, attncheck_reply* reply) {
    return run_catching(Kernel, *call, *reply);
  };
  return backend;
}

}  // namespace attncheck

// ATTNCHECK_BACKEND(kernel, takes [, supports [, declares]]) makes this library a plugin.
#define ATTNCHECK_BACKEND(kernel, ...)                                                     \
  extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {            \
    static const attncheck_backend backend = attncheck::make_backend<kernel>(__VA_ARGS__); \
    return *name ? nullptr : &backend;                                                     \
  }
