#include "spec/symmetry.h"

#include <algorithm>

#include "base/hash.h"
#include "spec/select.h"

namespace attncheck {
namespace {

// Copies of one head have equal scores, so a kernel that used another head's scores or log-sum-exp
// would pass with a single base head.
constexpr int64_t kBaseKeyHeadCount = 2;
// The number of distinct masks in a ragged batch.
constexpr int64_t kBaseSequenceCount = 4;
// The number of distinct query heads in a group. The gradients of K and V need the whole group, and
// with few queries the whole group costs the oracle little.
constexpr int64_t kBaseGroupSize = 4;
constexpr int64_t kMaxQueriesWithWholeGroup = 16;

enum Salt : uint8_t { kSequenceSalt, kKeyHeadSalt, kQueryHeadSalt, kSignSalt };

bool has_mask_per_sequence(const Case& c) {
  const bool has_dense_values = c.dense != Dense::kNone || c.bias != Bias::kNone;
  return has_key_pads(c) || has_query_pads(c) || c.doc_len > 0 ||
         (has_dense_values && !(c.mask_shape & kMaskBatch));
}

bool has_signed_columns(const TensorInfo& info) {
  return info.shape.axes[3] == TensorAxis::kHeadDim || info.shape.axes[3] == TensorAxis::kVDim;
}

// Returns the number of heads of the tensor `info` for each key head of `c`.
int64_t get_group_size(const Case& c, const TensorInfo& info) {
  return info.shape.axes[1] == TensorAxis::kHeads ? c.group : 1;
}

}  // namespace

Case make_base_case(const Case& c) {
  Case base = c;
  base.symmetric = false;
  const int64_t key_head_count = std::clamp<int64_t>(c.kv_heads(), 1, kBaseKeyHeadCount);
  if (!c.backward && c.q_len > kMaxQueriesWithWholeGroup)
    base.group = std::min(c.group, kBaseGroupSize);
  base.heads = key_head_count * base.group;
  base.batch = std::min(
      c.batch, has_mask_per_sequence(c) ? kBaseSequenceCount : kBaseKeyHeadCount / key_head_count);
  return base;
}

// The choice is pseudorandom, so that no constant offset of an index maps each copy to its like.
int64_t HeadSymmetry::choose_base_index(int64_t index, int64_t base_count, uint64_t salt) const {
  return index < base_count ? index
                            : static_cast<int64_t>(compute_hash(c_.seed, salt, index) % base_count);
}

HeadIndex HeadSymmetry::find_base_head(const TensorInfo& info, HeadIndex head) const {
  const int64_t group_size = get_group_size(c_, info);
  const int64_t base_group_size = get_group_size(base_, info);
  const int64_t key_head = head.h / group_size;
  // All sequences share the slopes and sinks, so with them the choice depends only on the head.
  const int64_t sequence = c_.alibi || c_.sinks || head.b < base_.batch ? 0 : head.b;
  const int64_t base_key_head =
      choose_base_index(sequence * c_.kv_heads() + key_head, base_.kv_heads(), kKeyHeadSalt);
  return {
      choose_base_index(head.b, base_.batch, kSequenceSalt),
      base_key_head * base_group_size + choose_base_index(head.h % group_size, base_group_size,
                                                          compute_hash(kQueryHeadSalt, key_head))};
}

HeadIndex HeadSymmetry::find_first_copy(const TensorInfo& info, HeadIndex base_head) const {
  const int64_t base_group_size = get_group_size(base_, info);
  return {base_head.b,
          base_head.h / base_group_size * get_group_size(c_, info) + base_head.h % base_group_size};
}

std::vector<double> HeadSymmetry::list_column_signs(const TensorInfo& info, HeadIndex head) const {
  const TensorAxis axis = info.shape.axes[3];
  const int64_t key_head = head.h / get_group_size(c_, info);
  std::vector<double> signs(get_axis_size(c_, axis), 1);
  if (!has_signed_columns(info) || (head.b < base_.batch && key_head < base_.kv_heads()))
    return signs;
  // Where V is the first columns of K, those columns have the same signs in both.
  const TensorAxis stream = c_.latent == Latent::kVInK ? TensorAxis::kHeadDim : axis;
  Rng rng(compute_hash(c_.seed, kSignSalt, stream, head.b, key_head));
  for (double& sign : signs) sign = rng.sample_choice({1, -1});
  return signs;
}

Mask HeadSymmetry::expand_mask(const Mask& base_mask) const {
  std::vector<int64_t> sequences(c_.batch);
  for (int64_t b = 0; b < c_.batch; ++b)
    sequences[b] = choose_base_index(b, base_.batch, kSequenceSalt);
  return slice_problem({.c = base_, .mask = base_mask}, sequences, {0, c_.q_len}, {0, c_.kv_len})
      .mask;
}

Array HeadSymmetry::expand_tensor(const TensorInfo& info, const Array& base_values) const {
  const Shape shape = get_logical_shape(c_, info);
  Array values(base_values.get_dtype(), shape);
  visit_element_type(values.get_dtype(), [&]<class Bits>(Bits) {
    constexpr Bits kSignBit = Bits{1} << (8 * sizeof(Bits) - 1);
    std::vector<Bits> sign_bits(shape[3]);
    for_each_row({shape[0], shape[1], 1}, [&](int64_t b, int64_t h, int64_t) {
      if (has_signed_columns(info)) {
        std::ranges::transform(list_column_signs(info, {b, h}), sign_bits.begin(),
                               [](double sign) { return sign < 0 ? kSignBit : Bits{0}; });
      }
      const HeadIndex source = find_base_head(info, {b, h});
      const auto* from = static_cast<const Bits*>(base_values.get_row(source.b, source.h, 0).data);
      auto* to = static_cast<Bits*>(values.get_row(b, h, 0).data);
      for (int64_t i = 0; i < shape[2]; ++i, from += shape[3], to += shape[3])
        std::transform(sign_bits.begin(), sign_bits.end(), from, to, std::bit_xor<Bits>());
    });
  });
  return values;
}

Problem HeadSymmetry::expand_problem(const Problem& base) const {
  Problem problem{.c = c_, .mask = expand_mask(base.mask)};
  for (const TensorInfo& info : kTensorTable) {
    if (info.source && !(base.*info.source).empty())
      problem.*info.source = expand_tensor(info, base.*info.source);
  }
  for (int64_t h = 0; h < c_.heads; ++h) {
    const int64_t base_head = find_base_head(get_tensor_info("q"), {0, h}).h;
    if (c_.alibi) problem.slopes.push_back(base.slopes[base_head]);
    if (c_.sinks) problem.sinks.push_back(base.sinks[base_head]);
  }
  return problem;
}

}  // namespace attncheck
