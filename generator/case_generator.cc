#include "generator/case_generator.h"

#include <algorithm>
#include <array>

#include "generator/case_template.h"
#include "spec/prover.h"
#include "spec/recipes.h"
#include "spec/solver.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// For a backend that supports only large heads, sequences are shortened down to this cost.
constexpr double kLargeHeadCostNs = 4e7;

constexpr int kAttemptsFromDefaults = 24;

// Returns the size fields in the bit order of SizeFlags.
const std::array<const Field*, 6>& get_size_fields() {
  static const std::array<const Field*, 6> sizes = {&get_field("batch"),    &get_field("heads"),
                                                    &get_field("q_len"),    &get_field("kv_len"),
                                                    &get_field("head_dim"), &get_field("v_dim")};
  return sizes;
}

// Reduces sizes until the cost of `c` is at most `cost_limit`. Skips those in `preserved_sizes`.
void reduce_sizes(Case& c, double cost_limit, int preserved_sizes, const Constraint& space,
                  Rng& rng) {
  // A size is skipped after 3 consecutive attempts that did not reduce the cost.
  std::array<int, 6> failure_counts{};
  for (int attempt = 0; attempt < 120 && estimate_cost_ns(c) > cost_limit; ++attempt) {
    const int64_t size_index = rng.sample_integer(0, 5);
    const Field& f = *get_size_fields()[size_index];
    const auto current_size = static_cast<int64_t>(f.get_value(c));
    if (current_size == 1 || (preserved_sizes >> size_index & 1) ||
        (f.compute_default && f.is_default(c)) || failure_counts[size_index] == 3)
      continue;
    const auto value = static_cast<double>(
        sample_length(std::max<int64_t>(1, current_size / 4), current_size * 2 / 3, rng));
    Case smaller = c;
    if (!set_field_and_repair(smaller, f, value, space, rng, {.max_moves = 6})) {
      // If `value` violates the constraints, a nearby value may satisfy them.
      f.set_value(smaller, value);
      if (!repair_case(smaller, space, rng, {.max_moves = 6, .prefer_simplest = true})) smaller = c;
    }
    const bool is_cheaper = estimate_cost_ns(smaller) < estimate_cost_ns(c);
    failure_counts[size_index] = is_cheaper ? 0 : failure_counts[size_index] + 1;
    if (is_cheaper) c = smaller;
  }
}

struct Option {
  const Field* field;
  Constraint precondition;
  Constraint related_options;
};

// Returns the options without a precondition in random order, then the others in field order.
std::vector<const Option*> choose_options(const CaseTemplate& case_template, Rng& rng) {
  static const std::vector<Option> options = [] {
    std::vector<Option> list;
    for (const Field& f : get_fields()) {
      if (f.role == Role::kOption)
        list.push_back({&f, Constraint(f.precondition), Constraint(f.correlated_constraint)});
    }
    return list;
  }();
  const double density =
      case_template.option_density * rng.sample_choice({0.2, 0.5, 1.0, 1.0, 1.5, 2.2});
  std::vector<const Option*> chosen;
  int64_t independent_count = 0;
  for (const Option& option : options) {
    const Field& f = *option.field;
    // `density` scales only the probability of rare options, so that they occur together.
    if (!rng.sample_bernoulli(f.probability >= 0.4 ? f.probability : f.probability * density))
      continue;
    if (case_template.fixed_fields[f.index] ||
        (case_template.has_simple_mask && f.hides_keys && rng.sample_bernoulli(0.7)))
      continue;
    chosen.insert(f.precondition.empty()
                      ? chosen.begin() + rng.sample_integer(0, independent_count++)
                      : chosen.end(),
                  &option);
  }
  return chosen;
}

// Tries to satisfy each clause of `option.related_options` with probability 0.6.
void add_related_options(Case& c, const Option& option, double cost_limit, const Constraint& space,
                         Rng& rng, const RepairOptions& repair_options) {
  for (const Clause& clause : option.related_options.get_clauses()) {
    Case candidate = c;
    if (!rng.sample_bernoulli(0.6) ||
        !repair_case(candidate, Constraint(clause), rng, repair_options))
      continue;
    if (repair_case(candidate, space, rng, repair_options) &&
        estimate_cost_ns(candidate) <= 1.5 * cost_limit)
      c = candidate;
  }
}

bool has_long_row(Case c) {
  c.dense = Dense::kNone;
  c.bias = Bias::kNone;
  c.sparse = Sparse::kNone;
  const Mask mask = make_mask(c);
  const Span queries = mask.sequences[0].queries;
  return queries.size() > 0 && 2 * mask.get_key_range(0, queries.end - 1).size() > c.kv_len;
}

void set_random_options(Case& c, Rng& rng) {
  for (const Field& f : get_fields()) {
    if (f.role == Role::kOption && rng.sample_bernoulli(f.probability / 4))
      f.set_value(c, f.generate_value(c, rng));
  }
}

}  // namespace

void add_options(CaseTemplate& case_template, double cost_limit, const Constraint& space,
                 Rng& rng) {
  static const size_t spelling_index = get_field("spelling").index;
  static const size_t pinned_indices[] = {get_field("q_len").index, get_field("kv_len").index,
                                          get_field("variant").index};
  Case& c = case_template.c;
  if (case_template.has_simple_mask) case_template.fixed_fields.set(spelling_index);
  RepairOptions repair_options{.max_moves = 8};
  repair_options.pinned = case_template.fixed_fields;
  for (const size_t index : pinned_indices) repair_options.pinned.set(index);
  for (const Option* option : choose_options(case_template, rng)) {
    const Field& f = *option->field;
    for (int attempt = 0; attempt < 2 && option->precondition.is_satisfied_by(c); ++attempt) {
      Case candidate = c;
      if (!set_field_and_repair(candidate, f, f.generate_value(c, rng), space, rng, repair_options))
        continue;
      // On a retry, reduces the other sizes to offset the cost of the option.
      if (attempt > 0)
        reduce_sizes(candidate, cost_limit, case_template.preserved_sizes | kKeys, space, rng);
      if (estimate_cost_ns(candidate) > std::max(cost_limit, estimate_cost_ns(c)) ||
          estimate_memory_bytes(candidate) > kMemoryLimit)
        continue;
      c = candidate;
      repair_options.pinned.set(f.index);
      add_related_options(c, *option, cost_limit, space, rng, repair_options);
      break;
    }
  }
}

bool repair_with_retries(Case& c, const Constraint& space, Rng& rng) {
  static const size_t variant_index = get_field("variant").index;
  for (int attempt = 0; attempt < 40; ++attempt) {
    Case repaired = c;
    // The first attempts pin `variant`. Changing it is the easiest repair, so a variant with its
    // own constraints would rarely be tested.
    RepairOptions repair_options;
    repair_options.pinned.set(variant_index, attempt < 4);
    if (!repair_case(repaired, space, rng, repair_options)) continue;
    c = repaired;
    return true;
  }
  return false;
}

void choose_variant(Case& c, const Constraint& space, Rng& rng) {
  static const Field& variant = get_field("variant");
  int64_t variant_count = variant.max + 1;
  for (const Clause& clause : space.get_clauses()) {
    if (clause.atoms.size() != 1 || clause.atoms[0].field != &variant) continue;
    while (variant_count > 1 && !clause.is_satisfied_by({.variant = variant_count - 1}))
      --variant_count;
  }
  c.variant = rng.sample_integer(0, variant_count - 1);
}

std::optional<Case> generate_case(const Property& property, const Constraint& space,
                                  double size_quantile, Rng& rng, double cost_limit) {
  std::optional<CaseTemplate> cheapest;
  for (int attempt = 0; attempt < 8; ++attempt) {
    CaseTemplate case_template = attempt < 4 ? generate_template(property, size_quantile, rng)
                                             : generate_small_template(attempt % 2 == 1, rng);
    Case& c = case_template.c;
    c.seed = rng.sample_integer(0, 9999);
    choose_variant(c, space, rng);
    if (!repair_with_retries(c, space, rng)) continue;
    case_template.cost_budget = std::min(cost_limit, case_template.cost_budget);
    const double cost_budget =
        std::min(cost_limit, std::max(3 * case_template.cost_budget, kLargeHeadCostNs));
    reduce_sizes(c, case_template.cost_budget, case_template.preserved_sizes, space, rng);
    reduce_sizes(c, cost_budget, 0, space, rng);
    if (!cheapest || estimate_cost_ns(c) < estimate_cost_ns(cheapest->c)) cheapest = case_template;
    // Constraints that couple sizes can keep the cost far above `cost_budget`.
    if (estimate_cost_ns(c) <= 2 * cost_budget) break;
  }
  if (!cheapest) return std::nullopt;
  const double option_budget = 1.7 * std::max(cheapest->cost_budget, estimate_cost_ns(cheapest->c));
  for (int remaining_attempts = cheapest->needs_long_row ? 4 : 1;;) {
    CaseTemplate complete = *cheapest;
    add_options(complete, option_budget, space, rng);
    if (--remaining_attempts == 0 || has_long_row(complete.c)) return complete.c;
  }
}

void reduce_cost(Case& c, double cost_limit, const PinnedFields& preserved_fields,
                 const Constraint& space, Rng& rng) {
  int preserved_sizes = 0;
  for (size_t i = 0; i < get_size_fields().size(); ++i)
    preserved_sizes |= preserved_fields[get_size_fields()[i]->index] << i;
  reduce_sizes(c, cost_limit, preserved_sizes, space, rng);
}

std::optional<Case> find_case(const Constraint& space, int max_attempts) {
  Rng rng(0);
  for (int attempt = 0; attempt < max_attempts; ++attempt) {
    Case c = generate_small_template(attempt % 2 == 1, rng).c;
    // Some constraints need two options at once, and no single move from the defaults helps.
    if (attempt >= kAttemptsFromDefaults) set_random_options(c, rng);
    // Deterministic repair (the simplest move first) escapes some cycles that random repair does
    // not.
    if (repair_case(c, space, rng, {.max_moves = 96, .prefer_simplest = attempt % 8 == 7}))
      return c;
  }
  return std::nullopt;
}

Satisfiability check_satisfiability(const Constraint& space) {
  // Most spaces are solved at the first attempt, which costs less than a failed proof.
  if (find_case(space, 4)) return Satisfiability::kSatisfied;
  if (is_provably_unsatisfiable(space)) return Satisfiability::kUnsatisfiable;
  return find_case(space) ? Satisfiability::kSatisfied : Satisfiability::kUnknown;
}

}  // namespace attncheck
