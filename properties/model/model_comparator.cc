#include "properties/model/model_comparator.h"

#include <algorithm>

#include "base/strings.h"
#include "spec/dtype.h"

namespace attncheck {
namespace {

// Many models compute norms, softmax or rotary angles in float32 regardless of their dtype.
constexpr double kFloat64Tolerance = 1e-5;
constexpr double kFloat32Tolerance = 1e-3;

struct RowDifference {
  double max_absolute = 0;  // infinite if only one of two values is NaN
  double scale = 0;
  bool has_nan = false;

  double get_relative() const { return max_absolute == 0 ? 0 : max_absolute / scale; }
};

RowDifference compute_row_difference(const Row& expected, const Row& observed) {
  if (expected.size != observed.size)
    fail_property(FailureType::kShape, "the output's width changes between calls");
  std::vector<double> a(expected.size), b(observed.size);
  expected.load(a.data());
  observed.load(b.data());
  RowDifference row_difference;
  for (size_t d = 0; d < a.size(); ++d) {
    if (std::isfinite(a[d])) row_difference.scale = std::max(row_difference.scale, std::abs(a[d]));
    row_difference.has_nan = row_difference.has_nan || std::isnan(a[d]) || std::isnan(b[d]);
    if (a[d] == b[d] || (std::isnan(a[d]) && std::isnan(b[d]))) continue;
    const double difference = std::abs(a[d] - b[d]);
    row_difference.max_absolute =
        std::max(row_difference.max_absolute, std::isnan(difference) ? HUGE_VAL : difference);
  }
  return row_difference;
}

std::string format_difference(const RowDifference& row_difference, int64_t b, int64_t i,
                              const std::string& context) {
  const std::string output = format_string("output {} of sequence {}", i, b);
  if (row_difference.has_nan) return output + " holds NaN, though its token is real";
  return format_string("{} changes by {:.2g} of its size {}", output, row_difference.get_relative(),
                       context);
}

}  // namespace

double get_tolerance(const Case& c, uint32_t output_dtype) {
  const uint32_t dtype = get_dtype_info(c.dtype).code;
  if (element_bytes(dtype) < 4 || element_bytes(output_dtype) < 4) return 0;
  return dtype == ATTNCHECK_F64 && output_dtype == ATTNCHECK_F64 ? kFloat64Tolerance
                                                                 : kFloat32Tolerance;
}

bool ModelComparator::has_changed(const Row& before, const Row& after) const {
  const Conventions& conventions = model_.backend.get_conventions();
  const bool is_bitwise = !conventions.unrepeatable && !conventions.key_coupling;
  const double tolerance = is_bitwise ? 0 : get_tolerance(model_.c, before.dtype);
  if (!is_bitwise && tolerance == 0)
    abort_property(Status::kVacuous,
                   "16-bit outputs need bitwise comparison, but the model declares that bits vary");
  return compute_row_difference(before, after).get_relative() > tolerance;
}

void ModelComparator::require_unchanged(const ModelOutputs& before, const ModelOutputs& after,
                                        int64_t b, Span positions, const std::string& context) {
  for (int64_t i = positions.begin; i < positions.end; ++i) {
    if (!before.positions.contains(i) || !model_.inputs.tokens.is_real(b, i)) continue;
    ++compared_count_;
    const RowDifference row_difference =
        compute_row_difference(before.get_row(b, i), after.get_row(b, i));
    if (row_difference.has_nan)
      fail_property(FailureType::kNan, format_difference(row_difference, b, i, context));
    if (has_changed(before.get_row(b, i), after.get_row(b, i)))
      fail_if_repeatable(FailureType::kBits, format_difference(row_difference, b, i, context));
  }
}

void ModelComparator::require_close(const Row& expected, const Row& observed, int64_t b, int64_t i,
                                    const std::string& context) {
  const RowDifference row_difference = compute_row_difference(expected, observed);
  if (row_difference.has_nan)
    fail_property(FailureType::kNan, format_difference(row_difference, b, i, context));
  const double tolerance = get_tolerance(model_.c, expected.dtype);
  if (tolerance == 0 || (row_difference.scale == 0 && row_difference.max_absolute == 0)) return;
  ++compared_count_;
  margin_ = std::max(margin_, row_difference.get_relative() / tolerance);
  if (row_difference.get_relative() > tolerance)
    fail_if_repeatable(FailureType::kValue,
                       format_string("{}; {:g} is allowed",
                                     format_difference(row_difference, b, i, context), tolerance));
}

void ModelComparator::require_same_unbatched(const ModelOutputs& batch_outputs, int64_t b,
                                             const std::string& context) {
  const Span real_span = model_.inputs.tokens.get_real_span(b);
  const ModelOutputs single_outputs =
      model_.run_forward(model_.inputs.extract_unpadded_sequence(b));
  for (int64_t i = real_span.begin; i < real_span.end; ++i) {
    if (batch_outputs.positions.contains(i) &&
        single_outputs.positions.contains(i - real_span.begin))
      require_close(single_outputs.get_row(0, i - real_span.begin), batch_outputs.get_row(b, i), b,
                    i, context);
  }
}

void ModelComparator::require_repeatable() {
  // With few tokens, dropout often drops the same units in both calls.
  Case larger = model_.c;
  larger.batch = std::max<int64_t>(2, larger.batch);
  larger.q_len = larger.kv_len = 8;
  larger.pad_left = larger.pad_right = larger.q_pad_left = larger.q_pad_right = 0;
  larger.steps = 1;
  larger.reorder = false;
  const bool is_small = model_.c.batch < 2 || model_.c.q_len < 8 || model_.c.kv_len < 8;
  Model model(is_small && model_.backend.is_supported(larger) ? larger : model_.c, model_.backend);
  const ModelOutputs first = model.run_forward(model.inputs);
  const ModelOutputs second = model.run_forward(model.inputs);
  for_each_row({1, model.c.batch, first.positions.end}, [&](int64_t, int64_t b, int64_t i) {
    if (first.positions.contains(i) && model.inputs.tokens.is_real(b, i) &&
        has_changed(first.get_row(b, i), second.get_row(b, i)))
      abort_property(Status::kSkipped, "the outputs change from call to call; is dropout left on?");
  });
}

void ModelComparator::fail_if_repeatable(FailureType type, const std::string& message) {
  require_repeatable();
  fail_property(type, message);
}

Verdict ModelComparator::get_verdict() const {
  if (compared_count_ == 0)
    abort_property(Status::kVacuous, "no output of a real token could be compared");
  return {.margin = margin_};
}

}  // namespace attncheck
