#include "properties/comparison.h"
#include "properties/property.h"
#include "properties/rounding_statistics.h"

namespace attncheck {
namespace {

constexpr int64_t kMinKeys = 1024;

Verdict check_precision(const Case& c, Backend& backend) {
  const Problem problem = backend.build_problem(c);
  const Output output = backend.run_problem(problem);
  require_wide_accumulator(output);
  if (output.precision & (ATTNCHECK_INT8_Q | ATTNCHECK_INT8_QK))
    abort_property(Status::kSkipped, "the backend computes scores from int8 codes");
  const Reference exact = compute_reference_for_output(problem, output);
  Comparison(backend.get_conventions()).compare_with_reference(problem, output, exact);
  RoundingStatistics statistics;
  for_each_row(output.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const double visible_count = *get_row_data(exact.visible, b, h, i);
    if (visible_count < kMinKeys) return;
    // Rounding the weights causes the same absolute error in a row whose outputs are small by
    // chance.
    statistics.add_row(get_row_data(output.out, b, h, i), get_row_data(exact.out, b, h, i), c.v_dim,
                       1 / visible_count);
  });
  const double limit = output.precision & (ATTNCHECK_ROUNDED_SCORES | ATTNCHECK_TF32) ? 4.5 : 3;
  return {.margin = statistics.require_within_limits("out", c.dtype, limit, output.precision)};
}

}  // namespace

extern const Property kPrecision = {
    .name = "precision",
    .claim =
        "over long 16-bit rows, errors are those of a wide accumulator and rounding to nearest",
    .domain =
        "dtype=f16,bf16 with_mixed_dtypes=0 kv_len>=4096 kv_len<=12288 q_len>=16 v_dim>=32 "
        "head_dim>=8 "
        "scores=gentle values=normal with_scale=0 bias=none alibi=0 sinks=0 softcap=0|softcap>=30 "
        "causal=0|align=bottom_right window_left=-1 window_right=-1 chunk=0 doc_len=0 "
        "dense=none,random,mostly pad_left<1024 pad_right<1024 holes<=10 q_pad_left=0 "
        "q_pad_right=0 q_format=none descale_values=powers_of_two codes=wide sparse=none "
        "rotary=none",
    .check_case = check_precision,
    .case_count = 24,
    .uses_flat_scores = true};

}  // namespace attncheck
