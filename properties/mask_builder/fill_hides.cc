#include <bit>
#include <map>
#include <set>

#include "base/strings.h"
#include "properties/mask_builder/decoded_mask.h"
#include "properties/mask_builder/explanation.h"
#include "spec/dtype.h"
#include "spec/fields.h"

namespace attncheck {
namespace {

// BERT's -10000, rounded to bfloat16. Scores of trained models reach the hundreds or more.
constexpr double kMaxFillValue = -9984;

std::vector<double> load_elements(const Array& array) {
  const Shape& shape = array.get_shape();
  std::vector<double> values(shape[0] * shape[1] * shape[2] * shape[3]);
  Row{array.get_row(0, 0, 0).data, array.get_dtype(), std::ssize(values), 1}.load(values.data());
  return values;
}

// An infinite fill may be intentional. It is an overflow if the mask is finite in a wider dtype.
void require_no_overflow(const std::vector<double>& values, const std::vector<double>& wide_values,
                         Dtype dtype) {
  for (size_t index = 0; index < std::min(values.size(), wide_values.size()); ++index) {
    if (!is_fill(wide_values[index]) || !std::isfinite(wide_values[index]) ||
        std::abs(values[index]) <= get_dtype_info(dtype).largest)
      continue;
    fail_property(FailureType::kOverflow,
                  format_string("the fill {:g} does not fit {}, whose lowest value is {:g}",
                                wide_values[index],
                                get_field("dtype").format_value(static_cast<double>(dtype)),
                                -get_dtype_info(dtype).largest));
  }
}

// Returns a bit mask of the rules that hide key `j` from query `i`.
unsigned get_hiding_rules(const BuilderResult& builder_result, int64_t b, int64_t i, int64_t j) {
  const Case& c = builder_result.c;
  const int64_t offset = j - builder_result.mask.get_query_position(b, i);
  const bool is_outside_window = (c.window_left >= 0 && -offset > c.window_left) ||
                                 (c.window_right >= 0 && offset > c.window_right);
  return (builder_result.keys.is_real(b, j) ? 0U : 1U) |
         (builder_result.is_pad_query(b, i) ? 2U : 0U) |
         (c.causal && offset > 0 && j >= c.prefix ? 4U : 0U) | (is_outside_window ? 8U : 0U);
}

// A rule with an intentional -inf fill has no finite element. So a -inf element is an overflowed
// sum if each rule that hides it has a finite fill where only a subset of those rules applies.
void require_no_overflowing_sum(const DecodedMask& decoded_mask, const MaskFormat& mask_format) {
  std::set<unsigned> finite_rule_sets;
  std::map<unsigned, std::pair<int64_t, int64_t>> infinite_elements;
  decoded_mask.for_each_cell([&](int64_t b, int64_t h, int64_t i, int64_t j) {
    const unsigned rules = get_hiding_rules(decoded_mask.get_builder_result(), b, i, j);
    if (decoded_mask.get_value(mask_format, {b, h, i, j}) == kHidden) {
      infinite_elements.try_emplace(rules, i, j);
    } else {
      finite_rule_sets.insert(rules);
    }
  });
  for (const auto& [rules, element] : infinite_elements) {
    if (std::popcount(rules) < 2) return;
    unsigned finite_rules = 0;
    for (const unsigned subset : finite_rule_sets)
      finite_rules |= (subset & ~rules) == 0 && subset != rules ? subset : 0;
    if (finite_rules != rules) continue;
    fail_property(
        FailureType::kSumOverflow,
        format_string(
            "each rule has a finite fill, but query {} and key {}, which two rules hide, get -inf",
            element.first, element.second));
  }
}

// Throws Stop on NaN, or on a fill that is positive or too weak. Returns whether any value is a
// fill.
bool require_effective_fill(const std::vector<double>& values) {
  const double* visible_value = nullptr;
  for (const double& value : values) {
    if (std::isnan(value)) fail_property(FailureType::kNanFill, "the mask holds NaN");
    if (value > 1)
      fail_property(FailureType::kFillSign, format_string("the mask adds {:g} to a score", value));
    if (value < 0 && value > kMaxFillValue)
      fail_property(FailureType::kWeakFill,
                    format_string("a hidden key gets {:g}; it takes -10000 or less", value));
    if (is_fill(value)) continue;
    if (visible_value && *visible_value != value)
      fail_property(
          FailureType::kWeakFill,
          format_string("keys get {:g} and {:g}, and neither hides", *visible_value, value));
    visible_value = &value;
  }
  return std::ranges::any_of(values, is_fill);
}

Verdict check_fill_hides(const Case& c, Backend& backend) {
  const DecodedMask decoded_mask(c, backend);
  const std::string saved_path = backend.path;
  Case wide_case = c;
  get_field("dtype").set_value(
      wide_case, static_cast<double>(is_narrower_than_f32(c.dtype) ? Dtype::kF32 : Dtype::kF64));
  if (!backend.is_allowed(wide_case))
    get_field("dtype").set_value(wide_case, static_cast<double>(Dtype::kF32));
  const BuilderResult wide_masks = build_masks(wide_case, backend);
  backend.path = saved_path;
  bool is_additive = false;
  bool has_fill = false;
  for (const MaskFormat& mask_format : decoded_mask.get_formats()) {
    if (mask_format.polarity != Polarity::kAdditive) continue;
    is_additive = true;
    const std::vector<double> values =
        load_elements(decoded_mask.get_builder_result().returned_masks[mask_format.index].values);
    if (mask_format.index < wide_masks.returned_masks.size())
      require_no_overflow(
          values, load_elements(wide_masks.returned_masks[mask_format.index].values), c.dtype);
    require_no_overflowing_sum(decoded_mask, mask_format);
    has_fill = require_effective_fill(values) || has_fill;
  }
  if (!is_additive) abort_property(Status::kSkipped, "the mask is not additive");
  if (!has_fill) abort_property(Status::kVacuous, "the mask hides nothing");
  return {};
}

Diagnosis explain_fill_failure(const Case& c, Backend& backend) {
  return {.cause = get_failure_cause(
              evaluate_property(get_property("fill-hides", TargetType::kMaskBuilder), c, backend))};
}

}  // namespace

extern const Property kMaskFillHides = {
    .name = "fill-hides",
    .claim = "an additive mask's fill hides its key, and fits the dtype",
    .domain = "kv_len>1 padded=1|positional=1",
    .check_case = check_fill_hides,
    .case_count = 100,
    .calls_per_case = 3,
    .target_type = TargetType::kMaskBuilder,
    .explain_failure = explain_fill_failure};

}  // namespace attncheck
