// Checks the attention implementation inside a model: against the oracle, and against eager
// attention.
#include <cmath>
#include <optional>

#include "base/strings.h"
#include "oracles/user_tensors.h"
#include "properties/comparison.h"
#include "properties/model/model_comparator.h"
#include "properties/model/model_property.h"
#include "properties/user_calls/output_check.h"
#include "properties/user_calls/output_diagnosis.h"

namespace attncheck {
namespace {

Verdict make_inapplicable_verdict(const char* reason) {
  return {.status = Status::kSkipped, .message = reason, .is_inapplicable = true};
}

// Calls visit(problem, output, context) for each attention call of one pass. If the case has steps,
// the pass is a prompt and one token through the cache.
template <class Visit>
void for_each_attention_call(Model& model, const Conventions& conventions, Visit visit) {
  const int64_t length = model.inputs.tokens.length;
  CacheState cache;
  int64_t call_index = 0;
  for (int64_t end = model.c.steps > 1 ? length - 1 : length; end <= length; ++end) {
    ModelInputs inputs = model.inputs;
    inputs.tokens = inputs.tokens.select_tokens({0, end});
    const ModelOutputs outputs =
        model.run_forward(inputs, model.c.steps > 1 ? &cache : nullptr, ForwardMode::kRecordCalls);
    cache.past = end;
    for (const attncheck_attention_call& recorded : outputs.calls) {
      Problem problem = make_problem_from_call(*recorded.call, {}, conventions);
      const std::string context =
          format_string("in attention call {} ({})", call_index++, recorded.name);
      // The call that produced such an input has failed already, or another property reports it.
      if (!find_non_finite_input(problem).empty()) continue;
      Case& c = problem.c;
      if (recorded.allows_float32 && c.dtype == Dtype::kF64)
        c.dtype = c.k_dtype = c.v_dtype = c.out_dtype = Dtype::kF32;
      Output output = make_output_from_call(*recorded.call, problem);
      output.precision = conventions.precision;
      visit(problem, output, context);
    }
  }
}

// A model discards the rows that see no key, which belong to pads.
Conventions get_call_conventions(const Backend& backend) {
  Conventions conventions = backend.get_conventions();
  conventions.empty_rows = EmptyRows::kAny;
  return conventions;
}

Verdict check_calls_match_oracle(const Case& c, Backend& backend) {
  Model model(c, backend);
  if (!model.has_feature("attention_calls"))
    return make_inapplicable_verdict("the model's attention calls cannot be observed");
  const Conventions conventions = get_call_conventions(backend);
  Comparison comparison(conventions);
  for_each_attention_call(
      model, conventions,
      [&](const Problem& problem, const Output& output, const std::string& context) {
        comparison.compare_with_oracle(problem, output, context);
      });
  return comparison.get_verdict();
}

Diagnosis explain_call_failure(const Case& c, Backend& backend) {
  const Conventions conventions = get_call_conventions(backend);
  // On a minimal case, many bug patterns match by chance.
  Case longer = c;
  longer.q_len += 8;
  longer.kv_len += 8;
  std::optional<Diagnosis> diagnosis;
  for (const Case& candidate : {longer, c}) {
    if (diagnosis || !backend.is_supported(candidate)) continue;
    try {
      Model model(candidate, backend);
      for_each_attention_call(
          model, conventions,
          [&](const Problem& problem, const Output& output, const std::string&) {
            if (!diagnosis && judge_output(problem, output, conventions).is_failed())
              diagnosis = diagnose_output(problem, output, conventions);
          });
    } catch (const PropertyAbort&) {
      break;
    }
  }
  if (!diagnosis) return {};
  return {.cause = diagnosis->cause, .picture = render_weights(diagnosis->weights)};
}

Verdict check_matches_eager(const Case& c, Backend& backend) {
  Model model(c, backend);
  if (!model.has_feature("eager"))
    return make_inapplicable_verdict("the model has no second attention implementation");
  const ModelOutputs actual = model.run_forward(model.inputs);
  const ModelOutputs eager = model.run_forward(model.inputs, nullptr, ForwardMode::kEager);
  ModelComparator comparator(model);
  for_each_row({1, c.batch, actual.positions.end}, [&](int64_t, int64_t b, int64_t i) {
    // Eager attention computes its softmax in float32, where a float64 fill value overflows. A
    // row of left pads then becomes NaN, and spreads to its sequence.
    if (!actual.positions.contains(i) || !model.inputs.tokens.is_real(b, i) ||
        std::isnan(eager.get_row(b, i)[0]))
      return;
    comparator.require_close(eager.get_row(b, i), actual.get_row(b, i), b, i,
                             "from its value under eager attention");
  });
  return comparator.get_verdict();
}

Diagnosis explain_eager_difference(const Case& c, Backend& backend) {
  Diagnosis diagnosis = explain_call_failure(c, backend);
  if (diagnosis.cause.empty()) diagnosis = explain_dependence(c, backend);
  if (diagnosis.cause.empty())
    return {.cause =
                "the implementations get different masks, or one ignores an argument, such as a "
                "softcap, a bias or sinks"};
  return diagnosis;
}

}  // namespace

extern const Property kModelMatchesOracle = make_model_property(
    {.name = "matches-oracle",
     .claim = "each attention call in the model is within its derived bound of the float64 answer",
     .domain = "weights=0 steps<=2 reorder=0",
     .check_case = check_calls_match_oracle,
     .case_count = 40,
     .explain_failure = explain_call_failure,
     .uses_decoding_schedule = true});
extern const Property kModelMatchesEager = make_model_property(
    {.name = "matches-eager",
     .claim = "the model's attention implementation gives the outputs of eager attention",
     .domain = "weights=0 steps=1",
     .check_case = check_matches_eager,
     .case_count = 40,
     .explain_failure = explain_eager_difference});

}  // namespace attncheck
