#include "generator/production_case.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "base/strings.h"
#include "generator/case_generator.h"
#include "generator/case_template.h"
#include "generator/model_table.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// A conservative ratio of a GPU kernel's speed to that of a CPU kernel on one core.
constexpr double kGpuSpeedup = 500;
constexpr int64_t kMaxKeyLength = 131072;
constexpr int64_t kMaxChunkLength = 8192;
constexpr int64_t kMaxBatch = 256;

using Phase = ProductionPhase;
enum Axis : uint8_t { kBatchAxis, kHeadAxis, kQueryAxis, kKeyAxis, kAxisCount };

void set_lengths(Case& c, Phase phase, Rng& rng) {
  c.kv_len = 256;
  switch (phase) {
    case Phase::kPrefill:
      c.q_len = c.kv_len = 128;
      break;
    case Phase::kChunkedPrefill:
      c.q_len = rng.sample_choice({32, 64, 128, 128});
      break;
    case Phase::kDecode:
      break;
    case Phase::kSpeculativeDecode:
      c.q_len = rng.sample_choice({2, 3, 4, 5, 8, 16});
      break;
    case Phase::kCross:
      c.q_len = 256;
      c.kv_len = rng.sample_choice({77, 128, 226});
      break;
  }
}

// The window and the pad counts are placeholders until the lengths are known.
void set_mask(Case& c, Phase phase, Rng& rng) {
  c.causal = phase != Phase::kCross && rng.sample_bernoulli(phase == Phase::kDecode ? 0.4 : 0.65);
  if (c.causal && (phase != Phase::kPrefill || rng.sample_bernoulli(0.5)))
    c.align = Align::kBottomRight;
  if (c.causal && rng.sample_bernoulli(0.25)) c.window_left = 1;
  if (rng.sample_bernoulli(0.25)) {
    (rng.sample_bernoulli(0.8) ? c.pad_right : c.pad_left) = 1;
    c.packed = c.pad_right > 0 && rng.sample_bernoulli(0.4);
    if (c.packed && phase == Phase::kPrefill) c.q_pad_right = 1;
  }
  if (c.packed) return;
  if (phase != Phase::kPrefill && !c.backward && rng.sample_bernoulli(0.3)) {
    c.page_size = rng.sample_choice({1, 16, 16, 32, 64, 128, 256});
  } else if ((c.causal || has_key_pads(c)) && rng.sample_bernoulli(0.2)) {
    c.spelling = rng.sample_choice({MaskEncoding::kBool, MaskEncoding::kAdditive});
  }
}

// Returns the smallest shard of the model under tensor parallelism.
Case make_smallest_case(const ModelHeads& model, Phase phase, bool is_backward, Rng& rng) {
  static const Field& head_dim = get_field("head_dim");
  static const Field& dtype = get_field("dtype");
  Case c{.heads = model.heads >> std::countr_zero(static_cast<uint64_t>(model.heads)),
         .symmetric = true,
         .backward = is_backward,
         .seed = rng.sample_integer(0, 9999)};
  c.group = std::gcd(c.heads, model.get_group_size());
  head_dim.set_value(c, static_cast<double>(model.head_dim));
  c.v_dim = model.v_dim;
  dtype.set_value(c, static_cast<double>(rng.sample_choice(
                         {Dtype::kBf16, Dtype::kBf16, Dtype::kF16, Dtype::kF16, Dtype::kF32})));
  set_lengths(c, phase, rng);
  set_mask(c, phase, rng);
  return c;
}

// Changes a case in steps, each of which must keep it in the space.
class ShapeBuilder {
 public:
  ShapeBuilder(const Case& c, const ModelHeads& model, Phase phase, const Constraint& space,
               ProductionBudget budget)
      : c_(c), model_(model), phase_(phase), space_(space), budget_(budget) {}

  // Undoes the solver's arbitrary choices where it had to change a head size or add a mask tensor.
  void restore_usual_arguments() {
    if (c_.head_dim != model_.head_dim) apply_change([](Case& c) { c.v_dim = c.head_dim; });
    if (!has_mask_tensor(c_)) return;
    apply_change([](Case& c) { c.spelling = std::min(c.spelling, MaskEncoding::kAdditive); });
    const bool varies_with_batch = has_key_pads(c_) || has_query_pads(c_);
    apply_change(
        [&](Case& c) { c.mask_shape = kMaskHeads | (varies_with_batch ? 0 : kMaskBatch); });
  }

  // Doubles sizes until none can be doubled within the budget. Each case favors its own axes.
  void grow_sizes(Rng& rng) {
    std::array<double, kAxisCount> weights{};
    for (double& weight : weights) weight = rng.sample_choice({0.02, 0.3, 1.0, 1.0, 3.0});
    while (std::ranges::max(weights) > 0) {
      const double& weight =
          StratifiedSampler(rng).sample_weighted(weights, [](double value) { return value; });
      const auto axis = static_cast<Axis>(&weight - weights.data());
      if (!double_size(axis)) weights[axis] = 0;
    }
  }

  // Sizes just above a power of two have partial tiles, and reach a threshold at that power.
  void add_tails(Rng& rng) {
    const auto sample_tail = [&](int64_t length) {
      return rng.sample_bernoulli(0.3) ? 1 : sample_length(1, length / 8, rng);
    };
    if (c_.batch > 1 && rng.sample_bernoulli(0.4)) apply_change([](Case& c) { ++c.batch; });
    if (rng.sample_bernoulli(0.3) || c_.kv_len >= kMaxKeyLength) return;
    const int64_t key_tail = phase_ == Phase::kCross ? 0 : sample_tail(c_.kv_len);
    const int64_t query_tail = c_.q_len < 32 ? 0 : sample_tail(c_.q_len);
    apply_change([&](Case& c) {
      c.q_len += c.q_len == c.kv_len ? key_tail : query_tail;
      c.kv_len += key_tail;
    });
  }

  void scale_mask(Rng& rng) {
    const auto half_length = static_cast<uint64_t>(c_.kv_len / 2 + 1);
    const int64_t window = std::bit_floor(half_length) >> rng.sample_integer(0, 2);
    const int64_t pad_count = rng.sample_integer(1, c_.kv_len / 2);
    if (c_.window_left == 1) apply_change([&](Case& c) { c.window_left = window - 1; });
    apply_change([&](Case& c) {
      for (int64_t* pads : {&c.pad_left, &c.pad_right, &c.q_pad_right}) {
        if (*pads == 1) *pads = pad_count;
      }
    });
  }

  const Case& get_case() const { return c_; }

 private:
  template <class Change>
  bool apply_change(Change change, bool must_fit_budget = false) {
    Case changed = c_;
    change(changed);
    if (changed == c_ ||
        (must_fit_budget && budget_.estimate_device_cost_ns(changed) > budget_.cost_ns) ||
        !space_.is_satisfied_by(changed))
      return false;
    c_ = changed;
    return true;
  }

  bool double_size(Axis axis) {
    const auto grow = [&](auto change) { return apply_change(change, true); };
    switch (axis) {
      case kBatchAxis:
        return c_.batch < kMaxBatch && grow([](Case& c) { c.batch *= 2; });
      case kHeadAxis:
        return 2 * c_.heads <= model_.heads && (grow([&](Case& c) {
                                                  c.heads *= 2;
                                                  c.group =
                                                      std::gcd(c.heads, model_.get_group_size());
                                                }) ||
                                                grow([](Case& c) { c.heads *= 2; }));
      case kQueryAxis:
        if (phase_ == Phase::kPrefill) return double_size(kKeyAxis);
        if (phase_ == Phase::kCross)
          return c_.q_len < kMaxKeyLength && grow([](Case& c) { c.q_len *= 2; });
        return phase_ == Phase::kChunkedPrefill && c_.q_len < kMaxChunkLength && grow([](Case& c) {
                 c.q_len *= 2;
                 if (c.q_len >= c.kv_len) c.kv_len *= 2;
               });
      default:
        return phase_ != Phase::kCross && 2 * c_.kv_len <= kMaxKeyLength && grow([](Case& c) {
                 if (c.q_len == c.kv_len) c.q_len *= 2;
                 c.kv_len *= 2;
               });
    }
  }

  Case c_;
  const ModelHeads& model_;
  Phase phase_;
  const Constraint& space_;
  ProductionBudget budget_;
};

}  // namespace

Phase classify_phase(const Case& c) {
  if (c.q_len <= 16) return c.q_len == 1 ? Phase::kDecode : Phase::kSpeculativeDecode;
  if (c.q_len == c.kv_len) return Phase::kPrefill;
  return c.q_len < c.kv_len ? Phase::kChunkedPrefill : Phase::kCross;
}

double ProductionBudget::estimate_device_cost_ns(const Case& c) const {
  if (estimate_memory_bytes(c) > kMemoryLimit) return HUGE_VAL;
  return estimate_symmetric_check_cost_ns(c) +
         estimate_kernel_cost_ns(c) / (is_gpu ? kGpuSpeedup : 1);
}

std::optional<Case> generate_production_shape(const Constraint& space, Phase phase,
                                              ProductionBudget budget, Rng& rng) {
  const ModelHeads& model = StratifiedSampler(rng).sample_weighted(
      kModelTable, [](const ModelHeads& row) { return row.weight; });
  Case c = make_smallest_case(model, phase, budget.is_backward, rng);
  choose_variant(c, space, rng);
  if (!repair_with_retries(c, space, rng)) return std::nullopt;
  ShapeBuilder builder(c, model, phase, space, budget);
  builder.restore_usual_arguments();
  builder.grow_sizes(rng);
  builder.add_tails(rng);
  builder.scale_mask(rng);
  return builder.get_case();
}

Case add_production_options(const Case& shape, const Constraint& space, Rng& rng) {
  CaseTemplate case_template{.c = shape,
                             .preserved_sizes = kBatch | kHeads | kLengths | kHeadSizes,
                             .option_density = 0.5};
  // Extreme values and more masking would only make an incorrect element harder to detect.
  for (const std::string& name :
       split_string("batch heads group head_dim v_dim scale dtype causal align window_left "
                    "window_right chunk pad_right pad_left q_pad_right q_pad_left dense spelling "
                    "fold mask_shape packed page_size scores values dout"))
    case_template.fixed_fields.set(get_field(name).index);
  Case& c = case_template.c;
  // Models pass the output of a projection without transposing it.
  c.q_layout = c.k_layout = c.v_layout = Layout::kBlhd;
  if (!rng.sample_bernoulli(0.4) || !space.is_satisfied_by(c)) c = shape;
  add_options(case_template, 1.2 * estimate_cost_ns(c), space, rng);
  return estimate_memory_bytes(c) > kMemoryLimit ? shape : c;
}

}  // namespace attncheck
