#include "properties/mask_builder/builder_call.h"

#include "base/strings.h"
#include "spec/dtype.h"
#include "spec/recipes.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// The vocabulary is small, so that ids 0 and 1 often occur as real tokens.
Vocabulary make_vocabulary(const Case& c, const Backend& backend) {
  constexpr int64_t kVocabularySize = 10;
  constexpr int64_t kPadIds[] = {0, 1, kVocabularySize - 1};
  const int64_t pad_id = has_word(backend.capabilities.description.takes, "pad_id")
                             ? kPadIds[c.seed % 3]
                             : backend.get_descriptor().mask_builder->pad_id;
  return {std::max(kVocabularySize, pad_id + 1), pad_id};
}

}  // namespace

MaskRole get_mask_role(const Case& c) {
  if (has_position_rule(c)) return MaskRole::kDecoder;
  return c.q_len == c.kv_len ? MaskRole::kEncoder : MaskRole::kCross;
}

bool BuilderResult::is_pad_query(int64_t b, int64_t i) const {
  return get_mask_role(c) == MaskRole::kCross ? !mask.sequences[b].queries.contains(i)
                                              : mask.is_pad_key(b, i + c.kv_len - c.q_len);
}

bool BuilderResult::is_checked_row(int64_t b, int64_t i) const {
  return has_query_pads(c) || !is_pad_query(b, i);
}

BuilderResult build_masks(const Case& c, Backend& backend) {
  const Vocabulary vocabulary = make_vocabulary(c, backend);
  BuilderResult builder_result{.c = c, .mask = make_mask(c), .pad_id = vocabulary.pad_id};
  builder_result.keys =
      make_tokens(c.batch, c.kv_len, vocabulary, c.seed,
                  [&](int64_t b, int64_t j) { return builder_result.mask.is_pad_key(b, j); });
  const MaskRole role = get_mask_role(c);
  const int64_t past = role == MaskRole::kDecoder ? c.kv_len - c.q_len : 0;
  TokenBatch target = builder_result.keys;
  TokenBatch source;
  if (has_word(backend.capabilities.description.takes, "source")) {
    // The sequence that supplies no keys has a different length and pads, to detect swapped
    // arguments.
    const int64_t length = role == MaskRole::kCross ? c.q_len : c.kv_len + 2;
    source = make_tokens(c.batch, length, vocabulary, c.seed + 1, [&](int64_t b, int64_t i) {
      return role == MaskRole::kCross ? builder_result.is_pad_query(b, i) : i >= length - b % 3;
    });
    if (role != MaskRole::kDecoder) std::swap(source, target);
  }
  TokenBatch new_tokens = target.select_tokens({past, target.length});
  builder_result.target_length = target.length;
  builder_result.source_length = source.length;

  const attncheck_mask_call call{.size = sizeof call,
                                 .dtype = get_dtype_info(c.dtype).code,
                                 .tokens = new_tokens.make_view(),
                                 .source = source.make_view(),
                                 .keys = target.make_view().real,
                                 .pad_id = vocabulary.pad_id,
                                 .past = past,
                                 .window = c.window_left,
                                 .prefix = c.prefix};
  attncheck_masks result{.size = sizeof result};
  const attncheck_backend& descriptor = backend.get_descriptor();
  backend.run_request([&](attncheck_reply& reply) {
    return descriptor.mask_builder->build(descriptor.context, &call, &result, &reply);
  });
  if (result.count < 1 || result.count > ATTNCHECK_MOST_MASKS)
    fail_property(FailureType::kShape, format_string("the builder returns {} masks", result.count));
  for (int index = 0; index < result.count; ++index)
    builder_result.returned_masks.push_back(
        {copy_result(result.masks[index], "the mask"), result.masks[index].rank});
  return builder_result;
}

}  // namespace attncheck
