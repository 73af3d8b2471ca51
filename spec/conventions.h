// A backend's declared deviations from the spec.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace attncheck {

enum class EmptyRows : uint8_t { kZero, kNan, kAny };
enum class EmptyLse : uint8_t { kNegativeInfinity, kPositiveInfinity, kZero };

// What a true or a 1 means in a builder's mask.
enum class Polarity : uint8_t { kAny, kVisible, kHidden, kAdditive };

// The default values match the spec.
struct Conventions {
  EmptyRows empty_rows = EmptyRows::kZero;
  bool any_pad_rows = false;
  uint32_t precision = 0;  // precision classes of the C header
  bool unrepeatable = false;
  uint32_t unrepeatable_gradients = 0;  // bits of attncheck_call::gradients
  bool key_coupling = false;
  bool nan_in_cache_leaks = false;
  EmptyLse empty_lse = EmptyLse::kNegativeInfinity;
  bool lse_base_2 = false;
  bool signed_alibi = false;
  bool rotates_each_query = false;
  Polarity polarity = Polarity::kAny;
  bool broadcasts_3d = false;  // a builder's three-axis mask gets no head axis before it is used
  int workers = 0;             // how many processes may share the device; 0 for no limit

  // Applies "key=value key=value". Throws InputError.
  void apply_declarations(std::string_view declarations);
  // Returns the non-default values, in the format that apply_declarations() parses.
  std::vector<std::string> list_declarations() const;
};

// The defaults with `declarations` applied. Throws InputError.
inline Conventions parse_declarations(std::string_view declarations) {
  Conventions conventions;
  conventions.apply_declarations(declarations);
  return conventions;
}

// Returns common deviations from the spec, such as "empty_rows=nan", least permissive first.
std::vector<std::string> list_candidate_declarations();

}  // namespace attncheck
