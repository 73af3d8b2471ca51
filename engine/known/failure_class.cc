#include "engine/known/failure_class.h"

#include <algorithm>

#include "base/strings.h"
#include "properties/diagnosis/bug_patterns.h"

namespace attncheck {
namespace {

// With fewer keys, an incorrect mask or length often masks every key.
constexpr int64_t kMinZeroedKeys = 8;

// In the order of FailureClass.
std::vector<std::string> list_class_names() {
  return {"value", "not finite", "zeros", "error", "crash", "hang"};
}

bool contains_any(const std::string& reason, std::initializer_list<std::string_view> phrases) {
  const std::string lowercase = to_lowercase(reason);
  return std::ranges::any_of(phrases, [&](std::string_view phrase) {
    return lowercase.find(phrase) != std::string::npos;
  });
}

}  // namespace

FailureClass classify_failure(const FailureKind& kind, bool is_zero_output, const Case& c) {
  if (kind == FailureType::kCrash) return FailureClass::kCrash;
  if (kind == FailureType::kHang) return FailureClass::kHang;
  if (kind.is_error()) return FailureClass::kError;
  if (kind == FailureType::kNotFinite) return FailureClass::kNotFinite;
  return is_zero_output && c.kv_len >= kMinZeroedKeys ? FailureClass::kZeros : FailureClass::kValue;
}

std::string format_failure_classes(const FailureClasses& classes) {
  std::vector<std::string> names;
  for (const FailureClass value : classes)
    names.push_back(list_class_names()[static_cast<size_t>(value)]);
  return join_strings(names, ", ");
}

FailureClasses parse_failure_classes(const std::string& list) {
  const std::vector<std::string> names = list_class_names();
  FailureClasses classes;
  for (const std::string& item : split_string(to_lowercase(list), ",")) {
    const std::string name = join_strings(split_string(item), " ");
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) throw make_unknown_name_error("kind", name, names);
    classes.insert(static_cast<FailureClass>(found - names.begin()));
  }
  return classes;
}

// `reason` is the only record of the entry's original failure. --write-known copied it from the
// failure's cause or message.
FailureClasses infer_failure_classes(const std::string& reason, const Case& token_case,
                                     FailureClass token_class) {
  using enum FailureClass;
  const bool is_bug_pattern =
      std::ranges::count(list_bug_patterns(), reason, &BugPattern::cause) > 0;
  const bool is_value_message = contains_any(reason, {", but should be ", ", but was "});
  const bool describes_value =
      is_bug_pattern || is_value_message ||
      contains_any(reason, {"extreme values only", "lower precision class"});
  switch (token_class) {
    case kValue:
    case kNotFinite:
      return {kValue, kNotFinite};
    case kZeros:
      if (!describes_value || contains_any(reason, {" is 0, ", " is -0, "}) ||
          (is_bug_pattern && token_case.kv_len < kMinZeroedKeys))
        return {kValue, kNotFinite, kZeros};
      return {};
    case kError:
      return describes_value ? FailureClasses{} : FailureClasses{kError};
    case kCrash:
      return contains_any(reason, {"crash", "segfault", "segmentation", "segv", "abort", "signal",
                                   "assert", "illegal", "sanitizer", "core dump"})
                 ? FailureClasses{kCrash}
                 : FailureClasses{};
    case kHang:
      return contains_any(" " + reason, {" hang", "not return", "never return", "deadlock",
                                         "timeout", "time-out", "times out", "forever", "for ever"})
                 ? FailureClasses{kHang}
                 : FailureClasses{};
  }
  return {};
}

}  // namespace attncheck
