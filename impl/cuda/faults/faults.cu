// The fused kernel with one fault enabled. patches.cmake defines where each fault is injected.
#include <cuda_runtime.h>

#include <iterator>
#include <string>
#include <string_view>

#include "attncheck/backend.h"

namespace fused {

enum Fault {
  kWideWindow,
  kPageRow,
  kMissingBarrier,
  kIllegalAddress,
  kTrap,
  kBackwardMissingBarrier,
  kSoftcapSlope,
  kAtomicDq
};

// The kernel does not use call.variant, so that field passes the fault to the device.
__device__ inline bool has_fault(const attncheck_call& call, Fault fault) {
  return call.variant == fault;
}

// Whether the blocks that compute dk also add their terms to dq, which starts as 0.
__device__ inline bool has_atomic_dq(const attncheck_call& call) {
  return has_fault(call, kAtomicDq) && call.dq.dtype == ATTNCHECK_F32 && call.dk.data &&
         !call.q_offsets;
}

template <class KeyRow>
__device__ void add_to_dq(const attncheck_call& call, int64_t b, int head, int i, float factor,
                          const KeyRow& key) {
  const int64_t* stride = call.dq.stride;
  float* dq = static_cast<float*>(call.dq.data) + b * stride[0] + head * stride[1] + i * stride[2];
  for (int d = 0; d < call.dq.shape[3]; ++d) atomicAdd(dq + d * stride[3], factor * key[d]);
}

}  // namespace fused

#include "launch.cuh"  // The patched copy.

namespace {

struct FaultEntry {
  fused::Fault fault;
  const char* name;
  const char* description;
};

constexpr FaultEntry kFaults[] = {
    {fused::kWideWindow, "wide-window", "The left window includes one extra key."},
    {fused::kPageRow, "page-row", "The index into a page assumes that its size is a power of two."},
    {fused::kMissingBarrier, "missing-barrier", "Warps read a tile that others are still loading."},
    {fused::kIllegalAddress, "illegal-address", "kv_begin is read whenever kv_end is given."},
    {fused::kTrap, "trap", "An assertion on the device fails when V is wider than K."},
    {fused::kBackwardMissingBarrier, "backward-missing-barrier",
     "Warps read factors of dq that others are still computing."},
    {fused::kSoftcapSlope, "softcap-slope", "The backward pass omits the softcap's derivative."},
    {fused::kAtomicDq, "atomic-dq",
     "A float32 dq is summed by atomics, and is not declared unrepeatable."},
};

template <size_t Index>
void run_with_fault(attncheck::cuda::Call& call) {
  call.device.variant = kFaults[Index].fault;
  fused::run_attention(call);
}

template <size_t Index = 0>
const attncheck_backend* find_backend(std::string_view name) {
  if constexpr (Index == std::size(kFaults)) {
    return nullptr;
  } else {
    if (name != kFaults[Index].name) return find_backend<Index + 1>(name);
    static const attncheck_backend backend = fused::make_backend<run_with_fault<Index>>();
    return &backend;
  }
}

}  // namespace

extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  if (*name) return find_backend(name);
  static const std::string catalog = [] {
    std::string lines;
    for (const FaultEntry& entry : kFaults)
      lines += entry.name + ('\t' + std::string(entry.description)) + '\n';
    return lines;
  }();
  static attncheck_backend listing = *find_backend(kFaults[0].name);
  listing.catalog = catalog.c_str();
  return &listing;
}
