// Infers the axes and polarity of a builder's tensors. A small case is ambiguous, so inference uses
// a probe: a case with the same mask rules whose sizes are all distinct.
#pragma once

#include <string>
#include <vector>

#include "properties/mask_builder/builder_call.h"

namespace attncheck {

// The axis order and polarity of one returned tensor.
struct MaskFormat {
  size_t index = 0;  // in BuilderResult::returned_masks
  Polarity polarity = Polarity::kVisible;
  bool is_batch_first = false;          // for tensors of rank 2 or 3
  bool has_batch_on_head_axis = false;  // the head axis had the probe's batch size
};

// A builder's mask for one case. If it consists of several tensors, they are combined with AND.
class DecodedMask {
 public:
  // Calls the builder, and sets backend.path to the inferred format. Throws Stop if a tensor does
  // not broadcast to the scores, or if its polarity differs from the declared one.
  DecodedMask(const Case& c, Backend& backend);

  const BuilderResult& get_builder_result() const { return builder_result_; }
  const std::vector<MaskFormat>& get_formats() const { return formats_; }
  int64_t get_head_count() const { return head_count_; }
  bool is_visible(int64_t b, int64_t h, int64_t i, int64_t j) const;
  // Returns the element of one returned tensor at `index`, which is [batch, head, query, key].
  double get_value(const MaskFormat& mask_format, const Shape& index) const;

  // Calls visit_cell(b, h, i, j) for every cell.
  template <class Visitor>
  void for_each_cell(Visitor&& visit_cell) const {
    for_each_row({builder_result_.c.batch, head_count_, builder_result_.c.q_len},
                 [&](int64_t b, int64_t h, int64_t i) {
                   for (int64_t j = 0; j < builder_result_.c.kv_len; ++j) visit_cell(b, h, i, j);
                 });
  }

 private:
  BuilderResult builder_result_;
  std::vector<MaskFormat> formats_;
  int64_t head_count_ = 1;
};

// Returns whether `value` in an additive mask is intended to hide a key, even if it is too weak. A
// constant 1 on the visible keys does not change the weights.
inline bool is_fill(double value) { return value < 0 || value > 1; }

}  // namespace attncheck
