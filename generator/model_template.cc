// Libraries tune a kernel for each head size, group size and phase of real models, and a bug in one
// needs lengths above its tile size. Independently sampled sizes almost never give that
// combination.
#include <algorithm>

#include "generator/case_template.h"
#include "generator/model_table.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

enum class Phase : uint8_t { kDecode, kDraft, kPrefill, kChunk, kCross };

// Sets a length near the maximum that `cost_limit` allows, because most bugs that need a minimum
// length also occur at all greater lengths.
template <class LengthSetter>
void maximize_length(Case& c, double cost_limit, Rng& rng, LengthSetter set_length) {
  int64_t max_length = 8;
  for (int64_t next_length = max_length; set_length(next_length), estimate_cost_ns(c) <= cost_limit;
       next_length += next_length / 8)
    max_length = next_length;
  set_length(sample_length(max_length / 2, max_length, rng));
}

}  // namespace

CaseTemplate generate_model_template(double cost_budget, StratifiedSampler& sampler, Rng& rng) {
  using enum Phase;
  const Phase phase = sampler.sample_uniform(
      {kDecode, kDecode, kDecode, kDraft, kPrefill, kPrefill, kPrefill, kChunk, kCross});
  const ModelHeads& head =
      sampler.sample_weighted(kModelTable, [](const ModelHeads& h) { return h.weight; });
  CaseTemplate case_template{.cost_budget = cost_budget, .preserved_sizes = kHeads | kHeadSizes};

  case_template.fix_field("head_dim", head.head_dim);
  case_template.fix_field("v_dim", head.v_dim);
  case_template.fix_field("group", rng.sample_bernoulli(0.15)
                                       ? get_field("group").generate_value(case_template.c, rng)
                                       : head.get_group_size());
  case_template.fix_field(
      "dtype", sampler.sample_uniform({Dtype::kBf16, Dtype::kBf16, Dtype::kF16, Dtype::kF32}));
  Case& c = case_template.c;
  c.heads = c.group * rng.sample_choice({1, 1, 1, 2});
  c.batch = rng.sample_choice({1, 1, 1, 2, 2, 3});
  if (rng.sample_bernoulli(0.25)) {
    const Layout projection_layout =
        rng.sample_choice({Layout::kBlhd, Layout::kBlhd, Layout::kFused});
    for (const char* name : {"q_layout", "k_layout", "v_layout"})
      case_template.fix_field(name, projection_layout);
  }
  if (phase == kDraft) c.q_len = rng.sample_integer(2, 16);
  if (phase == kChunk) c.q_len = sample_length(17, 130, rng);
  if (phase == kCross) c.kv_len = sample_length(33, 130, rng);
  maximize_length(c, cost_budget, rng, [&](int64_t length) {
    if (phase != kCross) c.kv_len = length;
    if (phase == kCross || phase == kPrefill) c.q_len = length;
  });
  return case_template;
}

}  // namespace attncheck
