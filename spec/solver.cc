#include "spec/solver.h"

#include <algorithm>
#include <cmath>

#include "base/cancellation.h"

namespace attncheck {
namespace {

// Above the cost of any move that repairs its clause.
constexpr double kNonRepairCost = 1e6;
// A search that has made this many moves is probably undoing its own repairs.
constexpr int kMinCycleMoves = 32;

// Selects one of the single-field changes that repair a clause.
class MovePicker {
 public:
  MovePicker(const Case& initial_case, Rng& rng, const RepairOptions& options)
      : initial_case_(initial_case), rng_(rng), options_(options) {}

  void consider_atom(const Atom& atom) {
    const Field& left = *atom.field;
    if (left.is_stored()) consider_own_values(atom);
    for (const Field* dependency : left.dependency_fields) consider_any_values(atom, *dependency);
    for (const Operand& operand : atom.operands) {
      if (!operand.field || !operand.field->is_stored()) continue;
      for (const double step : {-1, 0, 1})
        consider_move(atom, *operand.field, left.get_value(initial_case_) + step);
    }
    if (atom.modulus.field && atom.modulus.field->is_stored())
      consider_any_values(atom, *atom.modulus.field);
  }

  // Solves a derived count for each field that it depends on, if no other move repairs the clause
  // or if the search may be in a cycle.
  void consider_inverse_moves(const Atom& atom, bool may_be_cycling) {
    const Field& derived = *atom.field;
    if ((best_.cost < kNonRepairCost && !may_be_cycling) || derived.is_stored() || derived.max == 1)
      return;
    const double current = derived.get_value(initial_case_);
    for (const Field* input : derived.dependency_fields) {
      // The step is a whole group, so that kv_heads, a quotient, has a constant slope.
      const auto step = static_cast<double>(initial_case_.group);
      Case stepped = initial_case_;
      input->set_value(stepped, input->get_value(initial_case_) + step);
      const double slope = (derived.get_value(stepped) - current) / step;
      if (slope == 0 || !std::isfinite(slope)) continue;
      for (const double target : list_target_values(atom))
        consider_move(atom, *input,
                      std::round(input->get_value(initial_case_) + (target - current) / slope));
    }
  }

  // Applies the chosen move, if there is one.
  bool apply_best_move(Case& c) const {
    if (best_.field) best_.field->set_value(c, best_.value);
    return best_.field != nullptr;
  }

 private:
  struct Move {
    const Field* field = nullptr;
    double value = 0;
    double cost = HUGE_VAL;
  };

  // Values of the atom's field at or next to which it holds.
  std::vector<double> list_target_values(const Atom& atom) {
    const double current = atom.field->get_value(initial_case_);
    std::vector<double> targets;
    for (const Operand& operand : atom.operands) {
      const double boundary = operand.get_value(initial_case_);
      if (atom.has_modulus()) {
        const double divisor = std::max(1.0, atom.modulus.get_value(initial_case_));
        const double multiple = divisor * std::floor(current / divisor);
        targets.insert(targets.end(), {multiple + boundary, multiple + divisor + boundary});
      } else {
        targets.insert(targets.end(),
                       {boundary, boundary - 1, boundary + 1, sample_above(boundary)});
      }
    }
    if (atom.has_modulus()) targets.insert(targets.end(), {current - 1, current + 1});
    return targets;
  }

  double sample_above(double boundary) {
    return boundary +
           rng_.sample_log_uniform(1 + std::llround(std::min(std::abs(boundary), 1e9)) / 2);
  }

  void consider_own_values(const Atom& atom) {
    const Field& left = *atom.field;
    if (atom.has_modulus()) {
      for (const double target : list_target_values(atom)) consider_move(atom, left, target);
      return;
    }
    for (const Operand& operand : atom.operands) {
      const double boundary = operand.get_value(initial_case_);
      // If an option only has to be enabled, usually sample its value instead of using the minimum.
      if (!options_.prefer_simplest && left.role == Role::kOption &&
          atom.relation == Relation::kAbove && boundary == left.get_default(initial_case_) &&
          rng_.sample_bernoulli(0.7))
        break;
      consider_move(atom, left, boundary);
      if (atom.relation == Relation::kIn) continue;
      for (const double step : {-1, 1}) consider_move(atom, left, boundary + step);
      // Also sample beyond the boundary, so that cases do not cluster on it.
      if (atom.relation != Relation::kNotIn) consider_move(atom, left, sample_above(boundary));
    }
    if (atom.relation != Relation::kIn) consider_any_values(atom, left);
  }

  void consider_any_values(const Atom& atom, const Field& f) {
    if (options_.pinned[f.index]) return;
    consider_move(atom, f, f.get_default(initial_case_));
    consider_move(atom, f, f.generate_value(initial_case_, rng_));
    if (f.role == Role::kSize)
      consider_move(atom, f,
                    f.get_value(initial_case_) +
                        rng_.sample_choice({-1, 1}) *
                            rng_.sample_log_uniform(std::llround(f.get_value(initial_case_))));
  }

  void consider_move(const Atom& atom, const Field& f, double value) {
    if (options_.pinned[f.index] || !f.is_valid_value(value) || value == f.get_value(initial_case_))
      return;
    Case moved = initial_case_;
    f.set_value(moved, value);
    const bool is_repaired = atom.is_satisfied_by(moved);
    // A derived field may need several moves, so resetting a field to its default is a fallback.
    if (!is_repaired && (atom.field->is_stored() || value != f.get_default(initial_case_))) return;
    const double cost =
        (is_repaired ? 0 : kNonRepairCost) +
        (options_.prefer_simplest ? compute_complexity(moved) : rng_.sample_integer(0, 1 << 16));
    if (cost < best_.cost) best_ = {&f, value, cost};
  }

  const Case& initial_case_;
  Rng& rng_;
  const RepairOptions& options_;
  Move best_;
};

}  // namespace

bool repair_case(Case& c, const Constraint& constraint, Rng& rng, const RepairOptions& options) {
  const std::vector<Clause>& clauses = constraint.get_clauses();
  size_t satisfied_count = 0;
  int move_count = 0;
  for (size_t clause_index = 0; satisfied_count < clauses.size();
       clause_index = clause_index + 1 == clauses.size() ? 0 : clause_index + 1) {
    ++satisfied_count;
    while (!clauses[clause_index].is_satisfied_by(c)) {
      poll_cancellation();
      MovePicker picker(c, rng, options);
      for (const Atom& atom : clauses[clause_index].atoms) picker.consider_atom(atom);
      for (const Atom& atom : clauses[clause_index].atoms)
        picker.consider_inverse_moves(atom, move_count >= kMinCycleMoves);
      if (++move_count > options.max_moves || !picker.apply_best_move(c)) return false;
      satisfied_count = 1;
    }
  }
  return true;
}

bool set_field_and_repair(Case& c, const Field& field, double value, const Constraint& constraint,
                          Rng& rng, RepairOptions options) {
  if (!field.is_valid_value(value)) return false;
  Case moved = c;
  field.set_value(moved, value);
  options.pinned.set(field.index);
  if (!repair_case(moved, constraint, rng, options)) return false;
  c = moved;
  return true;
}

double compute_complexity(const Case& c) {
  double total = 0;
  for (const Field& f : get_fields()) {
    if (!f.is_stored()) break;
    if (f.is_default(c)) continue;
    const double magnitude = std::log2(2 + std::abs(f.get_value(c)));
    if (f.role == Role::kSize) total += (f.name.ends_with("_len") ? 8 : 4) * magnitude;
    if (f.role == Role::kOption) total += 2 + magnitude / (f.value_names.empty() ? 1 : 4);
    if (f.role == Role::kSeed) total += magnitude / 1e6;
  }
  return total;
}

}  // namespace attncheck
