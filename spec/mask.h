// The visibility of each key to each query, as specified in docs/spec.md.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "spec/array.h"

namespace attncheck {

inline constexpr double kHidden = -HUGE_VAL;

// The half-open range [begin, end).
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end > begin ? end - begin : 0; }
  bool contains(int64_t index) const { return index >= begin && index < end; }
};

// Returns a range of at most `max_size` indices in [0, size), centered on `center` if possible.
inline Span make_centered_span(int64_t center, int64_t size, int64_t max_size) {
  const int64_t begin =
      std::clamp<int64_t>(center - max_size / 2, 0, std::max<int64_t>(0, size - max_size));
  return {begin, std::min(size, begin + max_size)};
}

// The slots of one sequence that lie between its left and right pads.
struct SequenceExtent {
  Span queries;
  Span keys;
};

struct PositionRules {
  bool bottom_right = false;
  bool causal = false;
  int64_t prefix = 0;
  int64_t window_left = -1;
  int64_t window_right = -1;
  int64_t chunk = 0;
};

struct Mask {
  int64_t q_len = 0;
  int64_t kv_len = 0;
  std::vector<SequenceExtent> sequences;
  PositionRules rules;
  // Each of these is empty when its rule is absent.
  std::vector<uint8_t> holes;        // [batch * kv_len]
  std::vector<int32_t> q_document;   // [batch * q_len]
  std::vector<int32_t> kv_document;  // [batch * kv_len]
  Array dense;                       // additive bias, or kHidden; broadcasts

  // Returns the key index that query `i` of sequence `b` is aligned with. It may be negative.
  int64_t get_query_position(int64_t b, int64_t i) const;
  bool is_pad_key(int64_t b, int64_t j) const;

  // Returns the key range that padding and position rules allow for query `i`. All others are
  // hidden.
  Span get_key_range(int64_t b, int64_t i) const;
  // Returns whether every key in get_key_range() is visible and has no bias.
  bool is_banded() const { return holes.empty() && kv_document.empty() && dense.empty(); }

  // Writes, for each key in `keys`, kHidden or the dense bias (0 if there is none).
  void write_bias(int64_t b, int64_t h, int64_t i, Span keys, double* out) const;
  bool is_visible(int64_t b, int64_t h, int64_t i, int64_t j) const;
  int64_t count_visible(int64_t b, int64_t h, int64_t i) const;

  void drop_position_rules();
  void drop_documents();
  void drop_padding();
};

}  // namespace attncheck
