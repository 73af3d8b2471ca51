#include "engine/known/entry_trigger.h"

#include <algorithm>

#include "base/strings.h"
#include "properties/property.h"
#include "spec/solver.h"

namespace attncheck {
namespace {

constexpr int kProbeCount = 12;

// The stored fields on which `constraint` depends.
PinnedFields list_constrained_fields(const Constraint& constraint) {
  PinnedFields constrained;
  for (const Clause& clause : constraint.get_clauses()) {
    for (const Atom& atom : clause.atoms) {
      constrained.set(atom.field->index);
      for (const Field* input : atom.field->dependency_fields) constrained.set(input->index);
    }
  }
  return constrained;
}

// Lists the token's arguments that `entry` does not constrain. Excluded are outputs and scales,
// which only expose an error, alignments, which every position rule implies, and mask types, which
// are interchangeable.
std::vector<Constraint> list_candidate_conditions(const KnownFailure& entry) {
  const Case& c = entry.invocations.back().c;
  const PinnedFields constrained = list_constrained_fields(entry.constraint);
  const auto is_constrained = [&](const Field* f) { return constrained[f->index]; };
  std::vector<Constraint> conditions;
  for (const Field& f : get_fields()) {
    if (f.role == Role::kArgument && f.get_value(c) == 1 &&
        !has_word("with_lse with_weights with_scale with_top_left with_bottom_right "
                  "with_bool_mask with_additive_mask",
                  f.name) &&
        std::ranges::none_of(f.dependency_fields, is_constrained))
      conditions.emplace_back(f.name + "=1");
  }
  if (c.spelling != MaskEncoding::kFlags && !is_constrained(&get_field("spelling")))
    conditions.emplace_back("spelling!=flags");
  // A pass in another 16-bit type could be due to its wide error bound.
  if (c.dtype != Dtype::kF32 && !is_constrained(&get_field("dtype")))
    conditions.emplace_back("dtype!=f32");
  return conditions;
}

bool is_necessary(const Constraint& condition, const TestInvocation& token, const Constraint& space,
                  const InvocationRunner& run_invocation) {
  const Constraint negated_space = condition.make_negation() + space;
  Rng rng(0);
  bool has_pass = false;
  for (int attempt = 0; attempt < kProbeCount; ++attempt) {
    TestInvocation probe = token;
    probe.c.seed += attempt;
    if (!repair_case(probe.c, negated_space, rng, {.prefer_simplest = attempt == 0})) continue;
    const std::optional<Verdict> verdict = run_invocation(probe);
    if (!verdict || verdict->is_failed()) return false;
    has_pass = has_pass || verdict->status == Status::kPassed;
  }
  return has_pass;
}

}  // namespace

Constraint find_entry_trigger(const KnownFailure& entry, const BackendCapabilities& capabilities,
                              const InvocationRunner& run_invocation) {
  const TestInvocation& token = entry.invocations.back();
  const TargetType target_type = capabilities.description.target_type;
  if (target_type != TargetType::kKernel) return {};
  const Constraint space =
      capabilities.supported + make_domain(get_property(token.property)) + entry.constraint;
  Constraint trigger = find_tile_conditions(token, space, run_invocation);
  for (const Constraint& condition : list_candidate_conditions(entry)) {
    if (is_necessary(condition, token, space, run_invocation)) trigger += condition;
  }
  return trigger;
}

}  // namespace attncheck
