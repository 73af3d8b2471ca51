#include "impl/models/transformer.h"

#include <ATen/Parallel.h>

#include <cmath>

#include "attncheck/torch.h"
#include "impl/models/layers.h"

namespace attncheck::models {
namespace {

constexpr int kLayerCount = 2;

// Embeddings with sinusoidal positions, and then layers.
class LayerStack {
 public:
  LayerStack(ParameterInitializer& initializer, const ModelSpec& spec, int32_t role)
      : spec_(spec), embeddings_(initializer.make_random_matrix(kVocabularySize, kWidth, 1)) {
    const bool has_cross_attention =
        spec.architecture == Architecture::kEncoderDecoder && role == ATTNCHECK_SELF;
    layers_.reserve(kLayerCount);
    for (int layer = 0; layer < kLayerCount; ++layer)
      layers_.emplace_back(initializer, role, has_cross_attention);
  }

  at::Tensor operator()(const ForwardStep& step, const at::Tensor& encoded, WeightLog& log) {
    if (step.past == 0) cache_.assign(kLayerCount, {});
    const ModelPolicy& policy = *spec_.policy;
    LayerContext context{make_additive_mask(step, step.get_length(),
                                            [&](int64_t b, int64_t query, int64_t key) {
                                              return policy.is_key_visible(step, b, query, key);
                                            }),
                         encoded};
    if (encoded.defined()) {
      context.cross_mask =
          make_additive_mask(step, encoded.size(1), [&](int64_t b, int64_t, int64_t key) {
            return policy.is_source_key_visible(step, b, key);
          });
    }
    at::Tensor x = embed_tokens(step);
    if (spec_.architecture == Architecture::kAttention)
      return layers_[0].apply_self_attention(x, context.mask, cache_[0], log);
    for (int layer = 0; layer < kLayerCount; ++layer)
      x = layers_[layer](x, context, cache_[layer], log);
    return apply_layer_norm(x);
  }

  void reorder_cache(const at::Tensor& order) {
    for (LayerCache& layer : cache_) {
      for (at::Tensor* cached : {&layer.self.k, &layer.self.v, &layer.source.k, &layer.source.v}) {
        if (cached->defined()) *cached = cached->index_select(0, order);
      }
    }
  }

 private:
  at::Tensor embed_tokens(const ForwardStep& step) const {
    const at::Tensor ids = as_torch(step.tokens.ids).slice(1, step.past);
    const at::Tensor x = embeddings_.index_select(0, ids.flatten()).view({ids.size(0), -1, kWidth});
    const attncheck_tensor view = make_tensor_view(x);
    for (int64_t b = 0; b < step.get_batch_size(); ++b) {
      for (int64_t slot = step.past; slot < step.get_length(); ++slot) {
        const Row token = row(view, 0, b, slot - step.past);
        const auto position = static_cast<double>(spec_.policy->get_position(step, b, slot));
        for (int64_t d = 0; d < kWidth; d += 2) {
          const double angle = position * std::pow(1e4, -static_cast<double>(d) / kWidth);
          token.set(d, token[d] + std::sin(angle));
          token.set(d + 1, token[d + 1] + std::cos(angle));
        }
      }
    }
    spec_.policy->preprocess_embeddings(view);
    return x;
  }

  template <class VisibilityPredicate>
  at::Tensor make_additive_mask(const ForwardStep& step, int64_t key_count,
                                VisibilityPredicate is_visible) const {
    const at::Tensor additive_mask =
        embeddings_.new_empty({step.get_batch_size(), 1, step.get_length() - step.past, key_count});
    const attncheck_tensor view = make_tensor_view(additive_mask);
    for (int64_t b = 0; b < step.get_batch_size(); ++b) {
      for (int64_t query = step.past; query < step.get_length(); ++query) {
        for (int64_t key = 0; key < key_count; ++key)
          row(view, b, 0, query - step.past).set(key, is_visible(b, query, key) ? 0 : -HUGE_VAL);
      }
    }
    return additive_mask;
  }

  const ModelSpec& spec_;
  at::Tensor embeddings_;
  std::vector<Layer> layers_;
  std::vector<LayerCache> cache_;
};

// Encoders output hidden states, and decoders output logits.
class Transformer {
 public:
  Transformer(const ModelSpec& spec, ParameterInitializer initializer)
      : spec_(spec),
        encoder_(initializer, spec, ATTNCHECK_ENCODER),
        stack_(initializer, spec, ATTNCHECK_SELF),
        head_(initializer, kWidth, kVocabularySize) {}

  void operator()(const attncheck_model_call& call, attncheck_model_output& output) {
    log_ = {.is_enabled = call.want_weights != 0};
    if (call.order && spec_.policy->should_reorder_cache()) {
      stack_.reorder_cache(
          at::from_blob(const_cast<int32_t*>(call.order), {call.tokens.ids.shape[2]}, at::kInt));
    }
    if (call.source.ids.data && call.past == 0) {
      encoded_ = encoder_({call.source, call.source, 0, false}, {}, log_);
      output.encoded = make_tensor_view(encoded_);
    }
    const bool is_decoder = spec_.architecture >= Architecture::kDecoder;
    out_ = stack_({call.tokens, call.source, call.past, is_decoder}, encoded_, log_);
    if (is_decoder) out_ = head_(out_);
    output.out = make_tensor_view(out_);
    output.weights = log_.views.data();
    output.weights_count = static_cast<int32_t>(log_.views.size());
  }

 private:
  const ModelSpec& spec_;
  LayerStack encoder_;  // Encodes call.source, if present.
  LayerStack stack_;
  Linear head_;
  at::Tensor encoded_, out_;
  WeightLog log_;
};

}  // namespace

ForwardFunction make_transformer(const ModelSpec& spec, const AttentionKernel& kernel) {
  at::set_num_threads(1);
  return Transformer(spec, ParameterInitializer(kernel));
}

}  // namespace attncheck::models
