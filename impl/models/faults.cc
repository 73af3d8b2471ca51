// Models with one common bug each.
#include "base/hash.h"
#include "impl/models/model_policy.h"

namespace attncheck::models {
namespace {

struct IgnoresCacheOffset : ModelPolicy {
  int64_t get_position(const ForwardStep& step, int64_t b, int64_t slot) const override {
    return ModelPolicy::get_position(step, b, slot) - ModelPolicy::get_position(step, b, step.past);
  }
};

struct CountsPads : ModelPolicy {
  int64_t get_position(const ForwardStep&, int64_t, int64_t slot) const override { return slot; }
};

struct NextTokenVisible : ModelPolicy {
  bool is_key_visible(const ForwardStep& step, int64_t b, int64_t query,
                      int64_t key) const override {
    return ModelPolicy::is_key_visible(step, b, query, key) ||
           (key == query + 1 && is_real_token(step.tokens, b, key));
  }
};

// A single-token step needs no mask, so only multi-token chunks are affected.
struct MasksFromTopLeft : ModelPolicy {
  bool is_key_visible(const ForwardStep& step, int64_t b, int64_t query,
                      int64_t key) const override {
    const bool is_single_token = step.get_length() - step.past == 1;
    return ModelPolicy::is_key_visible(step, b, is_single_token ? query : query - step.past, key);
  }
};

struct DiagonalMask : ModelPolicy {
  bool is_key_visible(const ForwardStep&, int64_t, int64_t query, int64_t key) const override {
    return key == query;
  }
};

struct EncoderPadsVisible : ModelPolicy {
  bool is_key_visible(const ForwardStep& step, int64_t b, int64_t query,
                      int64_t key) const override {
    return !step.causal || ModelPolicy::is_key_visible(step, b, query, key);
  }
};

struct AlwaysCausal : ModelPolicy {
  bool is_key_visible(const ForwardStep& step, int64_t b, int64_t query,
                      int64_t key) const override {
    return key <= query && ModelPolicy::is_key_visible(step, b, query, key);
  }
};

// Applies the target's padding mask to the source whenever their lengths are equal.
struct MasksSourceByTarget : ModelPolicy {
  bool is_source_key_visible(const ForwardStep& step, int64_t b, int64_t key) const override {
    const bool shapes_match = step.get_length() == step.source.ids.shape[3] && step.past == 0;
    return is_real_token(shapes_match ? step.tokens : step.source, b, key);
  }
};

struct SourceHidden : ModelPolicy {
  bool is_source_key_visible(const ForwardStep&, int64_t, int64_t) const override { return false; }
};

struct KeepsCacheOrder : ModelPolicy {
  bool should_reorder_cache() const override { return false; }
};

struct DropoutEnabled : ModelPolicy {
  void preprocess_embeddings(const attncheck_tensor& x) const override {
    for (int64_t b = 0; b < x.shape[1]; ++b) {
      for (int64_t i = 0; i < x.shape[2]; ++i) {
        const Row token = row(x, 0, b, i);
        for (int64_t d = 0; d < token.size; ++d)
          token.set(d, rng.sample_bernoulli(0.5) ? 0 : 2 * token[d]);
      }
    }
  }
  mutable Rng rng{0};
};

struct CentresOverBatch : ModelPolicy {
  void preprocess_embeddings(const attncheck_tensor& x) const override {
    for (int64_t i = 0; i < x.shape[2]; ++i) {
      double sum = 0;
      for (int64_t b = 0; b < x.shape[1]; ++b) sum += row(x, 0, b, i)[0];
      for (int64_t b = 0; b < x.shape[1]; ++b)
        row(x, 0, b, i).set(0, row(x, 0, b, i)[0] - sum / x.shape[1]);
    }
  }
};

template <class Fault>
ModelSpec make_faulty_spec(const char* name, Architecture architecture, const char* description) {
  return {name, description, architecture, std::make_shared<Fault>()};
}

}  // namespace

std::vector<ModelSpec> list_faulty_specs() {
  using enum Architecture;
  // clang-format off
  return {
      make_faulty_spec<IgnoresCacheOffset>("forgotten-offset", kDecoder, "faulty: a cached step counts positions from 0"),
      make_faulty_spec<KeepsCacheOrder>("cache-not-reordered", kDecoder, "faulty: the cache is unchanged when beams are reordered"),
      make_faulty_spec<MasksFromTopLeft>("chunk-ignores-past", kDecoder, "faulty: the causal mask of a chunk starts at the first key"),
      make_faulty_spec<NextTokenVisible>("sees-next-token", kDecoder, "faulty: the causal mask is off by one"),
      make_faulty_spec<DiagonalMask>("sees-only-itself", kDecoder, "faulty: the mask is the diagonal"),
      make_faulty_spec<CountsPads>("positions-count-pads", kDecoder, "faulty: left pads shift the positions"),
      make_faulty_spec<DropoutEnabled>("dropout-left-on", kDecoder, "faulty: it is still in training mode"),
      make_faulty_spec<EncoderPadsVisible>("unmasked-pads", kEncoder, "faulty: the encoder has no padding mask"),
      make_faulty_spec<AlwaysCausal>("causal-encoder", kEncoder, "faulty: the encoder has a causal mask"),
      make_faulty_spec<CentresOverBatch>("norm-over-batch", kEncoder, "faulty: a mean is taken along the batch"),
      make_faulty_spec<MasksSourceByTarget>("cross-mask-from-target", kEncoderDecoder, "faulty: the target's pads mask the source"),
      make_faulty_spec<SourceHidden>("source-hidden", kEncoderDecoder, "faulty: the cross-attention mask hides everything"),
  };
  // clang-format on
}

}  // namespace attncheck::models
