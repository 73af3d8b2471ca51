// Selects among the copies of a function that Highway compiles for each instruction set.
// HWY_DYNAMIC_DISPATCH needs Highway's shared library. That would load its libstdc++ into the
// user's interpreter, where it may clash with PyTorch's.
#pragma once

#include <atomic>
#include <cstdint>

#include "hwy/detect_targets.h"

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace attncheck {

// Returns the mask of Highway targets beyond the baseline that this processor supports.
inline int64_t detect_simd_targets() {
#if defined(__x86_64__)
  // Every processor with these also has the others that Highway's AVX2 target uses.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2"))
    return 0;
  const bool has_avx512 = __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return has_avx512 ? HWY_AVX2 | HWY_AVX3 : HWY_AVX2;
#elif defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_AES ? HWY_NEON : 0;
#else
  return 0;
#endif
}

// Tests store a subset here, and 0 selects the baseline.
inline std::atomic<int64_t>& get_enabled_simd_targets() {
  static std::atomic<int64_t> targets = detect_simd_targets();
  return targets;
}

// Calls test() once with each instruction set that this processor supports.
template <class Test>
void for_each_simd_target(Test test) {
  const int64_t supported = detect_simd_targets();
  get_enabled_simd_targets() = 0;
  test();
  for (int64_t remaining = supported; remaining != 0; remaining &= remaining - 1) {
    get_enabled_simd_targets() = remaining & -remaining;
    test();
  }
  get_enabled_simd_targets() = supported;
}

template <int64_t kTarget>
struct SimdTarget {};

// Returns get_function(SimdTarget<target>{}) for the best enabled target in `kCompiled`.
template <int64_t kCompiled, int64_t kBaseline, class GetFunction>
auto select_simd_function(GetFunction get_function) {
  if constexpr (kCompiled == 0) {
    return get_function(SimdTarget<kBaseline>{});
  } else {
    // Better targets have lower bits.
    constexpr int64_t kBest = kCompiled & -kCompiled;
    if (get_enabled_simd_targets() & kBest) return get_function(SimdTarget<kBest>{});
    return select_simd_function<kCompiled & ~kBest, kBaseline>(get_function);
  }
}

}  // namespace attncheck

// Use this in namespace attncheck, in the part of a file that is compiled for each target.
#define ATTNCHECK_SIMD_EXPORT(function) \
  constexpr auto select_##function(SimdTarget<HWY_TARGET>) { return &HWY_NAMESPACE::function; }

#define ATTNCHECK_SIMD_DISPATCH(function)               \
  select_simd_function<HWY_TARGETS, HWY_STATIC_TARGET>( \
      [](auto target) { return select_##function(target); })
