#include "properties/diagnosis/declarations.h"

#include <algorithm>

#include "harness/backend.h"
#include "oracles/error_model.h"
#include "properties/diagnosis/backward.h"
#include "properties/diagnosis/rounding_noise.h"
#include "spec/dtype.h"
#include "spec/solver.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// Adds `declaration` to the backend's conventions, and restores them on destruction.
class ScopedDeclaration {
 public:
  ScopedDeclaration(Backend& backend, const std::string& declaration)
      : backend_(backend), saved_conventions_(backend.get_conventions()) {
    backend.capabilities.conventions.apply_declarations(declaration);
  }
  ScopedDeclaration(const ScopedDeclaration&) = delete;
  ScopedDeclaration& operator=(const ScopedDeclaration&) = delete;
  ~ScopedDeclaration() { backend_.capabilities.conventions = saved_conventions_; }

 private:
  Backend& backend_;
  Conventions saved_conventions_;
};

bool has_failing_case(const Property& property, const std::vector<Case>& cases, Backend& backend) {
  return std::ranges::any_of(cases, [&](const Case& c) {
    return is_in_domain(property, c) && evaluate_property(property, c, backend).is_failed();
  });
}

// Returns ordinary cases that expose reduced score precision: few keys and peaked scores.
std::vector<Case> make_score_probes(const Case& c, const Backend& backend) {
  const Constraint allowed = backend.capabilities.supported + backend.allowed;
  const Constraint space =
      allowed + Constraint(
                    "scores=peaked values=normal q_len>=8 kv_len>=8 real_keys>=4 "
                    "empty_rows=0 softcap=0 with_scale=0 bias=none");
  std::vector<Case> probes;
  Rng rng(0);
  for (const double head_dim : {2, 3, 5, 8, 24, 32}) {
    Case probe = c;
    get_field("head_dim").set_value(probe, head_dim);
    if (repair_case(probe, space, rng, {.prefer_simplest = true})) probes.push_back(probe);
  }
  // These probes distinguish rounded_scores from rounded_q.
  for (const char* extreme : {"scores=flat bias=large", "scores=flat bias=shifted",
                              "scores=very_high", "scores=very_high dtype=f16"}) {
    Case probe = probes.empty() ? c : probes[0];
    if (repair_case(probe, allowed + Constraint(extreme), rng, {.prefer_simplest = true}))
      probes.push_back(probe);
  }
  return probes;
}

// With exact scores, every precision class except narrow_accumulator must give correct weights.
bool has_correct_key_weights(Case c, Backend& backend) {
  c.scores = Scores::kFlat;
  c.values = Values::kNormal;
  c.bias = Bias::kNone;
  c.alibi = false;
  c.align = has_position_rule(c) ? c.align : Align::kTopLeft;
  return !evaluate_property(get_property("key-weights"), c, backend).is_failed();
}

// Returns whether long rows fail the precision property on RMS error, as opposed to bias.
bool has_narrow_accumulator_error(Case c, Backend& backend) {
  const Property& precision_property = get_property("precision");
  Rng rng(0);
  if (!is_narrower_than_f32(c.v_dtype)) return false;
  const Constraint space =
      backend.capabilities.supported + backend.allowed + Constraint(precision_property.domain);
  return repair_case(c, space, rng, {.prefer_simplest = true}) &&
         evaluate_property(precision_property, c, backend).kind == FailureType::kRmsError;
}

uint32_t get_added_classes(const std::string& declaration, const Backend& backend) {
  return parse_declarations(declaration).precision & ~backend.get_conventions().precision;
}

// The tf32 error is thousands of float32 roundoffs, so it is detectable with nearly uniform scores.
bool has_tf32_error(Case probe, Backend& backend) {
  probe.scores = Scores::kGentle;
  return !backend.is_allowed(probe) ||
         evaluate_property(get_property("matches-oracle"), probe, backend).is_failed();
}

// Returns whether the errors on `probe` are no larger than the declared classes typically cause.
bool has_typical_errors(const Case& probe, Backend& backend) {
  try {
    const Problem problem = backend.build_problem(probe);
    const Output output = backend.run_problem(problem);
    return is_rounding_noise(problem, output.out,
                             compute_worst_case_reference(problem, output.precision),
                             output.precision);
  } catch (const PropertyAbort& stopped) {
    return !stopped.verdict.is_failed();
  }
}

// A wider bound would also hide other bugs, so ordinary cases must exhibit the error of the class.
bool has_precision_class_error(const std::string& declaration, const Case& c, Backend& backend) {
  if (!has_correct_key_weights(c, backend)) return false;
  const uint32_t added = get_added_classes(declaration, backend);
  if (added == ATTNCHECK_NARROW_ACCUMULATOR) return has_narrow_accumulator_error(c, backend);
  const Property& oracle_property = get_property("matches-oracle");
  const std::vector<Case> probes = make_score_probes(c, backend);
  if (estimate_cost_ns(c) > 1e7 || std::ranges::none_of(probes, [&](const Case& probe) {
        return probe.scores == Scores::kPeaked &&
               evaluate_property(oracle_property, probe, backend).is_failed();
      }))
    return false;
  if (added == ATTNCHECK_TF32 && !has_tf32_error(probes[0], backend)) return false;
  // Errors of narrow_accumulator are not simulated, so the precision property is used instead.
  const bool has_narrow_accumulator =
      (added & ATTNCHECK_NARROW_ACCUMULATOR) != 0 && has_narrow_accumulator_error(c, backend);
  const ScopedDeclaration scoped_declaration(backend, declaration);
  if (has_failing_case(oracle_property, probes, backend)) return false;
  return has_narrow_accumulator || std::ranges::all_of(probes, [&](const Case& probe) {
           return probe.scores != Scores::kPeaked || has_typical_errors(probe, backend);
         });
}

bool is_explained_by_declaration(const std::string& declaration, const Property& failing_property,
                                 const std::vector<Case>& cases, Backend& backend) {
  const Conventions added = parse_declarations(declaration);
  {
    const ScopedDeclaration scoped_declaration(backend, declaration);
    if (has_failing_case(failing_property, cases, backend)) return false;
    // With rows declared unspecified, a tiny case may have no row to compare and pass despite a
    // bug.
    if ((added.empty_rows == EmptyRows::kAny || added.any_pad_rows) &&
        has_failing_case(get_property("matches-oracle"), cases, backend))
      return false;
  }
  if (added.unrepeatable) return has_failing_case(get_property("repeatable"), cases, backend);
  if (added.unrepeatable_gradients != 0)
    return has_failing_case(get_property("gradients-repeatable"), cases, backend);
  if (added.precision == 0) return true;
  return cases[0].backward
             ? has_backward_class_error(get_added_classes(declaration, backend), cases[0],
                                        backend) ||
                   has_precision_class_error(declaration, remove_backward_pass(cases[0]), backend)
             : has_precision_class_error(declaration, cases[0], backend);
}

}  // namespace

std::string find_declaration(const Property& property, const std::vector<Case>& cases,
                             Backend& backend) {
  for (std::string declaration : list_candidate_declarations()) {
    if (parse_declarations(declaration).precision != 0) {
      const uint32_t added = get_added_classes(declaration, backend);
      if (added == 0 || !is_class_applicable(cases[0], added)) continue;
      // A precision declaration replaces the earlier one, so it must repeat those classes.
      declaration = Conventions{.precision = backend.get_conventions().precision | added}
                        .list_declarations()[0];
    }
    if (const uint32_t added = parse_declarations(declaration).unrepeatable_gradients) {
      if (!cases[0].backward) continue;
      declaration = Conventions{.unrepeatable_gradients =
                                    backend.get_conventions().unrepeatable_gradients | added}
                        .list_declarations()[0];
    }
    if (is_explained_by_declaration(declaration, property, cases, backend)) return declaration;
  }
  return "";
}

}  // namespace attncheck
