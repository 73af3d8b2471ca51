// Checks each layer against the sliding window or chunk that the model's configuration gives it.
#include <algorithm>
#include <optional>

#include "base/strings.h"
#include "properties/mask_builder/grid.h"
#include "properties/model/model_comparator.h"
#include "properties/model/model_property.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

// A trained layer may be insensitive to one replacement id, so several are tried.
constexpr int kMaxAttempts = 3;
constexpr int64_t kDiagramColumns = 10;
constexpr size_t kDiagramWidth = 88;

struct LayerMismatch {
  int64_t layer;
  int64_t query;
  bool is_leak;  // otherwise a required dependency is missing
};

// Changes one token of one sequence, and finds the outputs of each isolated layer that change.
class LayerProbe {
 public:
  // The last `added_length` tokens do not affect which token is changed.
  LayerProbe(const Case& c, Backend& backend, int64_t added_length = 0)
      : model_(c, backend),
        layers_(get_model_layers(*backend.get_descriptor().model)),
        baseline_(run_layers(model_.inputs)) {
    Rng rng(compute_hash(c.seed, Stream::kProperty));
    b_ = rng.sample_integer(0, c.batch - 1);
    real_ = model_.inputs.tokens.get_real_span(b_);
    // Some output is farther from the token than every window.
    const int64_t offset = rng.sample_integer(0, real_.size() - added_length - c.window_left - 2);
    token_ = c.causal || rng.sample_bernoulli(0.5) ? real_.begin + offset : real_.end - 1 - offset;
    has_changed_.resize(layers_.size() * c.kv_len);
  }

  std::optional<LayerMismatch> find_mismatch() {
    std::optional<LayerMismatch> mismatch;
    for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
      record_changes(attempt);
      mismatch = find_recorded_mismatch();
      if (!mismatch || mismatch->is_leak) break;
    }
    if (mismatch) ModelComparator(model_).require_repeatable();
    return mismatch;
  }

  std::string format_message(const LayerMismatch& mismatch) const {
    return format_string(
        "in layer {}, output {} of sequence {} {} token {}, but the configuration gives the layer "
        "{}",
        mismatch.layer, mismatch.query, b_, mismatch.is_leak ? "depends on" : "does not depend on",
        token_, describe_layer(layers_[mismatch.layer]));
  }

  Diagnosis make_diagnosis(const LayerMismatch& mismatch) const {
    const attncheck_layer& layer = layers_[mismatch.layer];
    Grid grid{
        format_string("layer {}, sequence {}: 1 where an output depends on token {}; '*' is wrong",
                      mismatch.layer, b_, token_),
        {},
        {"spec", "model"}};
    std::vector<std::string> actual_cells;
    const Span queries =
        make_centered_span(mismatch.query - real_.begin, real_.size(), kDiagramColumns);
    for (int64_t i = real_.begin + queries.begin; i < real_.begin + queries.end; ++i) {
      const bool is_required = is_visible(layer, layer.min_window, i);
      const bool is_allowed = is_visible(layer, layer.max_window, i);
      const bool has_changed = has_output_changed(mismatch.layer, i);
      grid.column_labels.push_back(format_string("out{}", i));
      grid.cells.emplace_back(is_required ? "1" : (is_allowed ? "-" : "0"));
      actual_cells.push_back(format_string("{:d}{}", has_changed,
                                           (has_changed ? is_allowed : !is_required) ? "" : "*"));
    }
    grid.cells.insert(grid.cells.end(), actual_cells.begin(), actual_cells.end());
    return {.cause = find_cause(mismatch), .picture = render_grids({grid}, kDiagramWidth)};
  }

 private:
  Array run_layers(const ModelInputs& inputs) {
    Array values = model_.run_forward(inputs, nullptr, ForwardMode::kIsolateLayers).layer_values;
    const Shape& shape = values.get_shape();
    if (shape[0] != std::ssize(layers_) || shape[1] != model_.c.batch ||
        shape[2] != model_.c.kv_len)
      fail_property(FailureType::kShape, "layer_outputs is not [layers, batch, positions, width]");
    return values;
  }

  // Returns whether query `i` sees the token in `layer`, if its window is `window`.
  bool is_visible(const attncheck_layer& layer, int64_t window, int64_t i) const {
    const Mask mask{.q_len = model_.c.kv_len,
                    .kv_len = model_.c.kv_len,
                    .sequences = {{real_, real_}},
                    .rules = {.causal = model_.c.causal,
                              .window_left = window,
                              .window_right = window,
                              .chunk = layer.chunk}};
    return mask.get_key_range(0, i).contains(token_);
  }

  bool has_output_changed(int64_t layer, int64_t i) const {
    return has_changed_[layer * model_.c.kv_len + i];
  }

  void record_changes(int attempt) {
    ModelInputs changed = model_.inputs;
    model_.change_token(changed.tokens, b_, token_, attempt);
    const Array after = run_layers(changed);
    for (int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
      for (int64_t i = real_.begin; i < real_.end; ++i) {
        const Row before_row = baseline_.get_row(layer, b_, i),
                  after_row = after.get_row(layer, b_, i);
        // One key of a long window may change an output by less than any tolerance.
        const bool has_changed =
            is_visible(layers_[layer], layers_[layer].max_window, i)
                ? std::memcmp(before_row.data, after_row.data,
                              after_row.size * element_bytes(after_row.dtype)) != 0
                : ModelComparator(model_).has_changed(before_row, after_row);
        if (has_changed) has_changed_[layer * model_.c.kv_len + i] = true;
      }
    }
  }

  std::optional<LayerMismatch> find_recorded_mismatch() const {
    // In 16 bits, one key's contribution is often lost in rounding.
    const bool can_require_change = get_tolerance(model_.c, baseline_.get_dtype()) > 0;
    std::optional<LayerMismatch> missing;
    for (int64_t index = 0; index < std::ssize(layers_); ++index) {
      const attncheck_layer& layer = layers_[index];
      for (int64_t i = real_.begin; i < real_.end; ++i) {
        // The no-future property reports a dependency on a later token.
        if (model_.c.causal && i < token_) continue;
        if (has_output_changed(index, i) && !is_visible(layer, layer.max_window, i))
          return LayerMismatch{index, i, true};
        if (!missing && can_require_change && !has_output_changed(index, i) &&
            is_visible(layer, layer.min_window, i))
          missing = LayerMismatch{index, i, false};
      }
    }
    return missing;
  }

  std::string describe_layer(const attncheck_layer& layer) const {
    if (layer.chunk > 0) return format_string("chunks of {}", layer.chunk);
    if (layer.max_window < 0) return "full attention";
    return format_string(
        "a window of {} {}",
        format_count(layer.max_window, model_.c.causal ? "earlier token" : "token"),
        model_.c.causal ? "and the query's own" : "on each side");
  }

  std::string find_cause(const LayerMismatch& mismatch) const {
    const attncheck_layer& layer = layers_[mismatch.layer];
    if (layer.chunk > 0) return "the layer ignores its chunks, or their boundaries are shifted";
    if (layer.max_window < 0)
      return "a full-attention layer has a window: the layer pattern is wrong";
    if (!mismatch.is_leak) return "the window is too narrow";
    const int64_t second_hidden =
        token_ + (mismatch.query > token_ ? 1 : -1) * (layer.max_window + 2);
    return !real_.contains(second_hidden) || has_output_changed(mismatch.layer, second_hidden)
               ? "the layer ignores its sliding window, or the window is too wide"
               : "the window is one token too wide";
  }

  Model model_;
  std::span<const attncheck_layer> layers_;
  Array baseline_;
  int64_t b_ = 0;
  Span real_;
  int64_t token_ = 0;
  std::vector<bool> has_changed_;  // [layers * length], in any attempt so far
};

Verdict check_follows_configuration(const Case& c, Backend& backend) {
  LayerProbe probe(c, backend);
  if (const std::optional<LayerMismatch> mismatch = probe.find_mismatch()) {
    fail_property(mismatch->is_leak ? FailureType::kBits : FailureType::kNoDependence,
                  probe.format_message(*mismatch));
  }
  return {};
}

Diagnosis explain_layer_failure(const Case& c, Backend& backend) {
  try {
    // One more token tells a window that is off by one from one that is ignored.
    Case longer = c;
    longer.q_len = ++longer.kv_len;
    for (const Case& candidate : {longer, c}) {
      if (!backend.is_supported(candidate)) continue;
      LayerProbe probe(candidate, backend, candidate.kv_len - c.kv_len);
      if (const std::optional<LayerMismatch> mismatch = probe.find_mismatch())
        return probe.make_diagnosis(*mismatch);
    }
    return {};
  } catch (const PropertyAbort&) {
    return {};
  }
}

}  // namespace

extern const Property kModelFollowsConfiguration = make_model_property(
    {.name = "follows-configuration",
     .claim = "each layer attends to exactly the window or chunk that the configuration gives it",
     .domain = "window_left>=0 steps=1 weights=0",
     .check_case = check_follows_configuration,
     .tier = Tier::kCore,
     .case_count = 30,
     .explain_failure = explain_layer_failure});

}  // namespace attncheck
