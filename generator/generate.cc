#include "generator/generate.h"

#include <rapidcheck/Random.h>
#include <rapidcheck/seq/Create.h>
#include <rapidcheck/seq/Transform.h>
#include <rapidcheck/shrinkable/Create.h>
#include <rapidcheck/shrinkable/Operations.h>

#include "generator/case_generator.h"
#include "generator/simplifications.h"
#include "generator/stratified_sampler.h"
#include "spec/prover.h"

namespace attncheck {
namespace {

constexpr int64_t kRunnableCaseAttempts = 100;
constexpr int kCaseAttempts = 4;

// Returns simpler cases in `space`, largest reduction first. `space` must outlive the sequence.
rc::Seq<Case> generate_shrink_candidates(const Case& c, const Constraint& space) {
  return rc::seq::mapMaybe(rc::seq::fromContainer(list_simplifications(c)),
                           [c, &space](const Edit& edit) -> rc::Maybe<Case> {
                             const std::optional<Case> simpler = apply_edit(edit, c, space);
                             if (!simpler) return rc::Nothing;
                             return *simpler;
                           });
}

rc::Shrinkable<Case> make_shrinkable(const Case& c, const Constraint& space) {
  return rc::shrinkable::shrinkRecur(
      c, [&space](const Case& parent) { return generate_shrink_candidates(parent, space); });
}

// The same set of cases, with implied clauses first if the solver finds no case without them.
Constraint add_solver_hints(const Constraint& space) {
  if (check_satisfiability(space) != Satisfiability::kUnknown) return space;
  return find_implied_clauses(space) + space;
}

}  // namespace

Constraint make_search_space(const Property& property, const BackendCapabilities& capabilities,
                             const Constraint& allowed) {
  const Constraint limits =
      Constraint(property.call_mode) + capabilities.supported + capabilities.distinct + allowed;
  if (property.single_query_domain &&
      check_satisfiability(limits + Constraint("q_len>1")) != Satisfiability::kSatisfied) {
    Constraint space = add_solver_hints(limits + Constraint(property.single_query_domain));
    if (check_satisfiability(space) == Satisfiability::kSatisfied) return space;
  }
  return add_solver_hints(limits + Constraint(property.domain));
}

bool has_runnable_case(const Property& property, const BackendCapabilities& capabilities,
                       const Constraint& allowed) {
  const Constraint space = make_search_space(property, capabilities, allowed);
  if (check_satisfiability(space) != Satisfiability::kSatisfied) return false;
  if (!property.can_run) return true;
  for (int64_t ordinal = 0; ordinal < kRunnableCaseAttempts; ++ordinal) {
    const std::optional<Case> c = generate_nth_case(property, space, 0, ordinal);
    if (c && property.can_run(*c, {capabilities.supported, allowed})) return true;
  }
  return false;
}

Applicability check_applicability(const Property& property, const BackendCapabilities& capabilities,
                                  const Constraint& where) {
  if (property.needs_guard_pages && (capabilities.description.copies & ATTNCHECK_COPIES_INPUTS))
    return {false, "the kernel works on copies of the tensors, which have no guard pages"};
  if (has_runnable_case(property, capabilities, where)) return {};
  if (check_satisfiability(make_search_space(property, capabilities, where)) ==
      Satisfiability::kUnknown) {
    return {true,
            "the solver found no case that it needs, and no proof that none exists; simplify "
            "`supports` or --where, or select other properties with --property"};
  }
  return {false, !where.get_clauses().empty() && has_runnable_case(property, capabilities, {})
                     ? "--where leaves no case that it needs"
                     : "the backend takes no case that it needs"};
}

Case shrink_case(const Case& c, const Constraint& space,
                 const std::function<bool(const Case&)>& is_failing) {
  return rc::shrinkable::findLocalMin(make_shrinkable(c, space), is_failing).first;
}

std::optional<Case> generate_nth_case(const Property& property, const Constraint& space,
                                      uint64_t seed, int64_t ordinal, double cost_limit) {
  uint64_t stream = seed;
  for (const char character : std::string_view(property.name))
    stream = compute_hash(stream, character);
  Rng rng(rc::Random(rc::Random::Key{stream, static_cast<uint64_t>(ordinal)}).next());
  // Multiples of the golden ratio form a low-discrepancy sequence in the unit interval.
  return generate_case(property, space, map_to_unit_interval(stream + ordinal * kGoldenGamma), rng,
                       cost_limit);
}

std::optional<Case> generate_runnable_case(const Property& property, const Constraint& space,
                                           const CallLimits& limits, uint64_t seed, int64_t ordinal,
                                           double cost_limit) {
  std::optional<Case> c;
  for (int attempt = 0; attempt < kCaseAttempts; ++attempt) {
    c = generate_nth_case(property, space, seed + attempt * kGoldenGamma, ordinal, cost_limit);
    if (!c || !property.can_run || property.can_run(*c, limits)) break;
  }
  return c;
}

}  // namespace attncheck
