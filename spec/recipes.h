// Generates a Case's values. Each element is hashed from its coordinates, so values do not depend
// on layout, and shrinking a length keeps the others.
//
// Token replay requires bit-identical results from these functions. Golden hashes test this.
#pragma once

#include "spec/problem.h"

namespace attncheck {

Problem make_problem(const Case& c);
Mask make_mask(const Case& c);

// Fills `dout` and `dlse`. `value_magnitude` is the typical magnitude of an element of V.
void add_output_gradients(Problem& problem, double value_magnitude);

// Returns whether some query has no visible key. Faster than make_mask().
bool has_empty_row(const Case& c);

// The maximum per-row offset of the bias with bias=shifted. The offset changes no weight.
inline constexpr double kMaxBiasShift = 2e4;

// An upper limit on the magnitude of any score, scaled or not, bias included.
double get_score_bound(const Case& c);

// Independent streams of hashes.
enum class Stream : uint8_t {
  kQ,
  kK,
  kV,
  kPads,
  kHoles,
  kDocuments,
  kDense,
  kBias,
  kHeads,
  kNeedle,
  kPoison,
  kLayout,
  kPages,
  kProperty,
  kOutputGradient,
  kDropout,
  kQv,
  kDescale,
  kSparse,
  kRotary
};

inline Repeats get_repeated_tensor(Stream stream) {
  if (stream == Stream::kV) return Repeats::kV;
  return stream == Stream::kK ? Repeats::kK : Repeats::kQ;
}

// Returns the seed of head `h` of sequence `b` in Q, K or V. Repeated heads have equal seeds.
uint64_t hash_head(const Case& c, Stream stream, Repeats tensor, int64_t b, int64_t h);

// Generates finite values for elements that must not affect the output. With poison=large they are
// as large as possible with every dot product well below the score type's maximum and any finite
// fill.
class Poisoner {
 public:
  explicit Poisoner(const Case& c);

  // Overwrites row [b, h, i] of the problem's q, k or v.
  void poison_row(Stream stream, const Array& array, int64_t b, int64_t h, int64_t i) const;
  // Likewise for a tensor that may be quantized. Stream::kQ covers qv too.
  void poison_row(Stream stream, const Problem& problem, int64_t b, int64_t h, int64_t i) const;

 private:
  double get_magnitude(Stream stream) const;

  Case c_;
  double q_magnitude_;
  double k_magnitude_;
  double v_magnitude_;
};

}  // namespace attncheck
