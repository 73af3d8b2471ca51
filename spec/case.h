// A test case: a small value type that determines every tensor.
#pragma once

#include <cstdint>

namespace attncheck {

// The first value of each enum is the default, and shrinking moves towards it.
enum class Dtype : uint8_t { kF32, kF64, kF16, kBf16 };
enum class Align : uint8_t { kTopLeft, kBottomRight };
enum class Dense : uint8_t { kNone, kRandom, kSparse, kRows, kBlocks, kLate, kMostly, kTree };
enum class Bias : uint8_t { kNone, kNormal, kLarge, kShifted };

// How the mask is passed to the backend: as flags and lengths, or as one of four tensor types.
enum class MaskEncoding : uint8_t { kFlags, kBool, kAdditive, kFill, kLowest };
// The rules that the mask tensor includes. The others are passed as flags and lengths.
enum class MaterializedRules : uint8_t { kAll, kPadding, kNone };

enum class Scores : uint8_t {
  kNormal,
  kFlat,
  kGentle,
  kPeaked,
  kDominant,
  kNeedle,
  kRising,
  kFalling,
  kLow,
  kHigh,
  kVeryLow,
  kVeryHigh
};
enum class Values : uint8_t { kNormal, kPositive, kLarge, kTiny };
enum class Poison : uint8_t { kModerate, kLarge };
// An axis along which some tensors repeat, so that stride 0 or shared pages can express them.
enum class Shared : uint8_t { kNone, kBatch, kHeads };
enum class Repeats : uint8_t { kKAndV, kQ, kK, kV };

// Which of Q, K and V need a gradient.
enum class Gradients : uint8_t { kQkv, kQ, kK, kV, kQk, kQv, kKv, kNone };
enum class OutputGradient : uint8_t {
  kDense,
  kSparse,    // one non-zero element in each row
  kRows,      // a few non-zero rows in each head
  kRepeated,  // the same values along one axis
  kConstant   // one value, as from out.sum()
};

// These three have the values of the constants in backend.h.
enum class Format : uint8_t { kNone, kE4m3, kE5m2, kInt8, kMxfp8, kQ8, kQ4 };
enum class Descale : uint8_t { kNone, kTensor, kHead, kToken };
enum class Rotary : uint8_t { kNone, kInterleaved, kHalf };

enum class DescaleValues : uint8_t { kPowersOfTwo, kAny };
enum class Codes : uint8_t {
  kWide,   // the largest codes are near the top of the format's range
  kSmall,  // large descales and small codes, which are often subnormal
  kAll     // V's codes are uniform over all finite code points
};
enum class Latent : uint8_t { kNone, kVInK, kQv };
enum class Sparse : uint8_t { kNone, kIndices, kBlocks, kTree };
enum class IndexOrder : uint8_t {
  kSorted,       // ascending, and then the invalid entries
  kShuffled,     // any order, with invalid entries anywhere
  kInvalidFirst  // the invalid entries, and then the others in any order
};

enum class Layout : uint8_t {
  kBhld,        // contiguous [batch, head, position, dim]
  kBlhd,        // contiguous, heads inside positions
  kLbhd,        // contiguous, positions outermost
  kPadded,      // a gap after each row
  kFused,       // one third of a [batch, position, 3, head, dim] buffer
  kExpanded,    // stride 0 along the batch or heads, where the values repeat
  kFar,         // offsets past 2^32 elements, over sparse memory
  kTransposed,  // [batch, head, dim, position]
  kStepped      // every second element
};

// Bits of Case::mask_shape. A set bit means that the mask has size 1 along that axis.
enum MaskAxis : uint8_t { kMaskKeys = 1, kMaskQueries = 2, kMaskHeads = 4, kMaskBatch = 8 };

// stored_fields.cc declares the metadata of each member, for code that iterates over fields.
struct Case {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t group = 1;
  int64_t q_len = 1;
  int64_t kv_len = 1;
  int64_t head_dim = 1;
  int64_t v_dim = 1;
  double scale = 1;

  Dtype dtype = Dtype::kF32;
  Dtype k_dtype = Dtype::kF32;
  Dtype v_dtype = Dtype::kF32;
  Dtype out_dtype = Dtype::kF32;
  Dtype mask_dtype = Dtype::kF32;

  bool causal = false;
  Align align = Align::kTopLeft;
  int64_t prefix = 0;
  int64_t window_left = -1;
  int64_t window_right = -1;
  int64_t chunk = 0;
  // One sequence has exactly this many pads, and the others at most as many.
  int64_t pad_right = 0;
  int64_t pad_left = 0;
  int64_t q_pad_right = 0;
  int64_t q_pad_left = 0;
  int64_t holes = 0;
  int64_t doc_len = 0;
  Dense dense = Dense::kNone;
  Bias bias = Bias::kNone;
  double softcap = 0;
  bool alibi = false;
  bool sinks = false;

  MaskEncoding spelling = MaskEncoding::kFlags;
  MaterializedRules fold = MaterializedRules::kAll;
  int64_t mask_shape = 0;
  int64_t mask_rank = 4;

  Scores scores = Scores::kNormal;
  Values values = Values::kNormal;
  Poison poison = Poison::kModerate;
  Shared shared = Shared::kNone;
  Repeats repeats = Repeats::kKAndV;
  bool symmetric = false;  // see symmetry.h

  Layout q_layout = Layout::kBhld;
  Layout k_layout = Layout::kBhld;
  Layout v_layout = Layout::kBhld;
  Layout out_layout = Layout::kBhld;
  Layout mask_layout = Layout::kBhld;
  bool unaligned = false;
  int64_t spare = 0;
  bool packed = false;
  int64_t page_size = 0;
  bool append = false;
  bool lse = false;
  bool weights = false;

  bool backward = false;
  Gradients grads = Gradients::kQkv;
  bool dmask = false;
  bool dsinks = false;
  bool dlse = false;
  OutputGradient dout = OutputGradient::kDense;
  Layout dout_layout = Layout::kBhld;
  double dropout = 0;

  // A quantized tensor's dtype field gives the type to which a kernel may convert it.
  Format k_format = Format::kNone;
  Format v_format = Format::kNone;
  Format q_format = Format::kNone;
  Descale descale = Descale::kNone;
  DescaleValues descale_values = DescaleValues::kPowersOfTwo;
  Codes codes = Codes::kWide;
  Latent latent = Latent::kNone;
  Sparse sparse = Sparse::kNone;
  IndexOrder index_order = IndexOrder::kSorted;
  bool large_indices = false;
  Rotary rotary = Rotary::kNone;
  bool cache_batch_idx = false;
  int64_t top_k = 0;
  int64_t q_block = 0;
  int64_t kv_block = 0;
  int64_t rotary_dim = 0;

  // The schedule of calls, for properties that decode through a cache.
  int64_t steps = 1;
  bool rollback = false;
  bool reorder = false;

  int64_t threads = 1;
  int64_t num_splits = 0;
  int64_t tuning = 0;
  int64_t variant = 0;
  int64_t seed = 0;

  int64_t kv_heads() const { return heads / group; }
  bool operator==(const Case&) const = default;
};

}  // namespace attncheck
