// Device addressing of one sequence's rows, and the key visibility rules for its queries.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>

#include "attncheck/backend.h"

namespace fused {

constexpr float kHidden = -INFINITY;

// A view of a tensor's last axis. All threads take the same branch on its dtype, so one kernel
// supports every combination of dtypes.
class Row {
 public:
  // An axis of size 1 broadcasts.
  __device__ Row(const attncheck_tensor& tensor, int64_t a, int64_t b, int64_t c)
      : data_(tensor.data),
        dtype_(tensor.dtype),
        offset_(a * get_stride(tensor, 0) + b * get_stride(tensor, 1) + c * get_stride(tensor, 2)),
        stride_(get_stride(tensor, 3)) {}

  __device__ float operator[](int i) const {
    if (dtype_ == ATTNCHECK_F32) return get_element<float>(i);
    if (dtype_ == ATTNCHECK_F16) return __half2float(get_element<__half>(i));
    if (dtype_ == ATTNCHECK_BF16) return __bfloat162float(get_element<__nv_bfloat16>(i));
    if (dtype_ == ATTNCHECK_E4M3) return static_cast<float>(get_element<__nv_fp8_e4m3>(i));
    if (dtype_ == ATTNCHECK_E5M2) return static_cast<float>(get_element<__nv_fp8_e5m2>(i));
    return get_element<uint8_t>(i);
  }

  __device__ void set_element(int i, float value) const {
    if (dtype_ == ATTNCHECK_F32) get_element<float>(i) = value;
    if (dtype_ == ATTNCHECK_F16) get_element<__half>(i) = __float2half(value);
    if (dtype_ == ATTNCHECK_BF16) get_element<__nv_bfloat16>(i) = __float2bfloat16(value);
    if (dtype_ == ATTNCHECK_E4M3) get_element<__nv_fp8_e4m3>(i) = __nv_fp8_e4m3(value);
    if (dtype_ == ATTNCHECK_E5M2) get_element<__nv_fp8_e5m2>(i) = __nv_fp8_e5m2(value);
  }

 private:
  __device__ static int64_t get_stride(const attncheck_tensor& tensor, int axis) {
    return tensor.shape[axis] == 1 ? 0 : tensor.stride[axis];
  }

  template <class T>
  __device__ T& get_element(int i) const {
    return static_cast<T*>(data_)[offset_ + i * stride_];
  }

  void* data_;
  uint32_t dtype_;
  int64_t offset_;
  int64_t stride_;
};

// The half-open range of slot indices [begin, end).
struct Span {
  int begin;
  int end;

  __device__ bool contains(int j) const { return begin <= j && j < end; }
  __device__ void clamp_begin(int64_t j) { begin = j <= begin ? begin : j < end ? j : end; }
  __device__ void clamp_end(int64_t j) { end = j >= end ? end : j > begin ? j : begin; }
};

struct Sequence {
  __device__ Sequence(const attncheck_call& arguments, int index) : call(arguments), b(index) {
    q_len = call.q_offsets ? call.q_offsets[b + 1] - call.q_offsets[b] : call.q.shape[2];
    kv_len = call.kv_offsets ? call.kv_offsets[b + 1] - call.kv_offsets[b] : call.k.shape[2];
    if (call.page_table) kv_len = call.pages_per_sequence * call.k.shape[2];
    queries = {call.q_begin ? call.q_begin[b] : 0, call.q_end ? call.q_end[b] : q_len};
    keys = {call.kv_begin ? call.kv_begin[b] : 0, call.kv_end ? call.kv_end[b] : kv_len};
    prefix_end = keys.begin + call.prefix;
    for (int j = keys.begin; j < prefix_end && j < keys.end; ++j) prefix_end += is_hole(j);
  }

  // Row i of q, out or lse, or of a gradient or saved state of that shape.
  __device__ Row get_query_row(const attncheck_tensor& tensor, int head, int i) const {
    return call.q_offsets ? Row(tensor, 0, head, call.q_offsets[b] + i) : Row(tensor, b, head, i);
  }

  // Slot j of k, v, dk or dv.
  __device__ Row get_key_row(const attncheck_tensor& tensor, int kv_head, int j) const {
    if (call.kv_offsets) return {tensor, 0, kv_head, call.kv_offsets[b] + j};
    if (!call.page_table) return {tensor, b, kv_head, j};
    const int page_size = tensor.shape[2];
    const int page = call.page_table[b * call.pages_per_sequence + j / page_size];
    return {tensor, page, kv_head, j % page_size};
  }

  // `descale` is k_descale or v_descale.
  __device__ float get_descale(const attncheck_tensor& descale, int kv_head, int j) const {
    if (!descale.data) return 1;
    const bool is_per_slot = call.descale == ATTNCHECK_DESCALE_TOKEN;
    return (is_per_slot ? get_key_row(descale, kv_head, j) : Row(descale, b, kv_head, 0))[0];
  }

  __device__ int get_position(int i) const {
    return call.bottom_right ? i + keys.end - queries.end : i;
  }

  // Returns the keys visible to query `i` under the position rules, which are always contiguous.
  __device__ Span get_key_range(int i) const {
    if (!queries.contains(i)) return {0, 0};
    const int64_t pos = get_position(i);
    Span span = keys;
    if (call.causal) span.clamp_end(pos < prefix_end ? prefix_end : pos + 1);
    if (call.window_left >= 0) span.clamp_begin(pos - call.window_left);
    if (call.window_right >= 0) span.clamp_end(pos + call.window_right + 1);
    if (call.chunk) {
      if (pos < keys.begin) return {0, 0};
      const int64_t chunk_begin = pos - (pos - keys.begin) % call.chunk;
      span.clamp_begin(chunk_begin);
      span.clamp_end(chunk_begin + call.chunk);
    }
    return span;
  }

  // Returns the additive bias for key `j` in get_key_range(i), or kHidden if the key is masked.
  __device__ float compute_bias(int head, int i, int j) const {
    if (is_hole(j)) return kHidden;
    if (call.q_document && call.q_document[b * q_len + i] != call.kv_document[b * kv_len + j]) {
      return kHidden;
    }
    float sum = call.mask.data ? Row(call.mask, b, head, i)[j] : 0;
    if (call.mask.data && call.mask.dtype == ATTNCHECK_BOOL) sum = sum != 0 ? 0 : kHidden;
    if (call.alibi_slopes) sum -= call.alibi_slopes[head] * abs(get_position(i) - j);
    return sum;
  }

  __device__ bool is_hole(int j) const { return call.kv_hole && call.kv_hole[b * kv_len + j]; }

  const attncheck_call& call;
  int64_t b;
  int q_len, kv_len;   // The slot counts, including padding.
  Span queries, keys;  // The ranges that are not padding.
  int64_t prefix_end;  // The slot after the first `prefix` real keys.
};

}  // namespace fused
