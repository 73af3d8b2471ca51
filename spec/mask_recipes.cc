#include <algorithm>
#include <bit>

#include "base/cancellation.h"
#include "base/hash.h"
#include "spec/dtype.h"
#include "spec/noise.h"
#include "spec/recipes.h"
#include "spec/sparse_recipes.h"
#include "spec/symmetry.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

enum Side : uint8_t { kLeft, kRight };

// Queries and keys with equal `max_pads` get equal pad counts, as in self-attention.
int64_t sample_pad_count(const Case& c, int64_t b, Side side, int64_t max_pads) {
  if (max_pads == 0 || b == c.batch - 1 - c.seed % c.batch) return max_pads;
  Rng rng(compute_hash(c.seed, Stream::kPads, side, c.batch - b));
  if (rng.sample_bernoulli(0.4)) return 0;
  return rng.sample_bernoulli(0.15) ? max_pads : rng.sample_integer(0, max_pads);
}

Span sample_unpadded_range(const Case& c, int64_t b, int64_t length, int64_t left, int64_t right) {
  const int64_t end = length - sample_pad_count(c, b, kRight, right);
  return {std::min(sample_pad_count(c, b, kLeft, left), end), end};
}

void add_holes(const Case& c, Mask& mask) {
  mask.holes.resize(c.batch * c.kv_len);
  for (int64_t b = 0; b < c.batch; ++b) {
    poll_cancellation();
    for (int64_t j = 0; j < c.kv_len; ++j) {
      mask.holes[b * c.kv_len + j] =
          static_cast<int64_t>(compute_hash(c.seed, Stream::kHoles, b, j) % 100) < c.holes;
    }
  }
}

// A query has the document id of the key at its position.
void add_documents(const Case& c, Mask& mask) {
  for (int64_t b = 0; b < c.batch; ++b) {
    poll_cancellation();
    int32_t document = 0;
    for (int64_t j = 0; j < c.kv_len; ++j) {
      document += compute_hash(c.seed, Stream::kDocuments, b, j) % c.doc_len == 0 ? 1 : 0;
      mask.kv_document.push_back(document);
    }
    for (int64_t i = 0; i < c.q_len; ++i) {
      const int64_t slot = std::clamp<int64_t>(mask.get_query_position(b, i), 0, c.kv_len - 1);
      mask.q_document.push_back(mask.kv_document[b * c.kv_len + slot]);
    }
  }
}

Mask make_structured_mask(const Case& c) {
  Mask mask{.q_len = c.q_len,
            .kv_len = c.kv_len,
            .rules = {c.align == Align::kBottomRight, c.causal, c.prefix, c.window_left,
                      c.window_right, c.chunk}};
  for (int64_t b = 0; b < c.batch; ++b) {
    mask.sequences.push_back({sample_unpadded_range(c, b, c.q_len, c.q_pad_left, c.q_pad_right),
                              sample_unpadded_range(c, b, c.kv_len, c.pad_left, c.pad_right)});
  }
  if (c.holes > 0) add_holes(c, mask);
  if (c.doc_len > 0) add_documents(c, mask);
  return mask;
}

// One row of the dense pattern.
class DenseRow {
 public:
  DenseRow(const Case& c, const Shape& shape, int64_t b, int64_t h, int64_t i)
      : kind_(c.dense),
        key_count_(shape[3]),
        query_(i),
        first_draft_(shape[3] - shape[2]),
        tree_hash_(compute_hash(c.seed, Stream::kDense, b)) {
    const uint64_t sizes = compute_hash(c.seed, Stream::kDense);
    const auto get_block_bits = [](uint64_t bits, uint64_t length) {
      const int max_bits = std::max(1, static_cast<int>(std::bit_width(length)) - 1);
      return std::max(0, max_bits - 1 - static_cast<int>(bits % 4));
    };
    key_block_bits_ = get_block_bits(sizes, shape[3]);
    if (kind_ == Dense::kBlocks) i >>= get_block_bits(sizes >> 8, shape[2]);
    row_hash_ = compute_hash(c.seed, Stream::kDense, b, h, i);
  }

  bool is_visible(int64_t j) const {
    const auto hash_index = [&](int64_t index) {
      return mix_bits(row_hash_ + (index + 1) * kGoldenGamma);
    };
    switch (kind_) {
      case Dense::kNone:
        return true;
      case Dense::kRandom:
        return hash_index(j) % 2 == 0;
      case Dense::kSparse:
        return hash_index(j) % 16 == 0;
      case Dense::kRows:
        return row_hash_ % 3 != 0 && hash_index(j) % 4 != 0;
      case Dense::kBlocks:
        return hash_index(j >> key_block_bits_) % 2 == 0;
      case Dense::kLate:
        return j >= key_count_ - 1 - static_cast<int64_t>(row_hash_ % (key_count_ / 4 + 1));
      case Dense::kMostly:
        return hash_index(j) % 64 != 0;
      case Dense::kTree:
        return j < first_draft_ || is_tree_ancestor(tree_hash_, j - first_draft_, query_);
    }
    return true;
  }

 private:
  Dense kind_;
  int64_t key_count_;
  int64_t query_;
  int64_t first_draft_;  // the key of the tree's root
  uint64_t tree_hash_;
  int key_block_bits_;
  uint64_t row_hash_;
};

Array make_dense_mask(const Case& c) {
  Array dense(get_dtype_info(c.mask_dtype).code, get_mask_tensor_shape(c));
  const double size = c.bias == Bias::kLarge ? 40 : 1;
  std::vector<double> bias_values(dense.get_shape()[3]);
  for_each_row(dense.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const DenseRow pattern(c, dense.get_shape(), b, h, i);
    const uint64_t row = compute_hash(c.seed, Stream::kBias, b, h, i);
    const double shift =
        c.bias == Bias::kShifted
            ? kMaxBiasShift * Rng(row).sample_choice({-1.0, -0.5, 0.5, -1.0 / 64, 1.0 / 64})
            : 0;
    for (int64_t j = 0; j < dense.get_shape()[3]; ++j) {
      const double bias =
          c.bias == Bias::kNone
              ? 0
              : shift + size * convert_bits_to_normal(mix_bits(row + j * kGoldenGamma));
      // A branch on random bits would be mispredicted half of the time.
      bias_values[j] = std::array{kHidden, bias}[pattern.is_visible(j)];
    }
    dense.get_row(b, h, i).store(bias_values.data());
  });
  return dense;
}

}  // namespace

Mask make_mask(const Case& c) {
  if (c.symmetric) return HeadSymmetry(c).expand_mask(make_mask(make_base_case(c)));
  Mask mask = make_structured_mask(c);
  if (c.dense != Dense::kNone || c.bias != Bias::kNone) mask.dense = make_dense_mask(c);
  if (c.sparse != Sparse::kNone) mask.dense = make_sparse_pattern(c, mask);
  return mask;
}

bool has_empty_row(const Case& c) {
  if (c.symmetric) return has_empty_row(make_base_case(c));
  if (has_query_pads(c)) return true;
  if (c.sparse != Sparse::kNone) return has_empty_sparse_row(c, make_structured_mask(c));
  Case distinct = c;
  const bool has_key_labels = c.holes > 0 || c.doc_len > 0;
  if (!has_key_pads(c) && !has_key_labels && c.dense == Dense::kNone) distinct.batch = 1;
  const Mask mask = make_structured_mask(distinct);
  // A query aligned with an unpadded key includes it in its range, so only the first or last query
  // can have an empty range.
  for (int64_t b = 0; b < distinct.batch; ++b) {
    if (mask.get_key_range(b, 0).size() == 0 || mask.get_key_range(b, c.q_len - 1).size() == 0)
      return true;
  }
  if (!has_key_labels && c.dense == Dense::kNone) return false;

  const Shape shape = get_mask_tensor_shape(c);
  const auto has_visible_key = [&](int64_t b, int64_t h, int64_t i) {
    const Span keys = mask.get_key_range(b, i);
    const DenseRow pattern(c, shape, b % shape[0], h, i % shape[2]);
    const auto is_visible = [&](int64_t j) {
      return pattern.is_visible(j % shape[3]) && mask.is_visible(b, h, i, j);
    };
    if (keys.size() == 0) return false;
    if (is_visible(std::clamp(mask.get_query_position(b, i), keys.begin, keys.end - 1)))
      return true;
    for (int64_t j = keys.end - 1; j >= keys.begin; --j) {
      if (is_visible(j)) return true;
    }
    return false;
  };
  for (int64_t b = 0; b < c.batch; ++b) {
    for (int64_t h = 0; h < (c.dense == Dense::kNone ? 1 : shape[1]); ++h) {
      for (int64_t i = 0; i < c.q_len; ++i) {
        if (i % 64 == 0) poll_cancellation();
        if (!has_visible_key(b, h, i)) return true;
      }
    }
  }
  return false;
}

}  // namespace attncheck
