#include <algorithm>

#include "base/strings.h"
#include "properties/model/model_comparator.h"
#include "properties/model/model_property.h"
#include "spec/dtype.h"

namespace attncheck {
namespace {

struct Layer {
  std::string name;
  const Array& weights;
  const TokenBatch& queries;
  const TokenBatch& keys;
  bool is_causal;
};

void check_row(const Layer& layer, int64_t b, int64_t h, int64_t i, double sum_tolerance) {
  const std::string location =
      format_string("in {}, head {} of sequence {}, query {}", layer.name, h, b, i);
  const Row row = layer.weights.get_row(b, h, i);
  double sum = 0;
  for (int64_t j = 0; j < row.size; ++j) {
    const bool is_pad = !layer.keys.is_real(b, j);
    const bool is_hidden = is_pad || (layer.is_causal && j > i);
    if (row[j] < 0 || (is_hidden && row[j] != 0)) {
      fail_property(FailureType::kHiddenKeyWeight,
                    format_string("{} gives weight {:.3g} to {}key {}", location, row[j],
                                  is_hidden ? (is_pad ? "pad " : "later ") : "", j));
    }
    sum += row[j];
  }
  if (!(std::abs(sum - 1) <= sum_tolerance))
    fail_property(FailureType::kWeightSum,
                  format_string("{} has weights that sum to {:.6g}", location, sum));
}

void check_layer(const Layer& layer, const Case& c) {
  const Shape& shape = layer.weights.get_shape();
  if (shape[0] != c.batch || shape[2] != layer.queries.length || shape[3] != layer.keys.length) {
    fail_property(
        FailureType::kShape,
        format_string("{} is [{},{},{},{}], not [{},heads,{},{}]", layer.name, shape[0], shape[1],
                      shape[2], shape[3], c.batch, layer.queries.length, layer.keys.length));
  }
  const double model_tolerance = get_tolerance(c, layer.weights.get_dtype());
  // Rounding the weights changes the sum by at most one roundoff, and so does rounding the divisor.
  const double sum_tolerance =
      model_tolerance > 0 ? model_tolerance : 4 * get_dtype_info(Dtype::kBf16).roundoff;
  for_each_row(shape, [&](int64_t b, int64_t h, int64_t i) {
    if (layer.queries.is_real(b, i)) check_row(layer, b, h, i, sum_tolerance);
  });
}

Verdict check_rows_normalized(const Case& c, Backend& backend) {
  Model model(c, backend);
  const ModelOutputs outputs = model.run_forward(model.inputs);
  const auto& [tokens, source] = model.inputs;
  const bool runs_encoder = model.has_feature("source") && !c.causal;
  int64_t checked_count = 0;
  try {
    for (const auto& [role, weights] : outputs.weights) {
      if (runs_encoder && role != ATTNCHECK_ENCODER) continue;
      const bool has_source = source.length > 0;
      check_layer(
          {format_string(
               "{}-attention weights {}",
               role == ATTNCHECK_CROSS ? "cross" : (role == ATTNCHECK_SELF ? "self" : "encoder"),
               checked_count++),
           weights, has_source && role == ATTNCHECK_ENCODER ? source : tokens,
           has_source && role != ATTNCHECK_SELF ? source : tokens,
           c.causal && role == ATTNCHECK_SELF},
          c);
    }
  } catch (const PropertyAbort&) {
    ModelComparator(model).require_repeatable();
    throw;
  }
  if (checked_count == 0) abort_property(Status::kVacuous, "the model returned no weights");
  return {};
}

Diagnosis explain_weight_failure(const Case& c, Backend& backend) {
  if (evaluate_property(get_property("rows-normalized", TargetType::kModel), c, backend).kind !=
      FailureType::kWeightSum)
    return explain_dependence(c, backend);
  return {.cause =
              "the mask comes after the softmax, or hides a whole row, or the softmax runs along "
              "another axis"};
}

}  // namespace

extern const Property kModelRowsNormalized = make_model_property(
    {.name = "rows-normalized",
     .claim = "a real query's weights sum to 1, and are 0 on pads and later keys",
     .domain = "weights=1 steps=1",
     .check_case = check_rows_normalized,
     .tier = Tier::kCore,
     .case_count = 60,
     .explain_failure = explain_weight_failure});

}  // namespace attncheck
