#include "properties/mask_builder/token_batch.h"

#include <algorithm>
#include <numeric>

#include "base/hash.h"
#include "base/strings.h"
#include "harness/verdict.h"

namespace attncheck {

int32_t Vocabulary::generate_real_id(uint64_t bits) const {
  return static_cast<int32_t>((pad_id + 1 + bits % (size - 1)) % size);
}

int32_t Vocabulary::generate_different_id(int32_t id, uint64_t bits) const {
  return generate_real_id(bits) != id ? generate_real_id(bits)
                                      : generate_real_id(bits % (size - 1) + 1);
}

Span TokenBatch::get_real_span(int64_t b) const {
  Span span{0, length};
  while (span.end > 0 && !is_real(b, span.end - 1)) --span.end;
  while (span.begin < span.end && !is_real(b, span.begin)) ++span.begin;
  return span;
}

TokenBatch TokenBatch::select_tokens(const std::vector<int32_t>& sequences, Span slots) const {
  TokenBatch selection{std::ssize(sequences), slots.size()};
  for (const int32_t b : sequences) {
    for (int64_t i = slots.begin; i < slots.end; ++i) {
      selection.ids.push_back(get_id(b, i));
      selection.real_flags.push_back(is_real(b, i));
    }
  }
  return selection;
}

TokenBatch TokenBatch::select_tokens(Span slots) const {
  std::vector<int32_t> all_sequences(batch_size);
  std::iota(all_sequences.begin(), all_sequences.end(), 0);
  return select_tokens(all_sequences, slots);
}

attncheck_tokens TokenBatch::make_view() {
  if (ids.empty()) return {};
  const auto make_matrix = [&](void* data, uint32_t dtype) {
    return attncheck_tensor{data,
                            dtype,
                            2,
                            {1, 1, batch_size, length},
                            {0, 0, length, 1},
                            data,
                            ids.size() * element_bytes(dtype)};
  };
  return {make_matrix(ids.data(), ATTNCHECK_I32), make_matrix(real_flags.data(), ATTNCHECK_BOOL)};
}

TokenBatch make_tokens(int64_t batch_size, int64_t length, const Vocabulary& vocabulary,
                       uint64_t seed, const std::function<bool(int64_t, int64_t)>& is_pad) {
  TokenBatch tokens{batch_size, length};
  for (int64_t b = 0; b < batch_size; ++b) {
    for (int64_t i = 0; i < length; ++i) {
      tokens.real_flags.push_back(!is_pad(b, i));
      tokens.ids.push_back(tokens.real_flags.back() != 0
                               ? vocabulary.generate_real_id(compute_hash(seed, b, i))
                               : static_cast<int32_t>(vocabulary.pad_id));
    }
  }
  return tokens;
}

Array copy_result(const attncheck_tensor& tensor, const char* description) {
  if (!tensor.data || std::ranges::min(tensor.shape) < 1 || tensor.rank < 0 || tensor.rank > 4)
    fail_property(FailureType::kShape, format_string("{} is missing or empty", description));
  if (!find_dtype_info(tensor.dtype))
    fail_property(FailureType::kShape,
                  format_string("{} has the unknown dtype {:#x}", description, tensor.dtype));
  Array copy(tensor.dtype, std::to_array(tensor.shape));
  for_each_row(copy.get_shape(), [&](int64_t a, int64_t b, int64_t c) {
    const Row source_row = row(tensor, a, b, c);
    const int64_t bytes = element_bytes(source_row.dtype);
    for (int64_t i = 0; source_row.stride == 0 && i < source_row.size; ++i)
      std::memcpy(static_cast<char*>(copy.get_row(a, b, c).data) + i * bytes, source_row.data,
                  bytes);
    if (source_row.stride != 0) copy_row(source_row, copy.get_row(a, b, c));
  });
  return copy;
}

}  // namespace attncheck
