// Small reference models on LibTorch.
#pragma once

#include <functional>

#include "impl/models/kernel.h"
#include "impl/models/model_policy.h"

namespace attncheck::models {

inline constexpr int64_t kVocabularySize = 32;

// The output is valid until the next call.
using ForwardFunction = std::function<void(const attncheck_model_call&, attncheck_model_output&)>;

// `spec` and `kernel` must outlive the returned function.
ForwardFunction make_transformer(const ModelSpec& spec, const AttentionKernel& kernel);

}  // namespace attncheck::models
