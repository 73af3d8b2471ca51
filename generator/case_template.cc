#include "generator/case_template.h"

#include <algorithm>
#include <cmath>

namespace attncheck {
namespace {

struct Range {
  int64_t low = 0;
  int64_t high = 0;
};

struct SizeClass {
  double weights[3];  // per SizeDistribution; about the case count of a default run
  Range q_len;        // empty for the shapes of real models
  Range kv_len;
  double cost_budget;
  int preserved_sizes = 0;
  Range batch = {1, 4};
  Range heads = {1, 6};
  Range head_dim = {};  // empty if unrestricted
};

constexpr Range kOne = {1, 1};
constexpr Range kSmallHeadDims = {8, 32};
constexpr int kGridSizes = kBatch | kHeads;

// Code paths and tile sizes change at lengths up to a few thousand; integers overflow above 2^15.
// clang-format off
constexpr SizeClass kSizeClasses[] = {
    // Weights         Queries         Keys              Cost
    {{0, 3000, 0},     {1, 4},         {1, 5},           1e4, 0, {1, 3}, {1, 3}, {1, 4}},
    {{3000, 1700, 80}, {1, 8},         {1, 8},           4e4},
    {{2300, 1350, 300}, {1, 40},       {1, 72},          2e5},
    {{370, 240, 50},   {1, 6},         {1, 40},          3e5, kBatch, {3, 40}, {1, 4}},
    {{300, 200, 50},   {1, 6},         {1, 40},          3e5, kHeads, {1, 3}, {5, 72}},
    {{40, 40, 0},      {1, 4},         {1, 20},          5e5, kBatch, {41, 520}, {1, 2}},
    {{40, 40, 0},      {1, 4},         {1, 20},          5e5, kHeads, {1, 2}, {73, 260}},
    {{750, 440, 220},  {1, 140},       {60, 520},        1.2e6, kKeys},
    {{190, 110, 70},   {60, 300},      {60, 300},        2e6, kLengths},
    {{150, 200, 150},  {},             {},               4e6},
    {{190, 130, 110},  {1, 20},        {511, 1600},      2e6, kKeys},
    {{150, 100, 80},   {1, 20},        {1536, 4200},     2.5e6, kKeys},
    {{90, 50, 25},     {256, 4200},    {1, 140},         3e6, kQueries},
    {{50, 30, 35},     {1, 6},         {4096, 8191},     3e6, kKeys},
    {{130, 50, 110},   {1, 4},         {8192, 8330},     3e6, kKeys},
    {{0, 110, 90},     {},             {},               1.5e7},
    // More than one or two tiles on every axis.
    {{10, 50, 30},     {129, 270},     {129, 400},       1.2e7, kGridSizes | kLengths, {2, 3}, {2, 4}, kSmallHeadDims},
    // More blocks than a GPU has multiprocessors.
    {{0, 10, 3},       {65, 130},      {2, 40},          1e7, kGridSizes | kQueries, {5, 12}, {24, 40}, kSmallHeadDims},
    {{5, 16, 5},       {4097, 8300},   {2, 40},          6e6, kLengths},
    {{10, 24, 20},     {1, 6},         {16385, 33000},   6e6, kKeys},
    {{0, 14, 14},      {512, 1100},    {512, 1100},      2e7, kLengths | kHeadSizes, kOne, {1, 2}, kSmallHeadDims},
    {{25, 18, 12},     {1, 3},         {65537, 70000},   1.2e7, kKeys},
    {{6, 5, 1},        {65537, 66000}, {1, 4},           1.2e7, kQueries},
    {{0, 3, 2},        {1, 2},         {131073, 132000}, 2e7, kKeys},
    {{0, 4, 0},        {1, 2},         {1, 3},           1.5e7, kGridSizes, {257, 300}, {256, 264}},
    {{0, 3, 0},        {1, 2},         {1, 3},           1.5e7, kHeads, kOne, {65537, 66000}},
    {{0, 3, 0},        {1, 2},         {1, 3},           1.5e7, kBatch, {65537, 66000}, kOne},
    {{0, 14, 12},      {},             {},               6e7},
    {{0, 3, 4},        {1025, 1160},   {1025, 1160},     7e7, kBatch | kLengths | kHeadSizes, {2, 2}, kOne, {16, 16}},
    {{0, 3, 4},        {2049, 2310},   {2049, 2310},     1.4e8, kLengths | kHeadSizes, kOne, kOne, {16, 16}},
    {{0, 3, 1},        {2049, 2180},   {4097, 4230},     2e8, kLengths, kOne, kOne, {4, 16}},
};

// In mask builders and models, block, window and position table sizes start at dozens of tokens. A
// model costs far more per token, so only builders use SizeDistribution::kAllSizes.
constexpr SizeClass kTokenClasses[] = {
    {{54, 108, 0}, {1, 8},       {1, 8},       1e6, 0, {1, 4}, kOne},
    {{20, 36, 0},  {1, 24},      {1, 24},      1e6, 0, {1, 3}, kOne},
    {{18, 36, 0},  {1, 140},     {25, 140},    1e7, kKeys, {1, 3}, kOne},
    {{7, 14, 0},   {1, 530},     {141, 530},   1e7, kKeys, {1, 2}, kOne},
    {{1, 3, 0},    {1, 1100},    {1025, 1100}, 4e7, kKeys, {1, 2}, kOne},
    {{0, 2, 0},    {1, 2100},    {2049, 2100}, 8e7, kKeys, kOne, kOne},
    {{0, 1, 0},    {1, 4200},    {4097, 4200}, 3e8, kKeys, kOne, kOne},
};
// clang-format on

CaseTemplate generate_template_in_class(const SizeClass& size_class, Rng& rng) {
  const auto generate_length = [&](Range range) {
    return sample_length(range.low, range.high, rng);
  };
  const auto generate_count = [&](Range range) {
    return range.low == 1 && rng.sample_bernoulli(0.25) ? 1 : generate_length(range);
  };
  Case c{.batch = generate_count(size_class.batch),
         .heads = generate_count(size_class.heads),
         .q_len = generate_length(size_class.q_len),
         .kv_len = generate_length(size_class.kv_len)};
  if (size_class.q_len.low == 1 && rng.sample_bernoulli(0.15)) c.q_len = 1;
  const bool is_square = size_class.q_len.low == size_class.kv_len.low && size_class.q_len.low > 1;
  if (c.kv_len >= size_class.q_len.low && c.kv_len <= 2 * size_class.q_len.high &&
      rng.sample_bernoulli(is_square ? 0.5 : 0.25))
    c.q_len = c.kv_len;
  static const Field& head_dim = get_field("head_dim");
  head_dim.set_value(c, size_class.head_dim.low > 0 ? generate_length(size_class.head_dim)
                                                    : head_dim.generate_value(c, rng));
  // Equal sizes on two axes can trigger bugs in which a kernel confuses the axes.
  if (size_class.preserved_sizes == 0 && rng.sample_bernoulli(0.25))
    c.heads = rng.sample_choice({c.batch, c.batch, std::min<int64_t>(c.q_len, 8)});
  if (size_class.preserved_sizes == 0 && rng.sample_bernoulli(0.08))
    head_dim.set_value(c, rng.sample_choice({c.q_len, c.kv_len, c.heads}));
  return {c, size_class.cost_budget, size_class.preserved_sizes};
}

// One incorrect key is hardest to detect in a long 16-bit row in which most keys are visible.
void configure_long_rows(CaseTemplate& case_template, Rng& rng) {
  // Each column of V measures a few dozen keys, so a small v_dim would need many calls.
  if (!(case_template.preserved_sizes & kHeadSizes)) {
    case_template.fix_field("head_dim", rng.sample_choice({8, 32}));
    case_template.fix_field("v_dim", case_template.c.head_dim == 8 ? 48 : 32);
  }
  case_template.preserved_sizes |= kHeadSizes;
  case_template.needs_long_row = true;
  if (rng.sample_bernoulli(0.5))
    case_template.fix_field("dtype", rng.sample_choice({Dtype::kBf16, Dtype::kBf16, Dtype::kF16}));

  if (case_template.has_simple_mask || !rng.sample_bernoulli(0.2)) return;
  case_template.fix_field("dense", Dense::kMostly);
  case_template.fix_field("spelling",
                          rng.sample_choice({MaskEncoding::kBool, MaskEncoding::kAdditive}));
}

}  // namespace

CaseTemplate generate_template(const Property& property, double size_quantile, Rng& rng) {
  StratifiedSampler sampler(size_quantile);
  const auto get_weight = [&](const SizeClass& size_class) {
    return size_class.weights[static_cast<int>(property.size_distribution)];
  };
  if (property.target_type != TargetType::kKernel) {
    CaseTemplate case_template =
        generate_template_in_class(sampler.sample_weighted(kTokenClasses, get_weight), rng);
    // Otherwise repair_case() would often satisfy q_len=kv_len by reducing kv_len.
    if (case_template.preserved_sizes == kKeys && rng.sample_bernoulli(0.6))
      case_template.c.q_len = case_template.c.kv_len;
    return case_template;
  }

  const SizeClass& size_class = sampler.sample_weighted(kSizeClasses, get_weight);
  const double cost_budget = size_class.cost_budget / std::sqrt(property.calls_per_case);
  const bool is_model_shape = size_class.q_len.low == 0;
  CaseTemplate case_template = is_model_shape ? generate_model_template(cost_budget, sampler, rng)
                                              : generate_template_in_class(size_class, rng);
  case_template.cost_budget = cost_budget;
  // The smallest class has many cases, so it can combine three or four rare options in each.
  if (&size_class == kSizeClasses) case_template.option_density = 1.6;

  case_template.has_simple_mask =
      sampler.sample_bernoulli(is_model_shape || size_class.cost_budget > 5e6 ? 0.6 : 0.25);
  if (case_template.has_simple_mask) {
    // With few queries, a top-left causal mask would hide nearly every key.
    const bool has_few_queries = case_template.c.kv_len > 8 * case_template.c.q_len;
    case_template.c.causal = sampler.sample_bernoulli(has_few_queries ? 0.2 : 0.6);
    case_template.fixed_fields.set(get_field("causal").index);
  }
  if (property.size_distribution == SizeDistribution::kLongRows && case_template.c.kv_len > 1024)
    configure_long_rows(case_template, rng);
  return case_template;
}

CaseTemplate generate_small_template(bool is_medium, Rng& rng) {
  return generate_template_in_class(kSizeClasses[is_medium ? 2 : 1], rng);
}

}  // namespace attncheck
