// The hooks that define a transformer's attention masks and token positions. Each faulty model
// overrides one of them.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "attncheck/model.h"
#include "attncheck/tensor.h"

namespace attncheck::models {

// The inputs of one layer stack in a forward call.
struct ForwardStep {
  const attncheck_tokens& tokens;  // Cached and new tokens.
  const attncheck_tokens& source;
  int64_t past;
  bool causal;

  int64_t get_batch_size() const { return tokens.ids.shape[2]; }
  int64_t get_length() const { return tokens.ids.shape[3]; }
};

inline bool is_real_token(const attncheck_tokens& tokens, int64_t b, int64_t slot) {
  return row(tokens.real, 0, 0, b)[slot] != 0;
}

// `query`, `key` and `slot` are indices from the start of the cache.
struct ModelPolicy {
  virtual ~ModelPolicy() = default;

  // Returns the number of non-pad tokens before `slot`.
  virtual int64_t get_position(const ForwardStep& step, int64_t b, int64_t slot) const {
    int64_t real_token_count = 0;
    for (int64_t j = 0; j < slot; ++j) real_token_count += is_real_token(step.tokens, b, j) ? 1 : 0;
    return real_token_count;
  }

  // A pad token attends to itself, so that no row is fully masked.
  virtual bool is_key_visible(const ForwardStep& step, int64_t b, int64_t query,
                              int64_t key) const {
    return key == query || (is_real_token(step.tokens, b, key) && (!step.causal || key < query));
  }

  virtual bool is_source_key_visible(const ForwardStep& step, int64_t b, int64_t key) const {
    return is_real_token(step.source, b, key);
  }

  virtual bool should_reorder_cache() const { return true; }

  // Modifies `embeddings`, of shape [batch, new tokens, width], before the first layer.
  virtual void preprocess_embeddings(const attncheck_tensor& /*embeddings*/) const {}
};

enum class Architecture : uint8_t { kAttention, kEncoder, kDecoder, kEncoderDecoder };

struct ModelSpec {
  const char* name;
  const char* description;
  Architecture architecture;
  std::shared_ptr<const ModelPolicy> policy;
};

std::vector<ModelSpec> list_faulty_specs();

}  // namespace attncheck::models
