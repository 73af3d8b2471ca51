#include "properties/user_calls/saved_properties.h"

#include "harness/backend.h"
#include "properties/diagnosis/backward_readout.h"
#include "properties/diagnosis/experiments.h"
#include "properties/diagnosis/readout.h"
#include "properties/user_calls/output_check.h"
#include "properties/user_calls/output_diagnosis.h"
#include "properties/user_calls/saved_call.h"

namespace attncheck {
namespace {

Problem load_problem(const Case& c, const Backend& backend) {
  Problem problem =
      interpret_saved_call(read_tensor_file(backend.saved_call_path), {}, backend.get_conventions())
          .problem;
  problem.c = c;
  return problem;
}

Verdict check_saved_call(const Case& c, Backend& backend) {
  const Problem problem = load_problem(c, backend);
  return judge_output(problem, backend.run_problem(problem), backend.get_conventions());
}

Diagnosis explain_from_output(const Case& c, Backend& backend) {
  try {
    const Problem problem = load_problem(c, backend);
    return diagnose_output(problem, backend.run_problem(problem), backend.get_conventions());
  } catch (const PropertyAbort&) {
    return {};
  }
}

Diagnosis explain_from_weights(const Case& c, Backend& backend) {
  try {
    const Problem problem = load_problem(c, backend);
    if (c.backward) return {.weights = read_backward_weights(problem, backend)};
    std::string cause = find_overflow_cause(problem, backend);
    if (cause.empty()) cause = find_rescaling_cause(c, backend);
    return {.weights = read_weights(problem, backend), .cause = std::move(cause)};
  } catch (const PropertyAbort&) {
    return {};
  }
}

constexpr Property kProperties[] = {{.name = kSavedOutputProperty,
                                     .claim = "",
                                     .domain = "",
                                     .check_case = check_saved_call,
                                     .explain_failure = explain_from_output},
                                    {.name = kSavedWeightsProperty,
                                     .claim = "",
                                     .domain = "",
                                     .check_case = check_saved_call,
                                     .explain_failure = explain_from_weights}};

}  // namespace

const Property* find_saved_call_property(std::string_view name) {
  for (const Property& property : kProperties) {
    if (property.name == name) return &property;
  }
  return nullptr;
}

}  // namespace attncheck
