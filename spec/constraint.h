// Constraints on cases: a property's domain, what a backend supports, --where, a ledger entry.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "spec/fields.h"

namespace attncheck {

// A number, or the value of another field.
struct Operand {
  const Field* field = nullptr;
  double number = 0;

  double get_value(const Case& c) const { return field ? field->get_value(c) : number; }
};

// Opposites differ in the lowest bit.
enum class Relation : uint8_t { kIn, kNotIn, kAtMost, kAbove, kAtLeast, kBelow };

// field [% modulus] relation operand[,operand...]
struct Atom {
  const Field* field = nullptr;
  Operand modulus;
  Relation relation = Relation::kIn;
  std::vector<Operand> operands;

  bool has_modulus() const { return modulus.field || modulus.number != 0; }
  bool is_satisfied_by(const Case& c) const {
    return is_satisfied_by_value(field->get_value(c), c);
  }
  // Evaluates the atom with `value` as the value of `field`, and the other fields from `c`.
  bool is_satisfied_by_value(double value, const Case& c) const;
  Atom make_negation() const;
  std::string to_string() const;
};

// Tests whether some adjacent fields of a Case have their default values. Unless set, it is false.
struct DefaultsTest {
  size_t offset = 0;  // in bytes
  uint64_t mask = 0;
  uint64_t default_bits = 1;

  uint64_t read_bits(const Case& c) const {
    uint64_t bits = 0;
    std::memcpy(&bits, reinterpret_cast<const char*>(&c) + offset, sizeof bits);
    return bits & mask;
  }
  bool is_satisfied_by(const Case& c) const { return read_bits(c) == default_bits; }
};

// A disjunction of atoms.
struct Clause {
  std::vector<Atom> atoms;
  // Implies the clause. Most options are off in most cases, so it spares evaluating most atoms.
  // Constraint sets it.
  DefaultsTest shortcut;

  bool is_satisfied_by(const Case& c) const {
    return shortcut.is_satisfied_by(c) || has_satisfied_atom(c);
  }
  bool has_satisfied_atom(const Case& c) const;
  std::string to_string() const;
};

// A conjunction of clauses. Every case satisfies the empty constraint.
class Constraint {
 public:
  Constraint() = default;
  // Parses "dtype=bf16 head_dim=64,128 kv_len%128=0 causal=0|q_len=kv_len". Throws InputError.
  // `max_length` limits users' input; text from to_string() may be longer.
  explicit Constraint(std::string_view source, size_t max_length = 1 << 14);

  explicit Constraint(const Clause& clause) { add_clause(clause); }

  const std::vector<Clause>& get_clauses() const { return clauses_; }
  // Returns the first clause that `c` violates, or nullptr.
  const Clause* find_violated_clause(const Case& c) const;
  bool is_satisfied_by(const Case& c) const { return find_violated_clause(c) == nullptr; }
  std::string to_string() const;

  Constraint& operator+=(const Constraint& other);
  friend Constraint operator+(Constraint result, const Constraint& other) {
    return result += other;
  }
  // Returns the logical negation. Throws InputError if it needs more than 256 clauses.
  Constraint make_negation() const;

 private:
  void add_clause(Clause clause);

  std::vector<Clause> clauses_;
};

// Returns the conjunction of the `rules` of all fields, which every valid Case satisfies.
const Constraint& get_well_formed_constraint();

}  // namespace attncheck
