#include "harness/failure_kind.h"

#include <algorithm>
#include <cctype>

#include "base/strings.h"

namespace attncheck {
namespace {

using enum FailureType;

constexpr std::string_view kErrorPrefix = "error: ";
constexpr size_t kMaxSignatureLength = 160;

// Reports store these names, so they must not change.
constexpr std::pair<FailureType, std::string_view> kTypeNames[] = {{kNone, ""},
                                                                   {kValue, "value"},
                                                                   {kChanged, "changed"},
                                                                   {kNotFinite, "not finite"},
                                                                   {kCrash, "crash"},
                                                                   {kHang, "hang"},
                                                                   {kInputChanged, "input changed"},
                                                                   {kAppend, "append"},
                                                                   {kUnwritten, "unwritten"},
                                                                   {kOverrun, "overrun"},
                                                                   {kSwallowedNan, "swallowed"},
                                                                   {kRmsError, "rms"},
                                                                   {kBias, "bias"},
                                                                   {kAcceptedBadCall, "accepted"},
                                                                   {kGradient, "gradient"},
                                                                   {kDropout, "dropout"},
                                                                   {kShape, "shape"},
                                                                   {kWrongCell, "cell"},
                                                                   {kPolarity, "polarity"},
                                                                   {kHeadAxis, "head-axis"},
                                                                   {kOneMask, "one-mask"},
                                                                   {kTargetKeys, "target-keys"},
                                                                   {kNoPast, "no-past"},
                                                                   {kOverflow, "overflow"},
                                                                   {kSumOverflow, "sum-overflow"},
                                                                   {kNanFill, "nan-fill"},
                                                                   {kFillSign, "fill-sign"},
                                                                   {kWeakFill, "weak-fill"},
                                                                   {kNan, "nan"},
                                                                   {kBits, "bits"},
                                                                   {kRandom, "random"},
                                                                   {kNoDependence, "blind"},
                                                                   {kHiddenKeyWeight, "weight"},
                                                                   {kWeightSum, "sum"}};

}  // namespace

FailureKind make_error_kind(std::string_view message) {
  FailureKind kind(kError);
  std::string& signature = kind.error_signature;
  // Numbers change as a case shrinks, so each becomes one '#'.
  for (const char character :
       message.substr(0, std::min(message.find('\n'), kMaxSignatureLength))) {
    const bool is_digit = std::isdigit(static_cast<unsigned char>(character)) != 0;
    if (!is_digit || !signature.ends_with('#')) signature += is_digit ? '#' : character;
  }
  return kind;
}

std::string format_failure_kind(const FailureKind& kind) {
  for (const auto& [type, name] : kTypeNames) {
    if (type == kind.type) return std::string(name);
  }
  return std::string(kErrorPrefix) + kind.error_signature;
}

FailureKind parse_failure_kind(std::string_view name) {
  for (const auto& [type, type_name] : kTypeNames) {
    if (type_name == name) return type;
  }
  if (!name.starts_with(kErrorPrefix))
    throw InputError(format_string("unknown failure kind '{:.40}'", name));
  FailureKind kind(kError);
  kind.error_signature = name.substr(kErrorPrefix.size());
  return kind;
}

}  // namespace attncheck
