// The dtype table: one row and one codec for each dtype of backend.h. C++17 or later.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "attncheck/backend.h"
#include "attncheck/fp8.h"
#include "attncheck/half.h"

namespace attncheck {

struct DtypeInfo {
  uint32_t code;        // The constant of backend.h.
  const char* name;     // In tokens, constraints and reports.
  const char* aliases;  // Other names that users may type, separated by spaces.
  const char* safetensors_name;
  const char* array_library_name;  // In PyTorch, and in NumPy with ml_dtypes.
  int bit_count;
  bool is_float;  // A floating-point dtype of 16 bits or more. The 8-bit ones only hold codes.
  bool has_nan;
  bool has_infinity;
  double roundoff;  // The largest relative error of rounding a normal number.
  // The largest absolute error near zero. Float16 has gradual underflow on all hardware; the
  // others may flush subnormals to zero. Float64's also covers where the oracle's exp() does.
  double underflow;
  double largest;
  // The word that fills unused memory: NaN in each element, if the dtype has NaN. Outputs have
  // their own payload, to distinguish a NaN that was copied from an input's gap.
  uint64_t input_canary;
  uint64_t output_canary;
};

// Floating-point rows come first. Shrinking prefers earlier ones, so a new one follows them.
// clang-format off
inline constexpr DtypeInfo kDtypeTable[] = {
    {ATTNCHECK_F32, "f32", "float32 fp32 float", "F32", "float32", 32, true, true, true,
     0x1p-24, 0x1p-126, 0x1.fffffep127, 0x7fe000177fe00017, 0x7fe0002d7fe0002d},
    {ATTNCHECK_F64, "f64", "float64 fp64 double", "F64", "float64", 64, true, true, true,
     0x1p-53, 0x1p-1000, 0x1.fffffffffffffp1023, 0x7ffc000000000017, 0x7ffc00000000002d},
    {ATTNCHECK_F16, "f16", "float16 fp16 half", "F16", "float16", 16, true, true, true,
     0x1p-11, 0x1p-25, 65504, 0x7fd77fd77fd77fd7, 0x7fed7fed7fed7fed},
    {ATTNCHECK_BF16, "bf16", "bfloat16", "BF16", "bfloat16", 16, true, true, true,
     0x1p-8, 0x1p-126, 0x1.fep127, 0x7fd77fd77fd77fd7, 0x7fed7fed7fed7fed},
    {ATTNCHECK_BOOL, "bool", "", "BOOL", "bool", 8, false, false, false,
     0, 0, 1, 0x0101000101000100, 0x0101000101000100},
    {ATTNCHECK_I32, "i32", "", "I32", "int32", 32, false, false, false,
     0, 0, 0x7fffffff, 0x7fd77fd77fd77fd7, 0x7fed7fed7fed7fed},
    {ATTNCHECK_E4M3, "e4m3", "", "F8_E4M3", "float8_e4m3fn", 8, false, true, false,
     0x1p-4, 0x1p-10, 448, 0x7f7f7f7f7f7f7f7f, 0xffffffffffffffff},
    {ATTNCHECK_E5M2, "e5m2", "", "F8_E5M2", "float8_e5m2", 8, false, true, true,
     0x1p-3, 0x1p-17, 57344, 0x7f7f7f7f7f7f7f7f, 0xffffffffffffffff},
    {ATTNCHECK_I8, "i8", "", "I8", "int8", 8, false, false, false,
     0, 0.5, 127, 0x7f7f7f7f7f7f7f7f, 0x8181818181818181},
    {ATTNCHECK_E8M0, "e8m0", "", "F8_E8M0", "float8_e8m0fnu", 8, false, true, false,
     0.5, 0x1p-127, 0x1p127, 0xffffffffffffffff, 0xffffffffffffffff},
};
// clang-format on

// Converts between a dtype's `Storage` and arithmetic types. A row without one does not compile.
template <uint32_t Code>
struct DtypeCodec;

namespace detail {

template <class Native>
struct NativeCodec {
  using Storage = Native;
  static Native decode(Storage stored) { return stored; }
  template <class T>
  static Storage encode(T value) {
    return static_cast<Storage>(value);
  }
};

template <class Bits, float (*Decode)(Bits), Bits (*Encode)(float)>
struct NarrowFloatCodec {
  using Storage = Bits;
  static float decode(Storage stored) { return Decode(stored); }
  template <class T>
  static Storage encode(T value) {
    return Encode(static_cast<float>(value));
  }
};

}  // namespace detail

template <>
struct DtypeCodec<ATTNCHECK_F32> : detail::NativeCodec<float> {};
template <>
struct DtypeCodec<ATTNCHECK_F64> : detail::NativeCodec<double> {};
template <>
struct DtypeCodec<ATTNCHECK_F16> : detail::NarrowFloatCodec<uint16_t, from_f16, to_f16> {};
template <>
struct DtypeCodec<ATTNCHECK_BF16> : detail::NarrowFloatCodec<uint16_t, from_bf16, to_bf16> {};
template <>
struct DtypeCodec<ATTNCHECK_E4M3> : detail::NarrowFloatCodec<uint8_t, from_e4m3, to_e4m3> {};
template <>
struct DtypeCodec<ATTNCHECK_E5M2> : detail::NarrowFloatCodec<uint8_t, from_e5m2, to_e5m2> {};
template <>
struct DtypeCodec<ATTNCHECK_E8M0> : detail::NarrowFloatCodec<uint8_t, from_e8m0, to_e8m0> {};
template <>
struct DtypeCodec<ATTNCHECK_I8> : detail::NativeCodec<int8_t> {
  template <class T>
  static Storage encode(T value) {
    return to_int8(static_cast<float>(value));
  }
};
template <>
struct DtypeCodec<ATTNCHECK_I32> : detail::NativeCodec<int32_t> {};
template <>
struct DtypeCodec<ATTNCHECK_BOOL> : detail::NativeCodec<uint8_t> {
  template <class T>
  static Storage encode(T value) {
    return value != 0;
  }
};

// Throws std::invalid_argument, or aborts if exceptions are disabled.
[[noreturn]] __attribute__((cold)) inline void reject_dtype(uint32_t code) {
  char message[40];
  std::snprintf(message, sizeof message, "unsupported dtype %#x", code);
#if defined(__cpp_exceptions)
  throw std::invalid_argument(message);
#else
  std::fprintf(stderr, "attncheck: %s\n", message);
  std::abort();
#endif
}

// Returns nullptr if `code` has no row.
constexpr const DtypeInfo* find_dtype_info(uint32_t code) {
  for (const DtypeInfo& info : kDtypeTable) {
    if (info.code == code) return &info;
  }
  return nullptr;
}

// Throws if `code` has no row.
constexpr const DtypeInfo& get_dtype_info(uint32_t code) {
  for (const DtypeInfo& info : kDtypeTable) {
    if (info.code == code) return info;
  }
  reject_dtype(code);
}

namespace detail {

// Inlined, so that the compiler turns the recursion into one switch in the caller.
template <bool FloatsOnly, size_t Index = 0, class Visitor>
__attribute__((always_inline)) inline void visit_codec_from(uint32_t code, Visitor& visitor) {
  if constexpr (Index == sizeof kDtypeTable / sizeof kDtypeTable[0]) {
    reject_dtype(code);
  } else {
    constexpr DtypeInfo kInfo = kDtypeTable[Index];
    using Codec = DtypeCodec<kInfo.code>;
    static_assert(8 * sizeof(typename Codec::Storage) == kInfo.bit_count &&
                      (kInfo.code >> 8 & 0xff) == kInfo.bit_count,
                  "the row, the codec and the code must agree on the bit count");
    if constexpr (kInfo.is_float || !FloatsOnly) {
      if (code == kInfo.code) return visitor(Codec{});
    }
    visit_codec_from<FloatsOnly, Index + 1>(code, visitor);
  }
}

}  // namespace detail

// Calls visitor(DtypeCodec<code>{}). Throws if `code` has no row.
template <class Visitor>
__attribute__((always_inline)) inline void visit_codec(uint32_t code, Visitor&& visitor) {
  detail::visit_codec_from<false>(code, visitor);
}

// Likewise, but also throws if `code` is not a floating-point dtype.
template <class Visitor>
__attribute__((always_inline)) inline void visit_float_codec(uint32_t code, Visitor&& visitor) {
  detail::visit_codec_from<true>(code, visitor);
}

}  // namespace attncheck
