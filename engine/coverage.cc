#include "engine/coverage.h"

#include <bitset>

#include "base/strings.h"
#include "generator/case_generator.h"
#include "spec/dtype.h"

namespace attncheck {
namespace {

const std::vector<Constraint>& get_features() {
  static const std::vector<Constraint> feature_constraints = [] {
    std::vector<Constraint> list;
    for (const std::string& source : split_string(
             "batch>1 q_len=1 q_len=kv_len q_len<kv_len q_len>kv_len kv_len>=512 kv_len>4096 "
             "kv_len>65536 q_len>2048 head_dim>=128")) {
      list.emplace_back(source);
    }
    for (const DtypeInfo& dtype : kFloatDtypes)
      list.emplace_back(format_string("dtype={}", dtype.name));
    list.emplace_back("k_layout=far");
    for (const Field& f : get_fields()) {
      if (f.role == Role::kOption && f.name != "dtype" && f.name != "symmetric")
        list.emplace_back(f.non_default_constraint);
    }
    return list;
  }();
  return feature_constraints;
}

// Returns whether clauses of `space` fix a field at a value that violates `feature`. That is much
// faster than a search that fails, and it is the case for most features that a backend lacks.
bool is_excluded_by_fixed_field(const Constraint& feature, const Constraint& space) {
  Case c;
  std::bitset<kMaxFields> is_fixed;
  for (const Clause& clause : space.get_clauses()) {
    const Atom& atom = clause.atoms[0];
    if (clause.atoms.size() > 1 || !atom.field->is_stored() || atom.has_modulus() ||
        atom.relation != Relation::kIn || atom.operands.size() > 1 || atom.operands[0].field ||
        !atom.field->is_valid_value(atom.operands[0].number))
      continue;
    atom.field->store_value(c, atom.operands[0].number);
    is_fixed.set(atom.field->index);
  }
  const Atom& atom = feature.get_clauses()[0].atoms[0];
  const Field* operand = atom.operands[0].field;
  return is_fixed[atom.field->index] && (!operand || is_fixed[operand->index]) &&
         !atom.is_satisfied_by(c);
}

}  // namespace

void Coverage::add_coverage(const Case& c) { add_coverage(c, get_features()); }

void Coverage::add_coverage(const Case& c, const std::vector<Constraint>& list) {
  if (features.empty()) {
    for (const Constraint& feature : list) features.push_back(feature.to_string());
    cases.resize(list.size());
    pairs.assign(list.size(), std::string(list.size(), kMissed));
  }
  size_t present[kMaxFields];
  size_t count = 0;
  for (size_t i = 0; i < list.size(); ++i) {
    if (list[i].is_satisfied_by(c)) present[count++] = i;
  }
  for (size_t a = 0; a < count; ++a) {
    ++cases[present[a]];
    for (size_t b = 0; b < count; ++b) pairs[present[a]][present[b]] = kCovered;
  }
}

void Coverage::add_coverage(const Coverage& other) {
  if (other.features.empty()) return;
  if (features.empty()) {
    *this = other;
    return;
  }
  if (features != other.features) throw InputError("the reports come from different releases");
  static_assert(kCovered > kMissed && kMissed > kImpossible);
  for (size_t a = 0; a < pairs.size(); ++a) {
    cases[a] += other.cases[a];
    for (size_t b = 0; b < pairs.size(); ++b)
      pairs[a][b] = std::max(pairs[a][b], other.pairs[a][b]);
  }
}

void Coverage::mark_impossible(const Constraint& space) {
  const std::vector<Constraint> list(features.begin(), features.end());
  for (size_t a = 0; a < pairs.size(); ++a) {
    const Constraint with_a = list[a] + space;
    if (pairs[a][a] == kMissed &&
        (is_excluded_by_fixed_field(list[a], space) || !find_case(with_a, 20)))
      pairs[a][a] = kImpossible;
    for (size_t b = 0; b < a; ++b) {
      if (pairs[a][b] != kMissed) continue;
      const bool is_impossible = pairs[a][a] == kImpossible || pairs[b][b] == kImpossible;
      if (is_impossible || !find_case(list[b] + with_a, 4)) pairs[a][b] = pairs[b][a] = kImpossible;
    }
  }
}

Coverage::Count Coverage::count_features() const {
  Count count;
  for (size_t a = 0; a < pairs.size(); ++a) {
    count.covered += pairs[a][a] == kCovered;
    count.possible += pairs[a][a] != kImpossible;
  }
  return count;
}

Coverage::Count Coverage::count_pairs() const {
  Count count;
  for (size_t a = 0; a < pairs.size(); ++a) {
    for (size_t b = 0; b < a; ++b) {
      count.covered += pairs[a][b] == kCovered;
      count.possible += pairs[a][b] != kImpossible;
    }
  }
  return count;
}

std::vector<std::string> Coverage::list_missed_features() const {
  std::vector<std::string> missed;
  for (size_t a = 0; a < pairs.size(); ++a) {
    if (pairs[a][a] == kMissed) missed.push_back(features[a]);
  }
  return missed;
}

}  // namespace attncheck
