// The fields of a Case, listed once. Tokens, JSON, constraints, generation, shrinking and mutation
// all work from this list.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/hash.h"
#include "spec/case.h"

namespace attncheck {

enum class Role : uint8_t {
  kSize,     // stored; every case has one
  kOption,   // stored; off by default
  kSeed,     // stored; seeds the tensor values
  kTrait,    // derived from the stored fields
  kArgument  // derived; with_X is 1 if the call passes the argument named X in `takes`
};

// Every value is represented as a double: an enum as its index, a flag as 0 or 1.
struct Field {
  std::string name;
  Role role = Role::kOption;
  std::string description;  // a format string; {} is replaced by the value
  double (*get_value)(const Case&) = nullptr;
  std::vector<std::string> value_names;  // for an enum
  double min = 0;
  double max = 1;
  bool integral = true;

  std::string rules;  // a constraint that every well-formed case satisfies

  // Stored fields only.
  void (*store_value)(Case&, double) = nullptr;
  double (*compute_default)(const Case&) = nullptr;  // set if the default depends on other fields
  double (*sample_value)(const Case&, Rng&) = nullptr;  // uniform sampling if null
  std::string precondition;  // the generator sets the field only in cases that satisfy this
  std::string correlated_constraint;   // makes the option harder to implement; often added with it
  std::string non_default_constraint;  // satisfied if the field differs from its default
  double probability = 0;              // of the generator setting the field
  bool hides_keys = false;

  // Derived fields only: the names of the stored fields that it is computed from.
  std::string dependencies;
  // Constraints from which the solver proves that no case exists. Either may be empty.
  std::string definition;  // of a flag: it holds exactly where the flag is set
  std::string invariant;   // it holds for every case

  size_t index = 0;
  bool decides_other_defaults = false;
  std::vector<const Field*> dependency_fields;

  bool is_stored() const { return store_value != nullptr; }
  bool is_valid_value(double value) const;
  double get_default(const Case& c) const;
  bool is_default(const Case& c) const { return get_value(c) == get_default(c); }
  double generate_value(const Case& c, Rng& rng) const;
  // Also updates dependent fields that are at their default, such as v_dim for head_dim.
  void set_value(Case& c, double value) const;

  std::string format_value(double value) const;
  // Throws InputError. It does not check the range.
  double parse_value(std::string_view word) const;
};

inline constexpr size_t kMaxFields = 192;

// Stored fields precede derived fields, and each field precedes its dependents.
const std::vector<Field>& get_fields();
const Field* find_field(std::string_view name);
// Throws InputError.
const Field& get_field(std::string_view name);

// The two parts of get_fields().
std::vector<Field> make_stored_fields();
std::vector<Field> make_derived_fields();

// A length in [low, high] that is often at or next to a multiple of a tile size.
int64_t sample_length(int64_t low, int64_t high, Rng& rng);

// Returns a human-readable description of `c`.
std::string describe_case(const Case& c);

}  // namespace attncheck
