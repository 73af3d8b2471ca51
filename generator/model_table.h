// The attention shapes of widely used language, vision and diffusion models.
#pragma once

#include <cstdint>

namespace attncheck {

struct ModelHeads {
  double weight;  // relative frequency in generated cases
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t v_dim = head_dim;

  constexpr int64_t get_group_size() const { return heads / kv_heads; }
};

// clang-format off
inline constexpr ModelHeads kModelTable[] = {
    // Vision, diffusion and encoder models.
    {1,   12,  12,  32},   // MiniLM
    {1,   8,   8,   40},   // Stable Diffusion 1.5, outer blocks
    {1,   8,   8,   160},  // Stable Diffusion 1.5, inner blocks
    {2,   1,   1,   512},  // Stable Diffusion's autoencoder
    {3,   16,  16,  64},   // BERT-large, ViT-L
    {1,   12,  12,  64},   // BERT-base, GPT-2
    {1,   16,  16,  72},   // SigLIP so400m, DiT-XL
    {1,   24,  24,  128},  // FLUX.1
    // Language models with a key head for each query head.
    {2,   32,  32,  80},   // Phi-2
    {2,   32,  32,  96},   // Phi-3 mini
    {1,   64,  64,  112},  // MPT-30B
    {2,   32,  32,  128},  // Llama 2 7B
    {2,   16,  16,  256},  // Gemma 7B
    // Grouped-query attention.
    {1,   9,   3,   64},   // SmolLM2 135M
    {1,   32,  8,   64},   // Llama 3.2 1B
    {1,   14,  2,   64},   // Qwen2.5 0.5B
    {1,   64,  8,   64},   // gpt-oss
    {1,   16,  8,   128},  // Qwen3 0.6B
    {1,   24,  8,   128},  // Llama 3.2 3B
    {3,   32,  8,   128},  // Llama 3 8B, Mistral 7B
    {1,   40,  8,   128},  // Qwen2.5 14B
    {1,   48,  8,   128},  // Mixtral 8x22B
    {1,   28,  4,   128},  // Qwen2.5 7B
    {2,   64,  8,   128},  // Llama 3 70B
    {1,   96,  8,   128},  // Mistral Large 2
    {1.5, 128, 8,   128},  // Llama 3.1 405B
    {1,   96,  8,   192},  // Nemotron-4 340B
    {2,   16,  8,   256},  // Gemma 2 9B
    // Multi-query attention.
    {0.5, 48,  1,   128},  // StarCoder
    {0.5, 71,  1,   64},   // Falcon 7B
    {1,   8,   1,   256},  // Gemma 2B
    // Latent attention.
    {2,   128, 128, 192, 128},  // DeepSeek-V3, with K and V decompressed
    {0.5, 128, 1,   576, 512},  // DeepSeek-V3, with the projections absorbed
    {2,   16,  1,   576, 512},  // DeepSeek-V2-Lite, likewise
};
// clang-format on

}  // namespace attncheck
