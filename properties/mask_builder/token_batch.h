// Generates token ids from a seed, for mask builders and models.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "attncheck/model.h"
#include "spec/array.h"
#include "spec/mask.h"

namespace attncheck {

struct Vocabulary {
  int64_t size;
  int64_t pad_id;

  // Maps the random `bits` to an id other than pad_id.
  int32_t generate_real_id(uint64_t bits) const;
  // Maps the random `bits` to an id other than `id` and pad_id.
  int32_t generate_different_id(int32_t id, uint64_t bits) const;
};

struct TokenBatch {
  int64_t batch_size = 0;
  int64_t length = 0;
  std::vector<int32_t> ids;         // [batch_size * length]
  std::vector<uint8_t> real_flags;  // [batch_size * length]; 0 for a pad

  int32_t get_id(int64_t b, int64_t i) const { return ids[b * length + i]; }
  bool is_real(int64_t b, int64_t i) const { return real_flags[b * length + i] != 0; }
  // Returns the range from the first to the last real token of sequence `b`.
  Span get_real_span(int64_t b) const;
  // Returns a copy of the range `slots` of each sequence in `sequences`.
  TokenBatch select_tokens(const std::vector<int32_t>& sequences, Span slots) const;
  TokenBatch select_tokens(Span slots) const;
  // Returns views of `ids` and `real_flags`, or null tensors if there are no tokens.
  attncheck_tokens make_view();
};

// Each id is a hash of `seed` and its indices, so shrinking preserves the remaining ids. Changing
// the generated ids would break the replay of existing tokens.
TokenBatch make_tokens(int64_t batch_size, int64_t length, const Vocabulary& vocabulary,
                       uint64_t seed, const std::function<bool(int64_t b, int64_t i)>& is_pad);

// Copies `tensor`. Throws Stop, with `description` in the message, if the tensor is invalid.
Array copy_result(const attncheck_tensor& tensor, const char* description);

}  // namespace attncheck
