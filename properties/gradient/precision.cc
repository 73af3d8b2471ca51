// The statistical check of the sums over keys (dq) or over queries (dk, dv and dmask).
#include "properties/gradient_comparison.h"
#include "properties/property.h"
#include "properties/rounding_statistics.h"

namespace attncheck {
namespace {

// Like a loss scale, this keeps the score gradients of a long row from underflowing in float16.
constexpr double kLossScale = 32;

// docs/gradient-bound.md counts the roundings behind each limit.
double get_rms_limit(uint32_t precision) {
  return precision & (ATTNCHECK_ROUNDED_Q | ATTNCHECK_ROUNDED_SCORES | ATTNCHECK_TF32) ? 5 : 3.5;
}

Verdict check_gradients_precision(const Case& c, Backend& backend) {
  const bool has_long_rows = c.kv_len > c.q_len;
  const Problem problem = backend.build_problem(c);
  if (has_long_rows) {
    for_each_row(problem.dout.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      const Row dout = problem.dout.get_row(b, h, i);
      for (int64_t d = 0; d < dout.size; ++d) dout.set(d, kLossScale * dout[d]);
    });
  }
  const Output output = backend.run_problem(problem);
  require_wide_accumulator(output);
  const GradientReference exact =
      GradientComparison(backend.get_conventions()).compare_with_oracle(problem, output);
  double margin = 0;
  for (const char* name : {"dq", "dk", "dv"}) {
    const TensorInfo& info = get_tensor_info(name);
    if (has_long_rows != (info.index_space == IndexSpace::kQueryRows)) continue;
    const Array& gradient = output.*info.result;
    RoundingStatistics statistics;
    for_each_row(gradient.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      statistics.add_row(get_row_data(gradient, b, h, i),
                         get_row_data(exact.value.*info.result, b, h, i), gradient.get_shape()[3]);
    });
    margin =
        std::max(margin, statistics.require_within_limits(
                             name, c.dtype, get_rms_limit(output.precision), output.precision));
  }
  return {.margin = margin};
}

Verdict check_dmask_precision(const Case& c, Backend& backend) {
  constexpr int64_t kRowSize = 16;
  const Problem problem = backend.build_problem(c);
  const Output output = backend.run_problem(problem);
  require_wide_accumulator(output);
  const GradientReference exact =
      GradientComparison(backend.get_conventions()).compare_with_oracle(problem, output);
  RoundingStatistics statistics;
  for_each_row(output.dmask.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    for (int64_t j = 0; j + kRowSize <= c.kv_len; j += kRowSize) {
      statistics.add_row(get_row_data(output.dmask, b, h, i) + j,
                         get_row_data(exact.value.dmask, b, h, i) + j, kRowSize);
    }
  });
  return {.margin = statistics.require_within_limits(
              "dmask", c.dtype, get_rms_limit(output.precision), output.precision)};
}

}  // namespace

extern const Property kGradientsPrecision = {
    .name = "gradients-precision",
    .claim = "over long 16-bit sums, a gradient's errors are those of a wide accumulator",
    .domain =
        "dtype=f16,bf16 with_mixed_dtypes=0 kv_len>=4096|q_len>=4096 kv_len<=8400 q_len<=8400 "
        "q_len>=16 kv_len>=32 head_dim>=32 v_dim>=32 group<=4 scores=gentle values=normal "
        "with_scale=0 bias=none alibi=0 sinks=0 softcap=0 window_left=-1 window_right=-1 "
        "chunk=0 doc_len=0 dense=none padded=0 shared=none causal=0|q_len<=kv_len|align=top_left "
        "causal=0|q_len>=kv_len|align=bottom_right grads=qkv dout=dense dlse=0 dmask=0",
    .check_case = check_gradients_precision,
    .case_count = 16,
    .calls_per_case = 2,
    .call_mode = kBackwardMode,
    .uses_flat_scores = true};

extern const Property kDmaskPrecision = {
    .name = "dmask-precision",
    .claim = "a 16-bit mask's gradient is summed over queries in a wide accumulator",
    .domain =
        "dtype=f16,bf16 with_mixed_dtypes=0 with_mask_dtype=0 dmask=1 "
        "mask_shape=bh1k,b11k,1h1k,111k "
        "spelling=additive q_len>=256 q_len<=600 kv_len>=512 kv_len<=600 head_dim>=8 v_dim>=8 "
        "scores=gentle values=normal with_scale=0 bias=none alibi=0 sinks=0 softcap=0 causal=0 "
        "window_left=-1 window_right=-1 chunk=0 doc_len=0 dense=none padded=0 shared=none "
        "dout=dense dlse=0",
    .check_case = check_dmask_precision,
    .case_count = 8,
    .calls_per_case = 2,
    .call_mode = kBackwardMode,
    .uses_flat_scores = true};

}  // namespace attncheck
