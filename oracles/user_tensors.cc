#include "oracles/user_tensors.h"

#include <algorithm>
#include <cmath>

#include "attncheck/kernel.h"
#include "base/strings.h"
#include "oracles/user_serving_inputs.h"
#include "spec/dtype.h"
#include "spec/select.h"
#include "spec/tensor_table.h"

namespace attncheck {
namespace {

Shape get_tensor_shape(const attncheck_tensor& t) {
  return {t.shape[0], t.shape[1], t.shape[2], t.shape[3]};
}

Dtype get_float_dtype(const attncheck_tensor& tensor) {
  const DtypeInfo* info = find_dtype_info(tensor.dtype);
  if (!info || !info->is_float) throw InputError("q, k, v and the output must hold floats");
  return to_dtype(tensor.dtype);
}

// Merges `mask` and `bias` into one additive array, broadcast along the axes where both are.
Array make_dense_mask(const attncheck_tensor& mask, const attncheck_tensor& bias) {
  if (!mask.data) return bias.data ? make_dense_mask(bias, {}) : Array();
  const bool is_boolean = mask.dtype == ATTNCHECK_BOOL;
  if (!is_boolean && !bias.data) return copy_to_array(mask, mask.dtype);
  const Array added = bias.data ? make_dense_mask(bias, {}) : Array(ATTNCHECK_F32, {1, 1, 1, 1});
  Shape shape = get_tensor_shape(mask);
  for (int axis = 0; axis < 4; ++axis) shape[axis] = std::max(shape[axis], added.get_shape()[axis]);
  Array dense(added.get_dtype(), shape);
  std::vector<double> mask_row(shape[3]), sums(shape[3]);
  for_each_row(shape, [&](int64_t b, int64_t h, int64_t i) {
    row(mask, b, h, i).load(mask_row.data(), 0, shape[3]);
    added.get_row(b, h, i).load(sums.data(), 0, shape[3]);
    for (int64_t j = 0; j < shape[3]; ++j)
      sums[j] = is_boolean ? (mask_row[j] != 0 ? sums[j] : kHidden) : sums[j] + mask_row[j];
    dense.get_row(b, h, i).store(sums.data());
  });
  return dense;
}

template <class Element>
std::vector<Element> copy_to_vector(const Element* first, int64_t count) {
  return first ? std::vector<Element>(first, first + count) : std::vector<Element>();
}

void require_valid_offsets(const char* name, const int32_t* offsets, int64_t batch,
                           int64_t row_count) {
  if (offsets && (offsets[0] < 0 || offsets[batch] > row_count ||
                  !std::is_sorted(offsets, offsets + batch + 1)))
    throw InputError(
        format_string("{} must not decrease, and must lie between 0 and {}", name, row_count));
}

void require_valid_sequence(const attncheck_call& call, int64_t b) {
  const Sequence s(call, b);
  if (std::min({s.q_begin, s.q_end, s.kv_begin, s.kv_end}) < 0 ||
      std::max(s.q_begin, s.q_end) > s.q_len || s.kv_begin > s.kv_len)
    throw InputError(format_string("a begin or end of sequence {} lies outside its tensor", b));
  for (int64_t page = 0; call.page_table && page * call.k.shape[2] < s.kv_end; ++page) {
    const int64_t number = call.page_table[b * call.pages_per_sequence + page];
    if (number < 0 || number >= call.k.shape[0])
      throw InputError(format_string("page_table[{}, {}] is {}, and k has {}", b, page, number,
                                     format_count(call.k.shape[0], "page")));
  }
}

void require_valid_call(const attncheck_call& call, const attncheck_tensor& bias) {
  require_valid_offsets("q_offsets", call.q_offsets, call.batch, call.q.shape[2]);
  require_valid_offsets("kv_offsets", call.kv_offsets, call.batch, call.k.shape[2]);
  if (!call.page_table && !call.q_offsets != !call.kv_offsets)
    throw InputError("q_offsets and kv_offsets must be passed together");
  if ((call.q_offsets || call.page_table) &&
      (call.mask.data || bias.data || call.kv_hole || call.kv_document))
    throw InputError("a packed or paged call takes no mask, holes or document ids");
  if (!call.q_document != !call.kv_document)
    throw InputError("q_document and kv_document must be passed together");
  require_consistent(call);
  attncheck_call biased = call;
  biased.mask = bias;
  require_consistent(biased);
  for (int64_t b = 0; b < call.batch; ++b) require_valid_sequence(call, b);
  require_valid_serving_inputs(call);
  Shape out_shape = get_tensor_shape(call.q);
  out_shape[3] = call.v.shape[3];
  for (const TensorInfo& info : kTensorTable) {
    if (info.is_array || !get_tensor_data(call, info) ||
        (!info.gradient_of && info.result != &Output::out))
      continue;
    const std::string_view base_name = info.gradient_of ? info.gradient_of : info.name;
    Shape expected = out_shape;
    if (base_name == "lse") {
      expected[3] = 1;
    } else if (base_name == "sinks") {
      expected = {1, call.sinks ? out_shape[1] : 0, 1, 1};
    } else if (base_name != "out") {
      expected = get_tensor_shape(
          base_name == "mask" ? bias : get_tensor(call, get_tensor_info(base_name)));
    }
    if (get_tensor_shape(get_tensor(call, info)) != expected)
      throw InputError(
          format_string("the shape of {} does not match those of the inputs", info.name));
    if (info.gradient_of && !call.dout.data)
      throw InputError(format_string("{} needs dout, the gradient of the output", info.name));
  }
  if (call.dout.data && call.page_table) throw InputError("a paged call has no backward pass");
}

// Sets the fields of the backward pass. If `call` has dout but no gradient, all of Q, K and V need
// one.
void describe_backward_pass(const attncheck_call& call, Case& c) {
  if (!call.dout.data) return;
  c.backward = true;
  c.lse = c.dlse = call.dlse.data != nullptr;
  c.dmask = call.dmask.data != nullptr;
  c.dsinks = call.dsinks.data != nullptr;
  uint32_t bits = 0;
  for (const TensorInfo& info : kTensorTable)
    bits |= get_tensor_data(call, info) ? info.gradient_bit : 0;
  while (bits != 0 && get_gradient_bits(c) != bits)
    c.grads = static_cast<Gradients>(static_cast<int>(c.grads) + 1);
  // The gradient is reduced over the axes along which the bias broadcasts, whatever the boolean
  // mask's are.
  for (int axis = 0; c.dmask && axis < 4; ++axis)
    c.mask_shape |= call.dmask.shape[axis] == 1 ? kMaskBatch >> axis : 0;
}

Mask make_mask_from_call(const attncheck_call& call, const attncheck_tensor& bias) {
  Mask mask{.q_len = 1,
            .kv_len = 1,
            .rules = {call.bottom_right != 0, call.causal != 0, call.prefix, call.window_left,
                      call.window_right, call.chunk},
            .dense = make_dense_mask(call.mask, bias)};
  for (int64_t b = 0; b < call.batch; ++b) {
    const Sequence s(call, b);
    mask.sequences.push_back({{s.q_begin, s.q_end}, {s.kv_begin, s.kv_end}});
    mask.q_len = std::max(mask.q_len, s.q_len);
    mask.kv_len = std::max(mask.kv_len, call.page_table ? s.kv_end : s.kv_len);
  }
  mask.holes = copy_to_vector(call.kv_hole, call.batch * mask.kv_len);
  mask.q_document = copy_to_vector(call.q_document, call.batch * mask.q_len);
  mask.kv_document = copy_to_vector(call.kv_document, call.batch * mask.kv_len);
  apply_sparse_pattern(call, mask);
  return mask;
}

// Sets the fields of the Case that describe the mask. `is_additive` is the encoding of its tensor.
void describe_mask(Problem& problem, bool is_additive, int64_t rank) {
  Case& c = problem.c;
  const Mask& mask = problem.mask;
  c.causal = mask.rules.causal;
  c.prefix = c.causal ? mask.rules.prefix : 0;
  c.window_left = mask.rules.window_left;
  c.window_right = mask.rules.window_right;
  c.chunk = mask.rules.chunk;
  c.doc_len = mask.kv_document.empty() ? 0 : mask.kv_len;
  if (mask.rules.bottom_right && (has_position_rule(c) || c.alibi)) c.align = Align::kBottomRight;
  if (!mask.holes.empty())
    c.holes = std::max<int64_t>(
        1, 100 - 100 * std::ranges::count(mask.holes, 0) / std::ssize(mask.holes));
  update_case_from_mask(problem);
  c.mask_dtype = c.dtype;
  if (mask.dense.empty()) return;
  c.spelling = is_additive ? MaskEncoding::kAdditive : MaskEncoding::kBool;
  c.dense = Dense::kMostly;
  if (is_additive) {
    c.bias = Bias::kNormal;
    c.mask_dtype = to_dtype(mask.dense.get_dtype());
  }
  if (has_position_rule(c) || has_key_pads(c) || has_query_pads(c) || c.doc_len > 0)
    c.fold = MaterializedRules::kNone;
  const Shape sizes = {c.batch, c.heads, c.q_len, c.kv_len};
  for (int axis = 0; axis < 4; ++axis) {
    if (mask.dense.get_shape()[axis] < sizes[axis] || axis < 4 - rank)
      c.mask_shape |= kMaskBatch >> axis;
  }
  c.mask_rank = rank;
}

// Copies a tensor of `call` into the shape that it has without packing and paging.
Array copy_logical_tensor(const attncheck_call& call, const Case& c, const TensorInfo& info,
                          uint32_t dtype) {
  const attncheck_tensor& tensor = get_tensor(call, info);
  const bool has_query_rows = info.index_space == IndexSpace::kQueryRows;
  if (!has_query_rows && info.index_space != IndexSpace::kKeySlots)
    return copy_to_array(tensor, dtype);
  Array array(dtype,
              {c.batch, tensor.shape[1], has_query_rows ? c.q_len : c.kv_len, tensor.shape[3]});
  std::vector<double> row_buffer(tensor.shape[3]);
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Sequence s(call, b);
    if (i >= (has_query_rows ? s.q_len : (call.page_table ? s.kv_end : s.kv_len))) return;
    (has_query_rows ? s.query_row(tensor, h, i) : s.key_row(tensor, h, i)).load(row_buffer.data());
    array.get_row(b, h, i).store(row_buffer.data());
  });
  return array;
}

// `real` selects the rows that are not pads. If it is null, `array` is a mask, which may hold -inf.
std::string find_non_finite_element(const Problem& p, const char* name, const Array& array,
                                    Span SequenceExtent::* real) {
  std::string message;
  std::vector<double> values(array.get_shape()[3]);
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    // The gradient oracle reads the pad queries too.
    const bool is_unread_pad = real && !(p.mask.sequences[b].*real).contains(i) &&
                               (!p.c.backward || real != &SequenceExtent::queries);
    if (!message.empty() || is_unread_pad) return;
    array.get_row(b, h, i).load(values.data());
    const auto found = std::ranges::find_if(
        values, [&](double value) { return !std::isfinite(value) && (real || value != kHidden); });
    if (found != values.end())
      message =
          format_string("{}[{}, {}, {}, {}] is not finite", name, b, h, i, found - values.begin());
  });
  return message;
}

}  // namespace

Array copy_to_array(const attncheck_tensor& tensor, uint32_t dtype) {
  Array array(dtype, get_tensor_shape(tensor));
  std::vector<double> row_buffer(tensor.shape[3]);
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    row(tensor, b, h, i).load(row_buffer.data());
    array.get_row(b, h, i).store(row_buffer.data());
  });
  return array;
}

Layout classify_layout(const attncheck_tensor& tensor) {
  const auto [batch, heads, length, size] = get_tensor_shape(tensor);
  const int64_t* const stride = tensor.stride;
  if (size > 1 && stride[3] > 1) return stride[2] == 1 ? Layout::kTransposed : Layout::kStepped;
  if (length == 1) return Layout::kBhld;
  if (stride[2] == 3 * heads * size) return Layout::kFused;
  if (batch > 1 && stride[0] > 0 && stride[2] > stride[0]) return Layout::kLbhd;
  if (heads > 1 && stride[1] > 0 && stride[2] > stride[1]) return Layout::kBlhd;
  return stride[2] > size ? Layout::kPadded : Layout::kBhld;
}

Problem make_problem_from_call(const attncheck_call& call, const attncheck_tensor& bias,
                               const Conventions& conventions) {
  require_valid_call(call, bias);
  const int64_t heads = call.q.shape[1];
  // Codes are dequantized to the dtype of q, or to that of the output if q has codes too.
  const Dtype dtype = get_float_dtype(call.q_format ? call.out : call.q);
  Problem problem{.c = {.heads = heads,
                        .group = heads / call.k.shape[1],
                        .head_dim = call.q.shape[3],
                        .v_dim = call.v.shape[3],
                        .scale = call.scale,
                        .dtype = dtype,
                        .k_dtype = call.k_format ? dtype : get_float_dtype(call.k),
                        .v_dtype = call.v_format ? dtype : get_float_dtype(call.v),
                        .out_dtype = get_float_dtype(call.out),
                        .softcap = call.softcap,
                        .alibi = call.alibi_slopes != nullptr,
                        .sinks = call.sinks != nullptr,
                        .packed = call.q_offsets != nullptr,
                        .page_size = call.page_table ? call.k.shape[2] : 0},
                  .mask = make_mask_from_call(call, bias),
                  .slopes = copy_to_vector(call.alibi_slopes, heads),
                  .sinks = copy_to_vector(call.sinks, heads),
                  .signed_alibi = conventions.signed_alibi,
                  .lse_base_2 = conventions.lse_base_2};
  const auto is_additive = [](const attncheck_tensor& mask) {
    return mask.data && mask.dtype != ATTNCHECK_BOOL;
  };
  describe_mask(problem, is_additive(call.mask) || is_additive(bias),
                std::max({call.mask.data ? call.mask.rank : 1, bias.data ? bias.rank : 1, 1}));
  describe_backward_pass(call, problem.c);
  for (const TensorInfo& info : kTensorTable) {
    if (!info.source || !get_tensor_data(call, info)) continue;
    const attncheck_tensor& tensor = get_tensor(call, info);
    problem.*info.source = copy_logical_tensor(call, problem.c, info, tensor.dtype);
    if (info.layout_field) problem.c.*info.layout_field = classify_layout(tensor);
  }
  decode_serving_inputs(call, problem);
  return problem;
}

Output make_output_from_call(const attncheck_call& call, const Problem& problem) {
  Output output;
  for (const TensorInfo& info : kTensorTable) {
    if (info.result && get_tensor_data(call, info))
      output.*info.result = copy_logical_tensor(call, problem.c, info, ATTNCHECK_F64);
  }
  return output;
}

std::string find_non_finite_input(const Problem& problem) {
  for (const TensorInfo& info : kTensorTable) {
    if (!info.source) continue;
    const auto real = info.index_space == IndexSpace::kKeySlots ? &SequenceExtent::keys
                                                                : &SequenceExtent::queries;
    std::string message = find_non_finite_element(problem, info.name, problem.*info.source, real);
    if (!message.empty()) return message;
  }
  return find_non_finite_element(problem, "bias", problem.mask.dense, nullptr);
}

}  // namespace attncheck
