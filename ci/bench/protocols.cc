// Batch sizes and head counts are smaller than in the original suites, so that a CPU can run many
// cases. Where a suite's versions or test files differ, its protocol has the union of their
// features.
#include "ci/bench/protocols.h"

#include <cmath>
#include <optional>
#include <span>
#include <utility>

#include "base/strings.h"
#include "ci/bench/plain_attention.h"
#include "spec/dtype.h"
#include "spec/traits.h"

namespace attncheck::bench {
namespace {

using Lengths = std::pair<int64_t, int64_t>;

double sample_uniform(Rng& rng) { return static_cast<double>(rng.generate_bits() >> 11) * 0x1p-53; }
double sample_symmetric_uniform(Rng& rng) { return 2 * sample_uniform(rng) - 1; }
double sample_sparse_integer(Rng& rng) {
  return rng.sample_bernoulli(0.8) ? 0 : rng.sample_integer(-2, 2);
}

double sample_normal(Rng& rng) {
  const double radius = std::sqrt(-2 * std::log(1 - sample_uniform(rng)));
  return radius * std::cos(2 * M_PI * sample_uniform(rng));
}

Case make_sized_case(Lengths lengths, int64_t head_dim, int64_t group, Dtype dtype, Rng& rng) {
  return {.batch = rng.sample_integer(1, 2),
          .heads = group * rng.sample_integer(1, 2),
          .group = group,
          .q_len = lengths.first,
          .kv_len = lengths.second,
          .head_dim = head_dim,
          .v_dim = head_dim,
          .scale = 1 / std::sqrt(static_cast<double>(head_dim)),
          .dtype = dtype,
          .k_dtype = dtype,
          .v_dtype = dtype,
          .out_dtype = dtype,
          .mask_dtype = dtype,
          .seed = rng.sample_integer(0, 9999)};
}

void set_input_layouts(Case& c, Layout layout) { c.q_layout = c.k_layout = c.v_layout = layout; }

void set_alignment(Case& c, Align alignment) {
  if (has_position_rule(c) || c.alibi) c.align = alignment;
}

std::span<const double> get_elements(const Array& array) {
  return {reinterpret_cast<const double*>(array.get_bytes().data()),
          array.get_bytes().size() / sizeof(double)};
}

// Returns infinity if any difference is NaN.
double compute_max_error(const Array& actual, const Array& expected) {
  const auto a = get_elements(actual);
  const auto b = get_elements(expected);
  double max_error = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::isnan(a[i] - b[i])) return HUGE_VAL;
    max_error = std::max(max_error, std::abs(a[i] - b[i]));
  }
  return max_error;
}

// `compute_tolerance` maps the plain implementation's maximum error to the kernel's tolerance.
template <class ToleranceFunction>
bool is_within_plain_error(const Problem& problem, const Array& actual, const Array& expected,
                           ToleranceFunction compute_tolerance) {
  const double error = compute_max_error(actual, expected);
  // Rounding `expected` gives the minimum error in this dtype, so this fast path changes no
  // verdict.
  if (error <= compute_tolerance(
                   compute_max_error(round_array_to_dtype(problem.c.dtype, expected), expected)))
    return true;
  const Array plain = compute_plain_attention(problem, problem.c.dtype).out;
  return error <= compute_tolerance(compute_max_error(plain, expected));
}

// The factors by which each gradient's maximum error may exceed the plain implementation's.
struct GradientFactors {
  double dq, dk, dv, dmask;
};

// `compute_tolerance` maps the product of a factor and the plain error to the tolerance.
template <class ToleranceFunction>
bool are_within_plain_errors(const Problem& problem, const Output& actual, const Output& expected,
                             Dtype intermediate_dtype, const GradientFactors& factors,
                             ToleranceFunction compute_tolerance) {
  const std::pair<Array Output::*, double> gradients[] = {{&Output::dq, factors.dq},
                                                          {&Output::dk, factors.dk},
                                                          {&Output::dv, factors.dv},
                                                          {&Output::dmask, factors.dmask}};
  std::optional<Output> plain;
  return std::ranges::all_of(gradients, [&](const auto& gradient) {
    const Array& exact = expected.*gradient.first;
    const double error = compute_max_error(actual.*gradient.first, exact);
    const auto is_within = [&](const Array& baseline) {
      return error <= compute_tolerance(gradient.second * compute_max_error(baseline, exact));
    };
    // The same fast path as for the output.
    if (is_within(round_array_to_dtype(problem.c.dtype, exact))) return true;
    if (!plain) plain = compute_plain_attention(problem, intermediate_dtype);
    return is_within((*plain).*gradient.first);
  });
}

// Both suites draw dout in the layout of the output.
void add_backward_pass(Case& c, double dropout) {
  c.backward = true;
  c.dout_layout = c.out_layout;
  // Reading the mask takes one call for each v_dim keys.
  if (c.kv_len <= 16 * c.v_dim) c.dropout = dropout;
}

// FlashAttention

void add_flash_cache(Case& c, Rng& rng) {
  // clang-format off
  std::tie(c.q_len, c.kv_len) = rng.sample_choice<Lengths>(
      {{1, 128}, {1, 339}, {3, 1024}, {64, 800}, {64, 256}, {3, 799}, {64, 2048}, {16, 20000},
       {1, 131072}, {16, 131072}, {128, 128}});
  // clang-format on
  c.append = rng.sample_bernoulli(0.5);
  // pad_right >= 1 marks the case as having a KV cache.
  c.pad_right = rng.sample_integer(1, c.kv_len - (c.append ? c.q_len : 1));
  if (rng.sample_bernoulli(0.4)) {
    c.page_size = rng.sample_choice({1, 4, 16, 128, 256});
  } else if (rng.sample_bernoulli(0.3)) {
    c.pad_left = rng.sample_integer(0, c.kv_len - c.pad_right - 1);
  }
}

void add_flash_packing(Case& c, Rng& rng) {
  c.packed = true;
  c.pad_right = std::min(rng.sample_integer(0, 20), c.kv_len - 1);
  c.q_pad_right = std::min(rng.sample_integer(0, 20), c.q_len - 1);
  // Later versions of FlashAttention also test sequences of length 0.
  if (c.batch > 1 && rng.sample_bernoulli(0.15)) c.pad_right = c.kv_len;
  if (c.batch > 1 && rng.sample_bernoulli(0.15)) c.q_pad_right = c.q_len;
  if (rng.sample_bernoulli(0.2)) c.page_size = rng.sample_choice({16, 256, 512});
}

Case generate_flash_case(Rng& rng) {
  // clang-format off
  const auto lengths = rng.sample_choice<Lengths>(
      {{1, 1}, {1, 3}, {2, 1}, {1, 147}, {1, 239}, {239, 1}, {3, 799}, {799, 3}, {64, 128}, {97, 97},
       {128, 128}, {113, 203}, {128, 217}, {113, 211}, {108, 256}, {256, 512}, {512, 256},
       {1024, 1024}, {1023, 1024}, {1024, 1023}, {2048, 2048}});
  // clang-format on
  const int64_t head_dim = rng.sample_choice({32, 40, 59, 64, 96, 111, 128, 160, 192, 224, 256});
  const int64_t group = rng.sample_choice({1, 1, 2, 3, 6});
  Case c = make_sized_case(lengths, head_dim, group, rng.sample_choice({Dtype::kF16, Dtype::kBf16}),
                           rng);
  if (rng.sample_bernoulli(0.35)) {
    add_flash_cache(c, rng);
  } else if (rng.sample_bernoulli(0.5)) {
    add_flash_packing(c, rng);
  }
  set_input_layouts(
      c, c.q_len == c.kv_len && rng.sample_bernoulli(0.3) ? Layout::kFused : Layout::kBlhd);
  c.out_layout = Layout::kBlhd;
  if (head_dim == 192 && rng.sample_bernoulli(0.5)) c.v_dim = 128;
  if (head_dim == 64 && rng.sample_bernoulli(0.3)) c.v_dim = rng.sample_choice({256, 512});
  c.causal = rng.sample_bernoulli(0.5);
  if (rng.sample_bernoulli(0.4)) {
    c.window_left = rng.sample_integer(0, c.kv_len - 1);
    c.window_right = rng.sample_integer(0, c.kv_len - 1);
  }
  if (rng.sample_bernoulli(0.1)) c.chunk = rng.sample_integer(1, 2 * c.kv_len);
  if (rng.sample_bernoulli(0.25)) c.softcap = rng.sample_choice({15, 50});
  c.alibi = rng.sample_bernoulli(0.3);
  c.sinks = rng.sample_bernoulli(0.1);
  set_alignment(c, Align::kBottomRight);
  return c;
}

// FlashAttention's tests scale Q up, so that the scores approach the softcap.
void scale_queries_to_softcap(Problem& problem, Rng&) {
  if (problem.c.softcap == 0) return;
  for_each_row(problem.q.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Row q = problem.q.get_row(b, h, i);
    for (int64_t d = 0; d < q.size; ++d) q.set(d, q[d] * problem.c.softcap / 4);
  });
}

bool is_within_flash_tolerance(const Problem& problem, const Array& actual, const Array& expected) {
  const double factor = problem.c.pad_right > 0 && !problem.c.packed ? 3 : 2;
  return is_within_plain_error(problem, actual, expected,
                               [&](double plain_error) { return factor * plain_error + 1e-5; });
}

// The kernels for a cache have no backward pass.
Case generate_flash_backward_case(Rng& rng) {
  Case c = generate_flash_case(rng);
  while (c.pad_right > 0 && !c.packed) c = generate_flash_case(rng);
  // The tests with dropout have no softcap, and at least 97 queries and keys.
  const bool may_drop = c.softcap == 0 && std::min(c.q_len, c.kv_len) >= 97;
  add_backward_pass(c, may_drop ? rng.sample_choice({0.0, 0.17}) : 0);
  return c;
}

// The factor is that of FlashAttention 2's main tests. Its causal tests add 1e-5, and later
// versions add 3e-4 under a softcap.
bool are_within_flash_tolerance(const Problem& problem, const Output& actual,
                                const Output& expected) {
  const double constant = problem.c.softcap > 0 ? 3e-4 : 1e-5;
  return are_within_plain_errors(problem, actual, expected, problem.c.dtype, {3, 3, 3, 3},
                                 [&](double scaled_error) { return scaled_error + constant; });
}

bool is_flash_drop_fraction_accepted(const Case& c, double fraction) {
  return std::abs(fraction - c.dropout) <= (c.window_left >= 0 || c.chunk > 0 ? 0.025 : 0.01);
}

// PyTorch

Case generate_pytorch_case(Rng& rng) {
  const Lengths lengths = {rng.sample_choice({4, 8, 64, 143, 256, 512, 1024, 2048}),
                           rng.sample_choice({4, 8, 64, 127, 128, 256, 579, 1024, 2048})};
  const int64_t head_dim = rng.sample_choice({8, 16, 21, 32, 64, 72, 96, 128, 160, 192, 203, 256});
  const int64_t group = rng.sample_choice({1, 1, 1, 2, 4});
  Case c = make_sized_case(lengths, head_dim, group,
                           rng.sample_choice({Dtype::kF16, Dtype::kBf16, Dtype::kF32, Dtype::kF64}),
                           rng);
  if (rng.sample_bernoulli(0.5)) c.scale = 1.0 / head_dim;
  if (rng.sample_bernoulli(0.1)) c.v_dim = rng.sample_choice({8, 32, 64});
  set_input_layouts(
      c, rng.sample_choice({Layout::kBhld, Layout::kBhld, Layout::kBlhd, Layout::kFused}));
  c.out_layout = rng.sample_choice({Layout::kBhld, Layout::kBlhd});
  c.threads = rng.sample_choice({1, 4});
  c.causal = rng.sample_bernoulli(0.4);
  if (rng.sample_bernoulli(c.causal ? 0.1 : 0.6)) {
    c.spelling = rng.sample_choice({MaskEncoding::kBool, MaskEncoding::kAdditive});
    c.fold = MaterializedRules::kNone;
    c.dense = rng.sample_choice({Dense::kRandom, Dense::kRandom, Dense::kRows});
    if (c.spelling == MaskEncoding::kAdditive) c.bias = Bias::kNormal;
    c.mask_shape = rng.sample_integer(0, 15);
    if (c.mask_shape >= (kMaskBatch | kMaskHeads) && rng.sample_bernoulli(0.5)) c.mask_rank = 2;
  } else if (rng.sample_bernoulli(0.15)) {  // Nested tensors.
    c.packed = true;
    c.pad_right = rng.sample_integer(0, c.kv_len - 1);
    c.q_pad_right = rng.sample_integer(0, c.q_len - 1);
  }
  set_alignment(c, rng.sample_bernoulli(0.2) ? Align::kBottomRight : Align::kTopLeft);
  return c;
}

bool is_within_pytorch_tolerance(const Problem& problem, const Array& actual,
                                 const Array& expected) {
  return is_within_plain_error(problem, actual, expected,
                               [](double plain_error) { return std::max(4 * plain_error, 1e-5); });
}

Case generate_pytorch_backward_case(Rng& rng) {
  Case c = generate_pytorch_case(rng);
  // The test of the mask's gradient has one matrix for all sequences and heads.
  c.dmask = c.spelling == MaskEncoding::kAdditive && rng.sample_bernoulli(0.5);
  if (c.dmask) {
    c.mask_shape = kMaskBatch | kMaskHeads;
    c.dense = Dense::kNone;
  }
  // The tests with dropout have no nested tensors, and their masks hide no key.
  const bool may_drop = !c.packed && c.dense == Dense::kNone;
  add_backward_pass(c, may_drop ? rng.sample_choice({0.0, 0.22, 0.48}) : 0);
  return c;
}

// The baseline is the math kernel, which computes 16-bit inputs in float32. The factors are those
// for NVIDIA GPUs: of the flash kernel where it applies, and otherwise of the memory-efficient one.
bool are_within_pytorch_tolerance(const Problem& problem, const Output& actual,
                                  const Output& expected) {
  const Case& c = problem.c;
  GradientFactors factors = {150, 25, 8.5, 0};
  if (c.dtype == Dtype::kF16 || c.dtype == Dtype::kBf16) factors = {180, 16, 4, 0};
  if (has_mask_tensor(c)) factors = {160, 25, 8, 45};
  return are_within_plain_errors(problem, actual, expected, get_accumulator_dtype(c), factors,
                                 [](double scaled_error) { return std::max(scaled_error, 1e-5); });
}

// cuDNN frontend

Case generate_cudnn_case(Rng& rng) {
  const auto sample_length = [&] {
    return rng.sample_bernoulli(0.5) ? rng.sample_log_uniform(1024) : rng.sample_integer(1, 1024);
  };
  const int64_t key_count = sample_length();
  const Lengths lengths = {
      rng.sample_choice<int64_t>({1, key_count, sample_length(), sample_length()}), key_count};
  const int64_t head_dim = 8 * rng.sample_integer(1, rng.sample_choice({16, 32}));
  const int64_t group = rng.sample_bernoulli(0.5) ? 1 : rng.sample_integer(2, 8);
  Case c = make_sized_case(lengths, head_dim, group, rng.sample_choice({Dtype::kF16, Dtype::kBf16}),
                           rng);
  if (rng.sample_bernoulli(0.5)) c.v_dim = 8 * rng.sample_integer(1, 16);
  if (rng.sample_bernoulli(0.5)) c.scale = 0.125;
  for (Layout* layout : {&c.q_layout, &c.k_layout, &c.v_layout, &c.out_layout})
    *layout = rng.sample_choice({Layout::kBhld, Layout::kBlhd, Layout::kLbhd, Layout::kPadded});
  c.causal = rng.sample_bernoulli(0.4);
  if (rng.sample_bernoulli(0.3)) c.window_left = rng.sample_integer(0, c.kv_len - 1);
  if (!c.causal && rng.sample_bernoulli(0.3)) c.window_right = rng.sample_integer(0, c.kv_len - 1);
  if (rng.sample_bernoulli(0.6)) {
    c.pad_right = rng.sample_integer(0, c.kv_len);
    c.q_pad_right = rng.sample_integer(0, c.q_len);
    c.packed = rng.sample_bernoulli(0.4);
    if (rng.sample_bernoulli(0.3)) c.page_size = int64_t{1} << rng.sample_integer(0, 8);
  }
  if (!c.packed && c.page_size == 0 && rng.sample_bernoulli(0.25)) {
    c.spelling = MaskEncoding::kAdditive;
    c.fold = MaterializedRules::kNone;
    c.bias = Bias::kNormal;
    c.mask_shape = kMaskBatch;
  }
  c.alibi = c.causal && rng.sample_bernoulli(0.25);
  c.sinks = rng.sample_bernoulli(0.15);
  c.lse = rng.sample_bernoulli(0.5);
  set_alignment(c, rng.sample_choice({Align::kTopLeft, Align::kBottomRight}));
  return c;
}

bool is_within_cudnn_tolerance(const Problem&, const Array& actual, const Array& expected) {
  return std::ranges::equal(get_elements(actual), get_elements(expected), [](double a, double b) {
    return a == b || (std::isfinite(b) && std::abs(a - b) <= 2e-2 + 2e-2 * std::abs(b));
  });
}

// ggml

Case generate_ggml_case(Rng& rng) {
  const Lengths lengths = {rng.sample_choice({1, 3, 32, 35, 75}),
                           rng.sample_choice({113, 512, 1024})};
  const int64_t head_dim = rng.sample_choice({40, 64, 72, 80, 96, 128, 192, 256, 576});
  Case c = make_sized_case(lengths, head_dim, rng.sample_choice({1, 1, 4, 12}), Dtype::kF32, rng);
  if (head_dim == 576) c.v_dim = 512;
  if (head_dim == 192 && rng.sample_bernoulli(0.5)) c.v_dim = 128;
  c.k_dtype = c.v_dtype = rng.sample_choice({Dtype::kF16, Dtype::kF16, Dtype::kBf16, Dtype::kF32});
  set_input_layouts(c, rng.sample_choice({Layout::kBhld, Layout::kBlhd}));
  c.out_layout = Layout::kBlhd;
  if (rng.sample_bernoulli(0.3)) c.spare = c.kv_len;  // K and V are views of a larger cache.
  c.threads = rng.sample_choice({1, 4});
  if (rng.sample_bernoulli(0.6)) {
    c.spelling = MaskEncoding::kAdditive;
    c.fold = MaterializedRules::kNone;
    c.mask_dtype = Dtype::kF16;
    c.mask_shape = rng.sample_choice<int64_t>({kMaskHeads, kMaskHeads | kMaskBatch});
    c.alibi = rng.sample_bernoulli(0.3);
  }
  if (rng.sample_bernoulli(0.25)) c.softcap = 10;
  c.sinks = rng.sample_bernoulli(0.5);
  return c;
}

// Sets a uniform random additive mask, with blocks of 64 queries by 128 keys masked at random
// offsets.
void add_block_mask(Problem& problem, Rng& rng) {
  const Case& c = problem.c;
  if (!has_mask_tensor(c)) return;
  const Array& mask = problem.mask.dense =
      Array(get_dtype_info(c.mask_dtype).code, get_mask_tensor_shape(c));
  std::vector<double> row_values(c.kv_len);
  for_each_row(mask.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    for (double& entry : row_values) entry = sample_symmetric_uniform(rng);
    mask.get_row(b, h, i).store(row_values.data());
  });
  const int64_t block_count = 1 + mask.get_shape()[0] * c.q_len * c.kv_len / 64 / 128 / 5;
  for (int64_t block = 0; block < block_count; ++block) {
    const int64_t b = rng.sample_integer(0, mask.get_shape()[0] - 1);
    const int64_t query = rng.sample_integer(0, c.q_len - 1);
    const int64_t key = rng.sample_integer(0, c.kv_len - 1);
    for (int64_t i = query; i < std::min(c.q_len, query + 64); ++i) {
      for (int64_t j = key; j < std::min(c.kv_len, key + 128); ++j)
        mask.get_row(b, 0, i).set(j, kHidden);
    }
  }
}

bool is_within_ggml_tolerance(const Problem&, const Array& actual, const Array& expected) {
  const auto a = get_elements(actual);
  const auto b = get_elements(expected);
  double squared_error = 0;
  double squared_norm = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    squared_error += (a[i] - b[i]) * (a[i] - b[i]);
    squared_norm += b[i] * b[i];
  }
  return squared_error <= 5e-4 * squared_norm;
}

constexpr Protocol kProtocols[] = {
    {.name = "FlashAttention",
     .generate_case = generate_flash_case,
     .sample_element = sample_normal,
     .finalize_problem = scale_queries_to_softcap,
     .is_within_tolerance = is_within_flash_tolerance,
     .compares_errors = true,
     .checks_determinism = true},
    {.name = "PyTorch",
     .generate_case = generate_pytorch_case,
     .sample_element = sample_uniform,
     .is_within_tolerance = is_within_pytorch_tolerance,
     .compares_errors = true},
    {.name = "FlashAttention backward",
     .generate_case = generate_flash_backward_case,
     .sample_element = sample_normal,
     .finalize_problem = scale_queries_to_softcap,
     .is_within_tolerance = is_within_flash_tolerance,
     .are_gradients_within_tolerance = are_within_flash_tolerance,
     .is_drop_fraction_accepted = is_flash_drop_fraction_accepted,
     .compares_errors = true,
     .checks_determinism = true},
    {.name = "PyTorch backward",
     .generate_case = generate_pytorch_backward_case,
     .sample_element = sample_uniform,
     .is_within_tolerance = is_within_pytorch_tolerance,
     .are_gradients_within_tolerance = are_within_pytorch_tolerance,
     .compares_errors = true},
    {.name = "cuDNN",
     .generate_case = generate_cudnn_case,
     .sample_element = sample_sparse_integer,
     .is_within_tolerance = is_within_cudnn_tolerance,
     .has_nan_redzones = true,
     .checks_redzones = true},
    {.name = "ggml",
     .generate_case = generate_ggml_case,
     .sample_element = sample_symmetric_uniform,
     .finalize_problem = add_block_mask,
     .is_within_tolerance = is_within_ggml_tolerance,
     .checks_redzones = true},
};

}  // namespace

const Protocol& get_protocol(const std::string& name) {
  std::vector<std::string> names;
  for (const Protocol& candidate : kProtocols) {
    if (candidate.name == name) return candidate;
    names.emplace_back(candidate.name);
  }
  throw make_unknown_name_error("protocol", name, names);
}

}  // namespace attncheck::bench
