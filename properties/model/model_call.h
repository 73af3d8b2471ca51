// Wraps the model under test: it takes tokens and returns one vector per position.
#pragma once

#include <span>
#include <vector>

#include "harness/backend.h"
#include "properties/mask_builder/token_batch.h"

namespace attncheck {

struct ModelInputs {
  TokenBatch tokens;  // the tokens whose outputs are checked
  TokenBatch source;  // empty unless `tokens` attend to a source

  ModelInputs select_sequences(const std::vector<int32_t>& sequences) const;
  // Returns sequence `b` without its pads.
  ModelInputs extract_unpadded_sequence(int64_t b) const;
};

struct AttentionWeights {
  int32_t role;
  Array weights;
};

struct ModelOutputs {
  Array values;  // [1, batch, positions, width]
  // The positions that have outputs: only the last for a decoder that returns no others. If an
  // encoder returns one vector for the whole sequence, that vector is used for every position.
  Span positions;
  std::vector<AttentionWeights> weights;
  Array layer_values;  // [layers, batch, positions, width], if the layers were isolated
  std::span<const attncheck_attention_call> calls;  // valid until the model's next call

  Row get_row(int64_t b, int64_t i) const { return values.get_row(0, b, i - positions.begin); }
};

struct CacheState {
  int64_t past = 0;
  std::vector<int32_t> order;  // empty unless the batch is reordered first
};

// Selects a flag of attncheck_model_call.
enum class ForwardMode : uint8_t { kPlain, kEager, kRecordCalls, kIsolateLayers };

// For an encoder-decoder, a non-causal case runs the encoder: the tokens are passed as the source,
// and the encoder's outputs are returned.
class Model {
 public:
  Model(const Case& c, Backend& backend);

  const Case& c;
  Backend& backend;
  const Vocabulary vocabulary;
  const ModelInputs inputs;  // generated from `c`

  bool has_feature(const char* feature) const;
  // Throws Stop if the model fails.
  ModelOutputs run_forward(ModelInputs call_inputs, const CacheState* cache = nullptr,
                           ForwardMode mode = ForwardMode::kPlain);
  // Assigns a different id to token `i` of sequence `b`. `tokens.real_flags` is unchanged.
  void change_token(TokenBatch& tokens, int64_t b, int64_t i, int attempt = 0) const;
};

}  // namespace attncheck
