#include "oracles/user_serving_inputs.h"

#include <algorithm>
#include <cmath>

#include "attncheck/kernel.h"
#include "base/strings.h"
#include "oracles/user_tensors.h"
#include "spec/encoded_inputs.h"
#include "spec/format.h"

namespace attncheck {
namespace {

void require_shape(const char* name, const attncheck_tensor& tensor, const Shape& expected) {
  if (!tensor.data || std::ranges::equal(tensor.shape, expected)) return;
  throw InputError(format_string("{} has shape [{}, {}, {}, {}]; expected [{}, {}, {}, {}]", name,
                                 tensor.shape[0], tensor.shape[1], tensor.shape[2], tensor.shape[3],
                                 expected[0], expected[1], expected[2], expected[3]));
}

void require_argument(bool condition, const char* message) {
  if (!condition) throw InputError(message);
}

bool is_descale_per_slot(const attncheck_call& call, int32_t format) {
  return is_block_format(static_cast<Format>(format)) || call.descale == ATTNCHECK_DESCALE_TOKEN;
}

void require_valid_descale(const attncheck_call& call, const char* name,
                           const attncheck_tensor& descale, int32_t format, int64_t dim) {
  if (!descale.data) return;
  const auto& k_shape = call.k.shape;
  Shape expected = {call.batch, k_shape[1], 1, 1};
  if (is_block_format(static_cast<Format>(format))) {
    require_argument(dim % ATTNCHECK_BLOCK_COLUMNS == 0,
                     "a block format needs rows of whole blocks of 32");
    expected = {k_shape[0], k_shape[1], k_shape[2], dim / ATTNCHECK_BLOCK_COLUMNS};
  } else if (call.descale == ATTNCHECK_DESCALE_TOKEN) {
    expected = {k_shape[0], k_shape[1], k_shape[2], 1};
  } else if (call.descale == ATTNCHECK_DESCALE_TENSOR) {
    expected = {1, 1, 1, 1};
  }
  require_shape(name, descale, expected);
}

void require_valid_new_rows(const attncheck_call& call) {
  require_argument(!call.k_new.data == !call.v_new.data, "k_new and v_new must be passed together");
  require_argument(
      !call.rotary || (call.k_new.data && call.rotary_cos.data && call.rotary_sin.data),
      "a rotary embedding needs rotary_cos, rotary_sin, k_new and v_new");
  if (!call.k_new.data) return;
  require_argument(!call.q_offsets, "a packed call takes no k_new");
  require_argument(call.k_new.dtype == call.k.dtype && call.v_new.dtype == call.v.dtype,
                   "k_new and v_new must have the dtypes of k and v");
  require_argument(!call.rotary || !call.k_format, "a rotary embedding excludes a quantized k");
  const int64_t q_len = call.q.shape[2], pair_count = call.rotary_cos.shape[3];
  require_shape("k_new", call.k_new, {call.batch, call.k.shape[1], q_len, call.k.shape[3]});
  require_shape("v_new", call.v_new, {call.batch, call.k.shape[1], q_len, call.v.shape[3]});
  require_shape("rotary_cos", call.rotary_cos, {1, 1, call.rotary_cos.shape[2], pair_count});
  require_shape("rotary_sin", call.rotary_sin, {1, 1, call.rotary_cos.shape[2], pair_count});
  require_argument(2 * pair_count <= call.k.shape[3],
                   "rotary_cos has more than head_dim / 2 columns");
  for (int64_t b = 0; b < call.batch; ++b) {
    const int64_t kv_end = Sequence(call, b).kv_end;
    require_argument(kv_end >= q_len, "kv_end must include the rows of k_new");
    require_argument(!call.rotary || kv_end <= call.rotary_cos.shape[2],
                     "rotary_cos has fewer rows than kv_end");
  }
}

// Returns whether query `i` may see each of the keys in `visible`, which start as false.
void mark_pattern_row(const attncheck_call& call, const Mask& mask, int64_t b, int64_t h, int64_t i,
                      std::vector<bool>& visible) {
  const Sequence s(call, b);
  if (call.indices.data) {
    const Row list = s.query_row(call.indices, h / (call.q.shape[1] / call.k.shape[1]), i);
    for (int64_t n = 0; n < list.size; ++n) {
      const auto j = static_cast<int64_t>(list[n]);
      if (j < 0 || j >= mask.kv_len) continue;
      require_argument(!visible[j], "indices lists a key twice for one query");
      visible[j] = true;
    }
    return;
  }
  const int64_t first_draft = s.kv_end - s.q_end;
  for (int64_t j = 0; j < s.kv_end; ++j) {
    visible[j] = call.block_mask.data
                     ? row(call.block_mask, b, h, i / call.q_block)[j / call.kv_block] != 0
                     : j < first_draft || row(call.tree_mask, b, 0, i)[j - first_draft] != 0;
  }
}

Array copy_descales(const attncheck_call& call, const Problem& problem,
                    const attncheck_tensor& descale, int32_t format) {
  if (!descale.data) return {};
  if (!is_descale_per_slot(call, format)) return copy_to_array(descale, ATTNCHECK_F64);
  const Case& c = problem.c;
  Array values(ATTNCHECK_F64, {c.batch, c.kv_heads(), c.kv_len, descale.shape[3]});
  for_each_row(values.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    if (problem.mask.sequences[b].keys.contains(j))
      Sequence(call, b).key_row(descale, h, j).load(get_row_data(values, b, h, j));
  });
  return values;
}

bool has_only_powers_of_two(const Array& descales) {
  bool result = true;
  for_each_row(descales.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    const Row values = descales.get_row(b, h, j);
    int exponent = 0;
    for (int64_t d = 0; d < values.size; ++d)
      result &= values[d] == 0 || std::abs(std::frexp(values[d], &exponent)) == 0.5;
  });
  return result;
}

void append_new_rows(const attncheck_call& call, const Problem& problem) {
  const Case& c = problem.c;
  for_each_row({c.batch, c.kv_heads(), c.q_len}, [&](int64_t b, int64_t h, int64_t i) {
    const int64_t j = problem.mask.sequences[b].keys.end - c.q_len + i;
    copy_row(row(call.k_new, b, h, i), problem.k.get_row(b, h, j));
    copy_row(row(call.v_new, b, h, i), problem.v.get_row(b, h, j));
  });
}

// decode_inputs() reads a row of the tables for every slot, even for a pad.
Array copy_rotary_table(const attncheck_tensor& table, int64_t kv_len) {
  Array values(ATTNCHECK_F64, {1, 1, std::max(kv_len, table.shape[2]), table.shape[3]});
  for (int64_t j = 0; j < table.shape[2]; ++j)
    row(table, 0, 0, j).load(get_row_data(values, 0, 0, j));
  return values;
}

}  // namespace

void require_valid_serving_inputs(const attncheck_call& call) {
  const auto& q_shape = call.q.shape;
  require_valid_descale(call, "q_descale", call.q_descale, call.q_format, q_shape[3]);
  require_valid_descale(call, "k_descale", call.k_descale, call.k_format, call.k.shape[3]);
  require_valid_descale(call, "v_descale", call.v_descale, call.v_format, call.v.shape[3]);
  require_argument(!call.q_descale.data || !is_descale_per_slot(call, call.q_format),
                   "q_descale is for the tensor, or for each sequence and key head");
  require_shape("qv", call.qv, {q_shape[0], q_shape[1], q_shape[2], call.v.shape[3]});
  require_argument(!call.qv.data || call.qv.dtype == call.q.dtype, "qv must have the dtype of q");
  require_valid_new_rows(call);
  const bool is_encoded =
      call.q_format || call.k_format || call.v_format || call.qv.data || call.k_new.data;
  require_argument(!call.dout.data || !(is_encoded || call.cache_batch_idx),
                   "quantized inputs, qv, k_new and cache_batch_idx have no backward pass");

  require_argument(
      std::ranges::count(std::array{call.indices.data, call.block_mask.data, call.tree_mask.data},
                         nullptr) >= 2,
      "indices, block_mask and tree_mask exclude each other");
  require_shape("indices", call.indices,
                {q_shape[0], call.k.shape[1], q_shape[2], call.indices.shape[3]});
  int64_t q_len = 0, kv_len = 0;
  for (int64_t b = 0; b < call.batch; ++b) {
    const Sequence s(call, b);
    q_len = std::max(q_len, s.q_len);
    kv_len = std::max(kv_len, s.kv_end);
    require_argument(!call.cache_batch_idx || (call.cache_batch_idx[b] >= 0 &&
                                               call.cache_batch_idx[b] < call.k.shape[0]),
                     "cache_batch_idx has an index outside the first axis of k");
  }
  require_shape("tree_mask", call.tree_mask, {call.batch, 1, q_len, q_len});
  if (!call.block_mask.data) return;
  require_argument(call.q_block > 0 && call.kv_block > 0,
                   "block_mask needs a positive q_block and kv_block");
  const auto& shape = call.block_mask.shape;
  require_argument(
      (shape[0] == 1 || shape[0] == call.batch) && (shape[1] == 1 || shape[1] == q_shape[1]) &&
          shape[2] * call.q_block >= q_len && shape[3] * call.kv_block >= kv_len,
      "block_mask must broadcast over the sequences and heads, and cover the queries and keys");
}

void apply_sparse_pattern(const attncheck_call& call, Mask& mask) {
  if (!call.indices.data && !call.block_mask.data && !call.tree_mask.data) return;
  Array dense(mask.dense.empty() ? uint32_t{ATTNCHECK_F32} : mask.dense.get_dtype(),
              {call.batch, call.q.shape[1], mask.q_len, mask.kv_len});
  for_each_row(dense.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    std::vector<bool> visible(mask.kv_len);
    if (mask.sequences[b].queries.contains(i)) mark_pattern_row(call, mask, b, h, i, visible);
    for (int64_t j = 0; j < mask.kv_len; ++j) {
      const double bias = mask.dense.empty() ? 0 : mask.dense.get_row(b, h, i)[j];
      dense.get_row(b, h, i).set(j, visible[j] ? bias : kHidden);
    }
  });
  mask.dense = std::move(dense);
}

void decode_serving_inputs(const attncheck_call& call, Problem& problem) {
  Case& c = problem.c;
  if (call.k_new.data) append_new_rows(call, problem);
  c.q_format = static_cast<Format>(call.q_format);
  c.k_format = static_cast<Format>(call.k_format);
  c.v_format = static_cast<Format>(call.v_format);
  c.descale = static_cast<Descale>(call.descale);
  c.latent = call.qv.data ? Latent::kQv : Latent::kNone;
  c.rotary = static_cast<Rotary>(call.rotary);
  if (!needs_decoding(problem)) return;
  problem.q_descale = copy_descales(call, problem, call.q_descale, call.q_format);
  problem.k_descale = copy_descales(call, problem, call.k_descale, call.k_format);
  problem.v_descale = copy_descales(call, problem, call.v_descale, call.v_format);
  if (!has_only_powers_of_two(problem.k_descale) || !has_only_powers_of_two(problem.v_descale))
    c.descale_values = DescaleValues::kAny;
  if (call.rotary) {
    c.rotary_dim = 2 * call.rotary_cos.shape[3];
    problem.rotary_cos = copy_rotary_table(call.rotary_cos, c.kv_len);
    problem.rotary_sin = copy_rotary_table(call.rotary_sin, c.kv_len);
  }
  Problem decoded = decode_inputs(problem);
  // The keys that the user's cache already holds are rotated.
  for_each_row(problem.k.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    if (call.rotary && j < problem.mask.sequences[b].keys.end - c.q_len)
      problem.k.get_row(b, h, j).load(get_row_data(decoded.k, b, h, j));
  });
  problem = std::move(decoded);
}

}  // namespace attncheck
