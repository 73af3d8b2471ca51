#include <numeric>
#include <set>

#include "base/strings.h"
#include "properties/model/model_comparator.h"
#include "properties/model/model_property.h"
#include "spec/fields.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

constexpr const char* kPropertyName = "cache-equals-full";

// Returns the end position of each call. With probability 0.5, or always if the model does not take
// chunks, the calls are a prompt followed by single tokens.
std::set<int64_t> generate_call_ends(const Model& model, Rng& rng) {
  const int64_t length = model.inputs.tokens.length;
  const int64_t call_count = model.has_feature("chunks") ? model.c.steps : length;
  const bool uses_single_tokens = !model.has_feature("chunks") || rng.sample_bernoulli(0.5);
  std::set<int64_t> ends = {length};
  while (std::ssize(ends) < call_count)
    ends.insert(uses_single_tokens ? *ends.begin() - 1 : rng.sample_integer(1, length - 1));
  return ends;
}

// As in beam search, a sequence may be duplicated or dropped.
std::vector<int32_t> generate_beam_order(int64_t batch, Rng& rng) {
  std::vector<int32_t> order(batch);
  for (int32_t& source_index : order)
    source_index = static_cast<int32_t>(rng.sample_integer(0, batch - 1));
  if (order[0] == 0) order[0] = static_cast<int32_t>(batch - 1);
  return order;
}

Verdict check_cache_equals_full(const Case& c, Backend& backend) {
  Model model(c, backend);
  ModelComparator comparator(model);
  Rng rng(compute_hash(c.seed, Stream::kProperty));
  struct Step {
    ModelOutputs outputs;
    ModelInputs inputs;
    std::vector<int32_t> original_indices;  // each sequence's batch index in the case
  };
  // All steps run before the full pass, which could overwrite a cache that the model stores itself.
  std::vector<Step> steps;
  std::vector<int32_t> original_indices(c.batch);
  std::iota(original_indices.begin(), original_indices.end(), 0);
  CacheState cache;
  for (const int64_t end : generate_call_ends(model, rng)) {
    if (c.reorder && cache.past > 0) {
      cache.order = generate_beam_order(c.batch, rng);
      const std::vector<int32_t> previous_indices = original_indices;
      for (int64_t b = 0; b < c.batch; ++b) original_indices[b] = previous_indices[cache.order[b]];
    }
    ModelInputs prefix_inputs = model.inputs.select_sequences(original_indices);
    prefix_inputs.tokens = prefix_inputs.tokens.select_tokens({0, end});
    steps.push_back({model.run_forward(prefix_inputs, &cache), prefix_inputs, original_indices});
    cache.past = end;
  }

  const ModelOutputs full_outputs = model.run_forward(model.inputs);
  for (const Step& step : steps) {
    const Span positions = step.outputs.positions;
    // A model that returns only its last position needs a full pass for each step.
    const bool is_in_full_outputs = full_outputs.positions.contains(positions.begin);
    const ModelOutputs partial =
        is_in_full_outputs ? ModelOutputs{} : model.run_forward(step.inputs);
    const std::string context =
        format_string("in call {} of {} through the cache", &step - steps.data() + 1, steps.size());
    for_each_row({1, c.batch, positions.end}, [&](int64_t, int64_t b, int64_t i) {
      if (!positions.contains(i) || !step.inputs.tokens.is_real(b, i)) return;
      if (!is_in_full_outputs && !partial.positions.contains(i)) return;
      comparator.require_close(is_in_full_outputs
                                   ? full_outputs.get_row(step.original_indices[b], i)
                                   : partial.get_row(b, i),
                               step.outputs.get_row(b, i), b, i, context);
    });
  }
  return comparator.get_verdict();
}

// Decodes the same token twice. If the second step restarts at position 0, both outputs are equal.
bool has_position_reset(const Case& c, Backend& backend) {
  Model model(c, backend);
  ModelInputs repeated_inputs = model.inputs.extract_unpadded_sequence(0);
  repeated_inputs.tokens = repeated_inputs.tokens.select_tokens({0, 1});
  CacheState cache;
  const ModelOutputs first = model.run_forward(repeated_inputs, &cache);
  repeated_inputs.tokens = {
      1, 2, {repeated_inputs.tokens.ids[0], repeated_inputs.tokens.ids[0]}, {1, 1}};
  cache.past = 1;
  const ModelOutputs second = model.run_forward(repeated_inputs, &cache);
  const ModelOutputs full = model.run_forward(repeated_inputs);
  const auto are_close = [&](const Row& a, const Row& b) {
    try {
      ModelComparator(model).require_close(a, b, 0, 0, "");
      return true;
    } catch (const PropertyAbort&) {
      return false;
    }
  };
  return are_close(first.get_row(0, 0), second.get_row(0, 1)) &&
         !are_close(full.get_row(0, 1), second.get_row(0, 1));
}

// Removes features from `c` one at a time to find the one that the failure depends on.
std::string find_cause(Case c, Backend& backend) {
  const auto is_passing = [&] { return !is_model_failing(kPropertyName, c, backend); };
  if (evaluate_property(get_property(kPropertyName, TargetType::kModel), c, backend).kind !=
      FailureType::kValue)
    return "";
  Case uncached = c;
  uncached.steps = 1;
  uncached.reorder = false;
  if (is_model_failing("no-future", uncached, backend))
    return "the full pass sees later tokens, which a cache does not hold";
  if (c.variant != 0) {
    c.variant = 0;
    if (is_passing())
      return "only this type of cache is wrong: look at its mask, and at its unused slots";
  }
  if (has_position_reset(c, backend))
    return "the position offset is forgotten: a step counts from 0, not from the past's length";
  c.reorder = false;
  if (is_passing()) return "the cache is not reordered with the batch, or only a part of it is";
  c.pad_left = c.pad_right = c.q_pad_left = c.q_pad_right = 0;
  if (is_passing()) return "a step treats pads otherwise than a full pass does";
  c.steps = c.q_len;
  if (c.steps <= get_field("steps").max && is_passing())
    return "single steps are right, so the mask for several new tokens is wrong";
  if (const int64_t span = backend.capabilities.description.local_span;
      span > 1 && c.q_len > span) {
    c.window_left = -1;
    c.q_len = c.kv_len = span;
    c.steps = 2;
    if (is_passing())
      return "steps are right until the window or chunk is full: the cache evicts the wrong keys, "
             "or a step ignores the window";
  }
  return "a step misplaces its token or its mask, or the cache misses a token";
}

Diagnosis explain_cache_failure(const Case& c, Backend& backend) {
  try {
    return {.cause = find_cause(c, backend)};
  } catch (const PropertyAbort&) {
    return {};
  }
}

}  // namespace

extern const Property kModelCacheEqualsFull =
    make_model_property({.name = kPropertyName,
                         .claim = "steps through the cache give the outputs of one full pass",
                         .domain = "steps>1 weights=0",
                         .check_case = check_cache_equals_full,
                         .tier = Tier::kCore,
                         .case_count = 100,
                         .explain_failure = explain_cache_failure,
                         .uses_decoding_schedule = true,
                         .derives_other_shapes = true});
extern const Property kModelCacheCrossesWindow = make_model_property(
    {.name = "cache-crosses-window",
     .claim = "steps past a sliding window or a chunk give the outputs of one full pass",
     .domain = "steps>1 weights=0 window_left>=0",
     .check_case = check_cache_equals_full,
     .case_count = 30,
     .explain_failure = explain_cache_failure,
     .uses_decoding_schedule = true,
     .derives_other_shapes = true});

}  // namespace attncheck
