#include "properties/model/model_call.h"

#include <algorithm>

#include "base/strings.h"
#include "spec/dtype.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

Vocabulary get_vocabulary(const attncheck_model& model) {
  if (model.vocabulary < 3 || model.vocabulary > INT32_MAX || model.pad_id < 0 ||
      model.pad_id >= model.vocabulary) {
    abort_property(Status::kUnsupported,
                   format_string("vocabulary size {} with pad id {} is unsupported",
                                 model.vocabulary, model.pad_id));
  }
  return {model.vocabulary, model.pad_id};
}

ModelInputs make_inputs(const Case& c, const Vocabulary& vocabulary, bool has_source) {
  const Mask mask = make_mask(c);
  TokenBatch keys = make_tokens(c.batch, c.kv_len, vocabulary, c.seed,
                                [&](int64_t b, int64_t j) { return mask.is_pad_key(b, j); });
  if (!has_source || !c.causal) return {std::move(keys)};
  return {make_tokens(c.batch, c.q_len, vocabulary, c.seed + 1,
                      [&](int64_t b, int64_t i) { return !mask.sequences[b].queries.contains(i); }),
          std::move(keys)};
}

// The embedding of the pad id is often zero, which hides a leak through a sum or a convolution.
ModelInputs fill_pad_slots(ModelInputs inputs, const Case& c, const Vocabulary& vocabulary) {
  if (c.poison == Poison::kModerate) return inputs;
  for (TokenBatch* tokens : {&inputs.tokens, &inputs.source}) {
    for_each_row({1, tokens->batch_size, tokens->length}, [&](int64_t, int64_t b, int64_t i) {
      if (tokens->is_real(b, i)) return;
      tokens->ids[b * tokens->length + i] =
          vocabulary.generate_real_id(compute_hash(c.seed, Stream::kPoison, b, i));
    });
  }
  return inputs;
}

}  // namespace

ModelInputs ModelInputs::select_sequences(const std::vector<int32_t>& sequences) const {
  return {tokens.select_tokens(sequences, {0, tokens.length}),
          source.select_tokens(sequences, {0, source.length})};
}

ModelInputs ModelInputs::extract_unpadded_sequence(int64_t b) const {
  const std::vector<int32_t> sequence_indices = {static_cast<int32_t>(b)};
  return {tokens.select_tokens(sequence_indices, tokens.get_real_span(b)),
          source.select_tokens(sequence_indices, source.get_real_span(b))};
}

Model::Model(const Case& c, Backend& backend)
    : c(c),
      backend(backend),
      vocabulary(get_vocabulary(*backend.get_descriptor().model)),
      inputs(fill_pad_slots(make_inputs(c, vocabulary, has_feature("source")), c, vocabulary)) {}

bool Model::has_feature(const char* feature) const {
  return has_word(backend.capabilities.description.takes, feature);
}

ModelOutputs Model::run_forward(ModelInputs call_inputs, const CacheState* cache,
                                ForwardMode mode) {
  const int64_t batch = call_inputs.tokens.batch_size;
  const Span new_positions{cache ? cache->past : 0, call_inputs.tokens.length};
  const bool runs_encoder = has_feature("source") && !c.causal;
  if (runs_encoder) {
    call_inputs = {make_tokens(batch, 1, vocabulary, 0, [](int64_t, int64_t) { return false; }),
                   call_inputs.tokens};
  }
  const attncheck_model_call call{
      .size = sizeof call,
      .dtype = get_dtype_info(c.dtype).code,
      .tokens = call_inputs.tokens.make_view(),
      .source = call_inputs.source.make_view(),
      .use_cache = cache != nullptr,
      .want_weights = c.weights,
      .past = new_positions.begin,
      .order = cache && !cache->order.empty() ? cache->order.data() : nullptr,
      .capacity =
          std::max<int64_t>(c.q_len, 2) + c.seed % 3,  // a static cache may have unused slots

      .variant = static_cast<int32_t>(c.variant),
      .use_eager = mode == ForwardMode::kEager,
      .want_calls = mode == ForwardMode::kRecordCalls,
      .isolate_layers = mode == ForwardMode::kIsolateLayers};
  attncheck_model_output output{.size = sizeof output};
  const attncheck_backend& descriptor = backend.get_descriptor();
  backend.run_request([&](attncheck_reply& reply) {
    return descriptor.model->forward(descriptor.context, &call, &output, &reply);
  });

  ModelOutputs outputs{copy_result(runs_encoder ? output.encoded : output.out, "the output"),
                       new_positions};
  const Shape& shape = outputs.values.get_shape();
  if (shape[0] != 1 || shape[1] != batch || (shape[2] != new_positions.size() && shape[2] != 1)) {
    fail_property(
        FailureType::kShape,
        format_string("the output is [{},{},{}], not [batch, positions, width] for {} of {}",
                      shape[1], shape[2], shape[3], format_count(batch, "sequence"),
                      format_count(new_positions.size(), "new token")));
  }
  if (c.causal) outputs.positions.begin = new_positions.end - shape[2];
  for (int index = 0; c.weights && index < output.weights_count; ++index) {
    const attncheck_weights& layer = output.weights[index];
    outputs.weights.push_back({layer.role, copy_result(layer.weights, "a layer's weights")});
  }
  if (call.isolate_layers)
    outputs.layer_values = copy_result(output.layer_outputs, "the layers' output");
  if (call.want_calls && output.calls)
    outputs.calls = {output.calls, static_cast<size_t>(output.call_count)};
  return outputs;
}

void Model::change_token(TokenBatch& tokens, int64_t b, int64_t i, int attempt) const {
  int32_t& id = tokens.ids[b * tokens.length + i];
  id = vocabulary.generate_different_id(id, compute_hash(c.seed, Stream::kPoison, b, i, attempt));
}

}  // namespace attncheck
