// How a case failed. Shrinking preserves the kind, and deduplication compares it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace attncheck {

enum class FailureType : uint8_t {
  kNone,
  // Any target
  kError,
  kCrash,
  kHang,
  kValue,
  kShape,
  // Kernels
  kChanged,
  kNotFinite,
  kInputChanged,
  kAppend,
  kUnwritten,
  kOverrun,
  kSwallowedNan,
  kRmsError,
  kBias,
  kAcceptedBadCall,
  kGradient,
  kDropout,
  // Mask builders
  kWrongCell,
  kPolarity,
  kHeadAxis,
  kOneMask,
  kTargetKeys,
  kNoPast,
  kOverflow,
  kSumOverflow,
  kNanFill,
  kFillSign,
  kWeakFill,
  // Models
  kNan,
  kBits,
  kRandom,
  kNoDependence,
  kHiddenKeyWeight,
  kWeightSum,
};

struct FailureKind {
  FailureKind(FailureType failure_type = FailureType::kNone) : type(failure_type) {}

  FailureType type;
  std::string error_signature;  // for kError: the first line of the message, without its numbers

  bool is_error() const { return type == FailureType::kError; }
  bool operator==(const FailureKind&) const = default;
};

// The kind of an error that the backend reported with `message`.
FailureKind make_error_kind(std::string_view message);

// The `kind` of a JSON report, such as "value" or "error: head size # is not supported".
std::string format_failure_kind(const FailureKind& kind);
// Throws InputError.
FailureKind parse_failure_kind(std::string_view name);

}  // namespace attncheck
