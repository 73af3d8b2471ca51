// DPLL over atoms, with an interval for each field and an order for each compared pair of fields.
#include "spec/prover.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/cancellation.h"

namespace attncheck {
namespace {

constexpr int kMaxBranches = 400;
constexpr int kMaxPropagationRounds = 16;
constexpr int kMaxScannedValues = 1024;

// The orders that two fields may have, as bits.
constexpr unsigned kLess = 1;
constexpr unsigned kEqual = 2;
constexpr unsigned kGreater = 4;
// By Relation.
constexpr unsigned kRelationOrders[] = {kEqual,   kLess | kGreater,  kLess | kEqual,
                                        kGreater, kEqual | kGreater, kLess};

unsigned reverse_orders(unsigned orders) {
  return (orders & kEqual) | (orders & kLess ? kGreater : 0) | (orders & kGreater ? kLess : 0);
}

// A superset of the values that a field can still have.
struct Domain {
  double low = 0;
  double high = 0;
  std::vector<Atom> atoms;  // on this field and numbers alone

  // Each returns false if no value is left.
  bool restrict_orders(const Field& f, unsigned orders, double other_low, double other_high) {
    const double gap = f.integral && !(orders & kEqual) ? 1 : 0;
    if (!(orders & kGreater))
      high = std::min(high, gap > 0 ? std::ceil(other_high) - 1 : other_high);
    if (!(orders & kLess)) low = std::max(low, gap > 0 ? std::floor(other_low) + 1 : other_low);
    return tighten_bounds(f);
  }

  bool add_atom(const Atom& atom) {
    atoms.push_back(atom);
    if (atom.has_modulus() || atom.relation == Relation::kNotIn) return tighten_bounds(*atom.field);
    const auto [smallest, largest] = std::ranges::minmax(atom.operands, {}, &Operand::number);
    return restrict_orders(*atom.field, kRelationOrders[static_cast<int>(atom.relation)],
                           smallest.number, largest.number);
  }

  bool tighten_bounds(const Field& f) {
    const auto is_allowed = [&](double value) {
      return std::ranges::all_of(atoms,
                                 [&](const Atom& a) { return a.is_satisfied_by_value(value, {}); });
    };
    if (!f.integral) return low < high || (low == high && is_allowed(low));
    low = std::ceil(low);
    high = std::floor(high);
    for (int i = 0; i < kMaxScannedValues && low <= high && std::isfinite(low) && !is_allowed(low);
         ++i)
      ++low;
    for (int i = 0; i < kMaxScannedValues && low < high && std::isfinite(high) && !is_allowed(high);
         ++i)
      --high;
    return low <= high;
  }
};

bool is_unary(const Atom& atom) {
  return !atom.modulus.field && std::ranges::none_of(atom.operands, &Operand::field);
}

bool is_comparison(const Atom& atom) {
  return !atom.has_modulus() && atom.operands.size() == 1 && atom.operands[0].field;
}

// A conjunction of atoms. It ignores those that are neither unary nor comparisons.
class Assumptions {
 public:
  Assumptions() {
    for (const Field& f : get_fields()) domains_.push_back({f.min, f.max});
  }

  // Returns false only if `atom` contradicts the assumptions.
  bool is_possible(const Atom& atom) const {
    if (is_unary(atom)) return Domain(domains_[atom.field->index]).add_atom(atom);
    return !is_comparison(atom) || (get_possible_orders(*atom.field, *atom.operands[0].field) &
                                    kRelationOrders[static_cast<int>(atom.relation)]) != 0;
  }

  // Returns false on a contradiction.
  bool add_atom(const Atom& atom) {
    if (!is_possible(atom)) return false;
    if (is_unary(atom)) domains_[atom.field->index].add_atom(atom);
    if (is_comparison(atom)) {
      const Field* left = atom.field;
      const Field* right = atom.operands[0].field;
      const unsigned orders =
          get_possible_orders(*left, *right) & kRelationOrders[static_cast<int>(atom.relation)];
      orders_[{left, right}] = orders;
      orders_[{right, left}] = reverse_orders(orders);
    }
    return propagate_bounds();
  }

 private:
  unsigned get_possible_orders(const Field& left, const Field& right) const {
    if (&left == &right) return kEqual;
    const Domain& a = domains_[left.index];
    const Domain& b = domains_[right.index];
    const unsigned by_bounds = (a.low < b.high ? kLess : 0) | (a.high > b.low ? kGreater : 0) |
                               (a.low <= b.high && a.high >= b.low ? kEqual : 0);
    const auto assumed = orders_.find({&left, &right});
    return assumed == orders_.end() ? by_bounds : by_bounds & assumed->second;
  }

  bool propagate_bounds() {
    bool has_changed = true;
    for (int round = 0; has_changed && round < kMaxPropagationRounds; ++round) {
      has_changed = false;
      for (const auto& [pair, orders] : orders_) {
        Domain& domain = domains_[pair.first->index];
        const Domain& other = domains_[pair.second->index];
        const std::pair before(domain.low, domain.high);
        if (!domain.restrict_orders(*pair.first, orders, other.low, other.high) ||
            get_possible_orders(*pair.first, *pair.second) == 0)
          return false;
        has_changed = has_changed || before != std::pair(domain.low, domain.high);
      }
    }
    return true;
  }

  std::vector<Domain> domains_;  // by Field::index
  std::map<std::pair<const Field*, const Field*>, unsigned> orders_;
};

using AtomList = std::vector<const Atom*>;

std::vector<AtomList> list_clauses_with_axioms(const Constraint& constraint) {
  std::vector<AtomList> clauses;
  for (const Constraint* source : {&constraint, &get_derived_field_axioms()}) {
    for (const Clause& clause : source->get_clauses()) {
      AtomList& atoms = clauses.emplace_back();
      for (const Atom& atom : clause.atoms) atoms.push_back(&atom);
    }
  }
  return clauses;
}

bool is_satisfied_by_default(const AtomList& atoms) {
  return std::ranges::any_of(atoms, [](const Atom* atom) { return atom->is_satisfied_by({}); });
}

// Assumes each clause that has one possible atom, and removes the clauses that hold and the atoms
// that cannot. Appends the assumed clauses to `units`, if given. Returns false on a contradiction.
bool propagate_units(Assumptions& assumptions, std::vector<AtomList>& clauses,
                     std::vector<AtomList>* units = nullptr) {
  for (bool has_changed = true; has_changed;) {
    has_changed = false;
    poll_cancellation();
    for (AtomList& atoms : clauses) {
      std::erase_if(atoms, [&](const Atom* atom) { return !assumptions.is_possible(*atom); });
      if (atoms.empty() || (atoms.size() == 1 && !assumptions.add_atom(*atoms[0]))) return false;
      has_changed = has_changed || atoms.size() == 1;
      if (units && atoms.size() == 1) units->push_back(atoms);
    }
    std::erase_if(clauses, [&](const AtomList& atoms) {
      return atoms.size() == 1 || std::ranges::any_of(atoms, [&](const Atom* atom) {
               return !assumptions.is_possible(atom->make_negation());
             });
    });
  }
  return true;
}

bool refute_clauses(Assumptions assumptions, std::vector<AtomList> clauses, int& branch_budget) {
  if (!propagate_units(assumptions, clauses)) return true;
  // Most clauses are satisfied by default values, so branch only on those that force an option.
  const AtomList* branch = nullptr;
  for (const AtomList& atoms : clauses) {
    if (!is_satisfied_by_default(atoms) && (!branch || atoms.size() < branch->size()))
      branch = &atoms;
  }
  if (!branch) return false;
  std::vector<AtomList> remaining = clauses;
  remaining.erase(remaining.begin() + (branch - clauses.data()));
  for (const Atom* atom : *branch) {
    Assumptions with_atom = assumptions;
    if (with_atom.add_atom(*atom)) {
      --branch_budget;
      if (branch_budget < 0 || !refute_clauses(std::move(with_atom), remaining, branch_budget))
        return false;
    }
    if (!assumptions.add_atom(atom->make_negation())) break;
  }
  return true;
}

}  // namespace

const Constraint& get_derived_field_axioms() {
  static const Constraint axioms = [] {
    Constraint all;
    const auto add_alternative = [&](const Constraint& constraint, const std::string& atom) {
      for (const Clause& clause : constraint.get_clauses())
        all += Constraint(atom + "|" + clause.to_string());
    };
    for (const Field& f : get_fields()) {
      all += Constraint(f.invariant);
      if (f.definition.empty()) continue;
      add_alternative(Constraint(f.definition), f.name + "=0");
      add_alternative(Constraint(f.definition).make_negation(), f.name + "=1");
    }
    return all;
  }();
  return axioms;
}

bool is_provably_unsatisfiable(const Constraint& constraint) {
  int branch_budget = kMaxBranches;
  return refute_clauses({}, list_clauses_with_axioms(constraint), branch_budget);
}

Constraint find_implied_clauses(const Constraint& constraint) {
  Assumptions assumptions;
  std::vector<AtomList> remaining = list_clauses_with_axioms(constraint);
  std::vector<AtomList> implied;
  if (!propagate_units(assumptions, remaining, &implied)) return {};
  implied.insert(implied.end(), remaining.begin(), remaining.end());
  Constraint result;
  for (const AtomList& atoms : implied) {
    Clause clause;
    for (const Atom* atom : atoms) clause.atoms.push_back(*atom);
    if (!is_satisfied_by_default(atoms)) result += Constraint(clause);
  }
  return result;
}

}  // namespace attncheck
