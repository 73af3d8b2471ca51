#include "fuzz/mutator.h"

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "generator/case_generator.h"
#include "spec/solver.h"
#include "spec/traits.h"

namespace attncheck::fuzz {
namespace {

constexpr double kTypicalCostNs = 3e4;
constexpr double kMaxCostNs = 3e7;
constexpr double kMaxBytes = 1 << 28;

// Each doubling of the limit is half as likely, so every cost range gets about equal total time.
double sample_cost_limit(Rng& rng) {
  return kMaxCostNs / static_cast<double>(rng.sample_integer(1, kMaxCostNs / kTypicalCostNs));
}

// A site with a low `attempt_count` gets a higher cost limit.
double sample_site_cost_limit(int64_t attempt_count, Rng& rng) {
  return std::max(sample_cost_limit(rng),
                  kMaxCostNs / (1 + static_cast<double>(attempt_count) / 2));
}

bool is_within_limits(const Case& c, double cost_limit) {
  return estimate_cost_ns(c) <= cost_limit && estimate_memory_bytes(c) <= kMaxBytes;
}

bool is_count_field(const Field& f) { return std::ranges::count(get_count_fields(), &f) > 0; }

template <class Predicate>
const Field* sample_field(Rng& rng, Predicate is_eligible) {
  const Field* chosen = nullptr;
  int64_t candidate_count = 0;
  for (const Field& f : get_fields()) {
    if (f.is_stored() && is_eligible(f) && rng.sample_integer(0, candidate_count++) == 0)
      chosen = &f;
  }
  return chosen;
}

double sample_nearby_count(double current_value, Rng& rng) {
  const double tile_size = 1 << rng.sample_integer(2, 8);
  switch (rng.sample_integer(0, 3)) {
    case 0:
      return current_value + rng.sample_choice({-1, 1}) * rng.sample_log_uniform(64);
    case 1:
      return std::round(current_value * rng.sample_choice({0.25, 0.5, 2.0, 4.0}));
    case 2:
      return tile_size * std::ceil(current_value / tile_size) + rng.sample_integer(-1, 1);
    default:
      return current_value + rng.sample_choice({-1, 1});
  }
}

// Resets 10%, 30% or 70% of the options to their defaults. `c` may then need repair_case().
void reset_random_options(Case& c, Rng& rng) {
  const double probability = rng.sample_choice({0.1, 0.3, 0.7});
  for (const Field& f : get_fields()) {
    if (f.role == Role::kOption && !f.is_default(c) && rng.sample_bernoulli(probability))
      f.set_value(c, f.get_default(c));
  }
}

// A window, prefix or page size affects the result only if the sequence length exceeds it.
void extend_lengths_past_options(Case& c, Rng& rng) {
  int64_t max_option_value = 0;
  for (const Field* f : get_count_fields()) {
    if (f->role == Role::kOption)
      max_option_value = std::max(max_option_value, static_cast<int64_t>(f->get_value(c)));
  }
  c.kv_len = std::max(
      c.kv_len, std::min<int64_t>(max_option_value + 1 + rng.sample_log_uniform(64), 1 << 20));
  if (rng.sample_bernoulli(0.7))
    c.align = Align::kBottomRight;
  else
    c.q_len = c.kv_len;
}

// Changes one field, and returns it.
const Field& mutate_field(Case& c, const Constraint& space, Rng& rng) {
  const int64_t kind = rng.sample_integer(0, 3);
  const Field* f = sample_field(rng, [&](const Field& candidate) {
    return kind == 0 ? candidate.role == Role::kSize : kind > 1 || !candidate.is_default(c);
  });
  if (!f) f = &get_field("seed");
  double value = f->generate_value(c, rng);
  if (is_count_field(*f) && !f->is_default(c) && rng.sample_bernoulli(0.6))
    value = sample_nearby_count(f->get_value(c), rng);
  if (!f->is_default(c) && rng.sample_bernoulli(f->role == Role::kOption ? 0.4 : 0.1))
    value = f->get_default(c);
  set_field_and_repair(c, *f, value, space, rng, {.max_moves = 8});
  return *f;
}

}  // namespace

const PropertySearchSpace* Mutator::find_search_space(std::string_view property) const {
  const auto found =
      std::ranges::find_if(search_spaces_, [&](const PropertySearchSpace& search_space) {
        return search_space.property->name == property;
      });
  return found == search_spaces_.end() ? nullptr : &*found;
}

const PropertySearchSpace& Mutator::sample_search_space(Rng& rng) const {
  const PropertySearchSpace* chosen = search_spaces_.data();
  int64_t total_weight = 0;
  for (const PropertySearchSpace& search_space : search_spaces_) {
    total_weight += search_space.property->case_count;
    if (rng.sample_integer(1, total_weight) <= search_space.property->case_count)
      chosen = &search_space;
  }
  return *chosen;
}

std::optional<TestInvocation> Mutator::parse_input(std::string_view input) const {
  try {
    const std::vector<TestInvocation> invocations = parse_token(input);
    const PropertySearchSpace* search_space = find_search_space(invocations[0].property);
    if (invocations.size() == 1 && search_space &&
        search_space->space.is_satisfied_by(invocations[0].c))
      return invocations[0];
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

TestInvocation Mutator::generate_invocation(Rng& rng) const {
  while (true) {
    const PropertySearchSpace& search_space = sample_search_space(rng);
    const double size_quantile = static_cast<double>(rng.sample_integer(0, 9999)) / 10000;
    std::optional<Case> c = generate_case(*search_space.property, search_space.space, size_quantile,
                                          rng, sample_cost_limit(rng));
    // If no generated case is within the limits, fall back to the backend's smallest case.
    if (!c || !is_within_limits(*c, 2 * kMaxCostNs)) c = find_case(search_space.space);
    if (c) return {search_space.property->name, *c};
  }
}

std::optional<TestInvocation> Mutator::mutate_random_fields(TestInvocation invocation,
                                                            Rng& rng) const {
  const PropertySearchSpace& search_space =
      rng.sample_bernoulli(0.15) ? sample_search_space(rng) : get_search_space(invocation);
  invocation.property = search_space.property->name;
  if (rng.sample_bernoulli(0.2)) reset_random_options(invocation.c, rng);
  if (rng.sample_bernoulli(0.05)) extend_lengths_past_options(invocation.c, rng);
  if (!repair_case(invocation.c, search_space.space, rng)) return std::nullopt;
  PinnedFields changed_fields;
  for (int64_t remaining_count = rng.sample_log_uniform(3); remaining_count > 0; --remaining_count)
    changed_fields.set(mutate_field(invocation.c, search_space.space, rng).index);
  const double cost_limit = sample_cost_limit(rng);
  reduce_cost(invocation.c, cost_limit, changed_fields, search_space.space, rng);
  if (!is_within_limits(invocation.c, std::min(4 * cost_limit, kMaxCostNs))) return std::nullopt;
  return invocation;
}

// The operand may be a field, a multiple of a field, or a sum or remainder that involves a field.
std::optional<TestInvocation> Mutator::mutate_toward_operand(const ComparisonSite& site,
                                                             Rng& rng) const {
  TestInvocation invocation = site.invocation;
  Case& c = invocation.c;
  const Constraint& space = get_search_space(invocation).space;
  auto [f, sign] = site.influence.sample_field(rng);
  if (!f || rng.sample_bernoulli(0.2)) {
    const auto is_size = [](const Field& candidate) { return candidate.role == Role::kSize; };
    f = sample_field(rng, [&](const Field& candidate) {
      return is_count_field(candidate) && candidate.get_value(c) == site.actual &&
             (is_size(candidate) || candidate.compute_default || !candidate.is_default(c));
    });
    if (!f) f = sample_field(rng, is_size);
    sign = 1;
  }
  const double original_value = f->get_value(c);
  const int64_t expected =
      site.expected + (rng.sample_bernoulli(0.15) ? rng.sample_choice({-1, 1}) : 0);
  double value = original_value + static_cast<double>(sign * (expected - site.actual));
  const double scaled = site.actual == 0 ? -2 : original_value * expected / site.actual;
  if (f->is_valid_value(scaled) && rng.sample_bernoulli(0.3)) value = scaled;
  // Change kv_len by the same amount as q_len, to preserve the number of cached keys.
  if (f->name == "q_len" && rng.sample_bernoulli(0.5))
    c.kv_len = std::max<int64_t>(1, c.kv_len + std::llround(value - original_value));
  if (!set_field_and_repair(c, *f, value, space, rng, {.max_moves = 8})) return std::nullopt;
  PinnedFields pinned_fields;
  pinned_fields.set(f->index);
  if (f->role == Role::kOption && rng.sample_bernoulli(0.6)) {
    extend_lengths_past_options(c, rng);
    if (!repair_case(c, space, rng, {.pinned = pinned_fields})) return std::nullopt;
  }
  // Pin most other fields too, since reaching this comparison may depend on them.
  for (const Field& other : get_fields()) {
    if (rng.sample_bernoulli(0.7)) pinned_fields.set(other.index);
  }
  const double cost_limit = sample_cost_limit(rng);
  reduce_cost(c, cost_limit, pinned_fields, space, rng);
  if (invocation == site.invocation ||
      !is_within_limits(
          c, site.hit_count > 0 ? cost_limit : sample_site_cost_limit(site.attempt_count, rng)))
    return std::nullopt;
  return invocation;
}

// The witness covers a branch, but its options may mask a fault there, or its property may be
// unable to detect the fault.
std::optional<TestInvocation> Mutator::mutate_near_witness(const ComparisonSite& site,
                                                           Rng& rng) const {
  const PropertySearchSpace& search_space = sample_search_space(rng);
  TestInvocation invocation{search_space.property->name, site.witness.c};
  reset_random_options(invocation.c, rng);
  if (rng.sample_bernoulli(0.3)) extend_lengths_past_options(invocation.c, rng);
  if (!repair_case(invocation.c, search_space.space, rng)) return std::nullopt;
  if (rng.sample_bernoulli(0.3)) mutate_field(invocation.c, search_space.space, rng);
  // Traced comparisons do not identify dtypes or flags, so common options are set at random.
  for (const Field& f : get_fields()) {
    if (f.role == Role::kOption && !is_count_field(f) &&
        rng.sample_bernoulli(f.probability * f.probability * 0.6))
      set_field_and_repair(invocation.c, f, f.generate_value(invocation.c, rng), search_space.space,
                           rng, {.max_moves = 2});
  }
  if (!is_within_limits(invocation.c, sample_site_cost_limit(site.visit_count, rng)))
    return std::nullopt;
  return invocation;
}

std::optional<TestInvocation> Mutator::try_mutation(const TestInvocation& parent, Rng& rng) {
  const int64_t strategy = rng.sample_integer(0, 9);
  if (const ComparisonSite* site = strategy < 3 ? comparisons_.select_unsolved_site(rng) : nullptr)
    return mutate_toward_operand(*site, rng);
  if (const ComparisonSite* site = strategy < 5 ? comparisons_.select_rare_site(rng) : nullptr)
    return mutate_near_witness(*site, rng);
  return mutate_random_fields(parent, rng);
}

TestInvocation Mutator::mutate_invocation(const std::optional<TestInvocation>& parent, Rng& rng) {
  for (int attempt = 0; parent && attempt < 8 && !rng.sample_bernoulli(0.1); ++attempt) {
    const std::optional<TestInvocation> child = try_mutation(*parent, rng);
    if (child && child != parent) return *child;
  }
  return generate_invocation(rng);
}

TestInvocation Mutator::cross_invocations(const TestInvocation& invocation,
                                          const TestInvocation& donor, Rng& rng) const {
  TestInvocation child = invocation;
  const Constraint& space = get_search_space(invocation).space;
  for (const Field& f : get_fields()) {
    if (f.is_stored() && !f.is_default(donor.c) && rng.sample_bernoulli(0.5))
      set_field_and_repair(child.c, f, f.get_value(donor.c), space, rng, {.max_moves = 4});
  }
  reduce_cost(child.c, sample_cost_limit(rng), {}, space, rng);
  return is_within_limits(child.c, kMaxCostNs) ? child : invocation;
}

}  // namespace attncheck::fuzz
