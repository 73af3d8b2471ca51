// Converts a case to the arguments of a mask builder, and calls the builder.
#pragma once

#include <vector>

#include "harness/backend.h"
#include "properties/mask_builder/token_batch.h"

namespace attncheck {

// The type of attention that a case's mask applies to.
enum class MaskRole : uint8_t { kEncoder, kDecoder, kCross };
MaskRole get_mask_role(const Case& c);

struct ReturnedMask {
  Array values;
  int rank = 0;
};

struct BuilderResult {
  Case c;
  Mask mask;  // the expected mask
  TokenBatch keys;
  int64_t pad_id = 0;
  int64_t target_length = 0;
  int64_t source_length = 0;  // 0 if the builder takes no source
  std::vector<ReturnedMask> returned_masks;

  // In self-attention, returns whether the token of query `i` is a pad.
  bool is_pad_query(int64_t b, int64_t i) const;
  // Rows of pad queries are checked only if the case has query pads.
  bool is_checked_row(int64_t b, int64_t i) const;
};

// Throws Stop if the builder fails.
BuilderResult build_masks(const Case& c, Backend& backend);

}  // namespace attncheck
