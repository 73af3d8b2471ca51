#include "harness/staged_call.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "attncheck/kernel.h"
#include "base/hash.h"
#include "base/strings.h"
#include "harness/sparse_encoding.h"
#include "harness/verdict.h"
#include "spec/dtype.h"
#include "spec/encoded_inputs.h"
#include "spec/recipes.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// Staging supports only these combinations. Extend it before adding a table row with another.
constexpr bool can_stage(const TensorInfo& info) {
  if (info.is_array) return info.role == TensorRole::kInput;
  if (info.role == TensorRole::kInputGradient) return info.result != nullptr;
  if (info.role == TensorRole::kSavedState) return info.index_space == IndexSpace::kQueryRows;
  if (info.role == TensorRole::kOutput)
    return info.index_space == IndexSpace::kQueryRows && info.result != nullptr;
  if (info.index_space == IndexSpace::kScoreGrid) return &info == &get_tensor_info("mask");
  // The cache must be staged before its new rows are extracted.
  if (info.index_space == IndexSpace::kNewKeySlots) return &get_tensor_info(info.aliases) < &info;
  return info.source != nullptr || info.index_space == IndexSpace::kSparsePattern;
}
static_assert(std::ranges::all_of(kTensorTable, can_stage));

constexpr bool is_written_by_backend(TensorRole role) {
  return role != TensorRole::kInput && role != TensorRole::kOutputGradient;
}

// Concatenates the unpadded rows of all sequences.
Array pack_sequences(const Array& values, const Mask& mask, Span SequenceExtent::* axis) {
  int64_t total = 0;
  for (const SequenceExtent& extent : mask.sequences) total += (extent.*axis).end;
  Array packed(values.get_dtype(), {1, values.get_shape()[1], total, values.get_shape()[3]});
  int64_t first = 0;
  for (int64_t b = 0; b < std::ssize(mask.sequences); ++b) {
    const int64_t length = (mask.sequences[b].*axis).end;
    for_each_row({1, values.get_shape()[1], length}, [&](int64_t, int64_t h, int64_t i) {
      copy_row(values.get_row(b, h, i), packed.get_row(0, h, first + i));
    });
    first += length;
  }
  return packed;
}

bool is_repeated_along(const Array& values, int axis) {
  // The array is a sequence of blocks, each of which holds one slice for each index of `axis`.
  size_t slice_bytes = element_bytes(values.get_dtype());
  for (int inner = axis + 1; inner < 4; ++inner) slice_bytes *= values.get_shape()[inner];
  const size_t block_bytes = slice_bytes * values.get_shape()[axis];
  const std::vector<uint8_t>& bytes = values.get_bytes();
  for (size_t block = 0; block < bytes.size(); block += block_bytes) {
    const uint8_t* first = bytes.data() + block;
    if (std::memcmp(first, first + slice_bytes, block_bytes - slice_bytes) != 0) return false;
  }
  return !values.empty();
}

// The axes along which the expanded layout gives a tensor stride 0, where its values repeat.
Span get_expandable_axes(const Case& c, const TensorInfo& info) {
  if (info.role == TensorRole::kOutputGradient) return {0, 4};
  return c.shared == Shared::kBatch ? Span{0, 1} : Span{1, 2};
}

// Descales follow the layout of K, if that is one that a cache of descales has in practice.
Layout get_staged_layout(const Case& c, const TensorInfo& info) {
  if (info.index_space != IndexSpace::kDescales) return get_tensor_layout(c, info);
  return c.k_layout <= Layout::kPadded ? c.k_layout : Layout::kBhld;
}

// The limit on the error of column `d` of a rotated key. Both products and their sum may be rounded
// to an input type, and each table entry has a magnitude of at most 1.
double get_rotation_bound(const Case& c, const Row& key, int64_t d) {
  if (d >= c.rotary_dim) return 0;
  const DtypeInfo &q_dtype = get_dtype_info(c.dtype), &k_dtype = get_dtype_info(c.k_dtype);
  const double roundoffs = c.dtype == c.k_dtype && c.dtype != Dtype::kF64 ? 2.125 : 4.25;
  return roundoffs * std::max(q_dtype.roundoff, k_dtype.roundoff) *
             std::hypot(key[d], key[get_paired_column(c, d)]) +
         4 * std::max(q_dtype.underflow, k_dtype.underflow);
}

// Whether the backend must store another tensor's rows in this one.
bool is_append_target(const Case& c, const TensorInfo& info) {
  return std::ranges::any_of(kTensorTable, [&](const TensorInfo& other) {
    return other.aliases && has_tensor(c, other) && &get_tensor_info(other.aliases) == &info;
  });
}

}  // namespace

bool is_empty_row_specified(const Problem& problem, const Conventions& conventions, int64_t b,
                            int64_t i) {
  const Case& c = problem.c;
  if (has_finite_fill(c) || conventions.empty_rows == EmptyRows::kAny) return false;
  const bool is_explicit_pad =
      !has_materialized_padding(c) && !problem.mask.sequences[b].queries.contains(i);
  if (conventions.empty_rows == EmptyRows::kNan && (is_explicit_pad || c.sinks)) return false;
  return !is_explicit_pad || !(c.packed || conventions.any_pad_rows);
}

std::string format_element(const TensorInfo& info, const Shape& index) {
  if (info.index_space == IndexSpace::kPlain) return format_string("{}[h={}]", info.name, index[1]);
  return format_string("{}[b={}, h={}, {}={}, {}={}]", info.name, index[0], index[1],
                       info.index_space == IndexSpace::kKeySlots ? "k" : "q", index[2],
                       info.index_space == IndexSpace::kScoreGrid ? "k" : "d", index[3]);
}

std::optional<Row> find_stored_row(const attncheck_call& call, const TensorInfo& info, int64_t b,
                                   int64_t h, int64_t i) {
  const attncheck_tensor& tensor = get_tensor(call, info);
  const bool is_query_row = info.index_space == IndexSpace::kQueryRows;
  if (!call.q_offsets || (!is_query_row && info.index_space != IndexSpace::kKeySlots))
    return row(tensor, b, h, i);
  const Sequence sequence(call, b);
  if (i >= (is_query_row ? sequence.q_len : sequence.kv_len)) return std::nullopt;
  return is_query_row ? sequence.query_row(tensor, h, i) : sequence.key_row(tensor, h, i);
}

StagedCall::StagedCall(const Problem& problem, const Conventions& conventions, CallBuffers& buffers,
                       Placement placement, int32_t step_slot)
    : problem_(problem),
      conventions_(conventions),
      buffers_(buffers),
      placement_(placement),
      fill_value_(conventions.nan_in_cache_leaks ? 3 : NAN) {
  const Case& c = problem.c;
  call_.size = sizeof call_;
  call_.threads = static_cast<int32_t>(c.threads);
  call_.num_splits = static_cast<int32_t>(c.num_splits);
  call_.tuning = static_cast<int32_t>(c.tuning);
  call_.variant = static_cast<int32_t>(c.variant);
  call_.batch = static_cast<int32_t>(c.batch);
  call_.scale = c.scale;
  call_.softcap = c.softcap;
  call_.gradients = get_gradient_bits(c);
  call_.step_slot = step_slot;
  call_.dropout = c.dropout;
  call_.dropout_seed = problem.dropout_seed;
  call_.dropout_call = problem.dropout_call;
  if (!problem.slopes.empty()) call_.alibi_slopes = problem.slopes.data();
  if (!problem.sinks.empty()) call_.sinks = problem.sinks.data();
  rule_encoder_.encode_rules(problem, call_);
  if (c.page_size > 0) {
    paging_ = plan_pages(problem);
    page_numbers_ = paging_.table;
    for (int32_t& page : page_numbers_) page = static_cast<int32_t>(paging_.get_page_number(page));
    call_.page_table = page_numbers_.data();
    call_.pages_per_sequence = paging_.pages_per_sequence;
  }

  if (c.cache_batch_idx) {
    cache_indices_ = plan_cache_indices(c);
    call_.cache_batch_idx = cache_indices_.data();
  }
  call_.q_format = static_cast<int32_t>(c.q_format);
  call_.k_format = static_cast<int32_t>(c.k_format);
  call_.v_format = static_cast<int32_t>(c.v_format);
  call_.descale = static_cast<int32_t>(c.descale);
  call_.v_in_k = c.latent == Latent::kVInK;
  call_.q_block = c.q_block;
  call_.kv_block = c.kv_block;
  call_.rotary = static_cast<int32_t>(c.rotary);
  if (call_.v_in_k || call_.rotary) stored_keys_ = make_stored_keys(problem);

  staged_tensors_.reserve(std::size(kTensorTable));
  stage_tensors(TensorRole::kInput);
  record_checksums();
  stage_tensors(TensorRole::kOutput);
  if (c.backward) stage_tensors(TensorRole::kSavedState);
}

void StagedCall::stage_backward_pass() {
  call_.is_backward = 1;
  stage_tensors(TensorRole::kOutputGradient);
  record_checksums();
  stage_tensors(TensorRole::kInputGradient);
}

void StagedCall::stage_tensors(TensorRole role) {
  for (const TensorInfo& info : kTensorTable) {
    if (info.role == role && has_tensor(problem_.c, info))
      get_tensor(call_, info) =
          is_written_by_backend(role) ? stage_output(info) : stage_input(info);
  }
}

void StagedCall::record_checksums() {
  for (; read_only_count_ < staged_tensors_.size(); ++read_only_count_) {
    const uint8_t id = staged_tensors_[read_only_count_]->id;
    checksums_[id] = buffers_[id].get_checksum();
  }
}

void StagedCall::require_unchanged_inputs() const {
  for (const TensorInfo* info : std::span(staged_tensors_).first(read_only_count_)) {
    if (buffers_[info->id].get_checksum() == checksums_[info->id]) continue;
    fail_property(FailureType::kInputChanged,
                  format_string("the {} wrote to {}{}, or to the memory around it",
                                call_.is_backward ? "backward pass" : "backend", info->name,
                                is_append_target(problem_.c, *info) ? " outside the new slots"
                                                                    : ", an input"));
  }
}

int32_t StagedCall::run_kernel(const attncheck_backend& backend, attncheck_reply& reply) {
  for (const TensorInfo* info : staged_tensors_) buffers_[info->id].poison_redzones();
  const int32_t status = backend.run(backend.context, &call_, &reply);
  for (const TensorInfo* info : staged_tensors_) buffers_[info->id].unpoison_redzones();
  return status;
}

Output StagedCall::collect_output() {
  for (const TensorInfo* info : staged_tensors_) {
    if (info->aliases) check_appended_rows(get_tensor_info(info->aliases));
  }
  require_unchanged_inputs();
  Output output;
  for (const TensorInfo* info : std::span(staged_tensors_).subspan(read_only_count_)) {
    // Reading replaces the values with canaries, but the backward pass needs them.
    const Array saved = problem_.c.backward ? copy_stored_rows(*info) : Array();
    Array values = read_output(*info);
    for_each_row(saved.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      if (const std::optional<Row> stored = find_stored_row(call_, *info, b, h, i))
        copy_row(saved.get_row(b, h, i), *stored);
    });
    if (info->result) output.*info->result = std::move(values);
  }
  if (problem_.c.backward) record_checksums();
  return output;
}

void StagedCall::collect_gradients(Output& output) {
  require_unchanged_inputs();
  for (const TensorInfo* info : std::span(staged_tensors_).subspan(read_only_count_))
    output.*info->result = read_output(*info);
}

attncheck_tensor StagedCall::allocate_tensor(const TensorInfo& info, uint32_t dtype,
                                             const Shape& shape, const Shape& strides) {
  staged_tensors_.push_back(&info);
  return buffers_[info.id].allocate_tensor(
      {dtype, shape, strides, placement_, problem_.c.unaligned, is_written_by_backend(info.role)});
}

Shape StagedCall::compute_tensor_strides(const TensorInfo& info, Layout layout,
                                         const Shape& shape) const {
  const int64_t spare = info.index_space == IndexSpace::kKeySlots ? problem_.c.spare : 0;
  return compute_strides(layout, shape, spare,
                         compute_hash(problem_.c.seed, Stream::kLayout, info.id));
}

attncheck_tensor StagedCall::stage_tensor(const TensorInfo& info, const Array& values) {
  const Layout layout = get_staged_layout(problem_.c, info);
  Shape stored = values.get_shape();
  const Span expandable =
      layout == Layout::kExpanded ? get_expandable_axes(problem_.c, info) : Span{};
  std::array<bool, 4> is_expanded{};
  for (int axis = 0; axis < 4; ++axis) {
    is_expanded[axis] = expandable.contains(axis) && is_repeated_along(values, axis);
    if (is_expanded[axis]) stored[axis] = 1;
  }
  Shape strides = compute_tensor_strides(info, layout, stored);
  for (int axis = 0; axis < 4; ++axis) strides[axis] = is_expanded[axis] ? 0 : strides[axis];
  const attncheck_tensor tensor =
      allocate_tensor(info, values.get_dtype(), values.get_shape(), strides);
  if (!values.empty() && strides == compute_strides(Layout::kBhld, values.get_shape(), 0, 0)) {
    std::memcpy(tensor.data, values.get_bytes().data(), values.get_bytes().size());
  } else {
    for_each_row(stored, [&](int64_t b, int64_t h, int64_t i) {
      Row source = values.get_row(b, h, i);
      source.size = stored[3];
      copy_row(source, row(tensor, b, h, i));
    });
  }
  return tensor;
}

attncheck_tensor StagedCall::stage_input(const TensorInfo& info) {
  switch (info.index_space) {
    case IndexSpace::kKeySlots:
      return stage_cache(info);
    case IndexSpace::kDescales:
      return stage_descales(info);
    case IndexSpace::kSparsePattern: {
      const Array pattern = encode_sparse_pattern(problem_, get_logical_shape(problem_.c, info));
      return problem_.c.sparse == Sparse::kIndices ? stage_query_rows(info, pattern)
                                                   : stage_tensor(info, pattern);
    }
    case IndexSpace::kNewKeySlots:
      return extract_new_rows(info);
    case IndexSpace::kScoreGrid:
      return stage_mask(info);
    case IndexSpace::kQueryRows:
      return stage_query_rows(info, problem_.*info.source);
    case IndexSpace::kPlain:
    case IndexSpace::kPages:
      break;
  }
  return stage_tensor(info, problem_.*info.source);
}

const Array& StagedCall::get_values(const TensorInfo& info) const {
  return info.source == &Problem::k && !stored_keys_.empty() ? stored_keys_ : problem_.*info.source;
}

attncheck_tensor StagedCall::stage_query_rows(const TensorInfo& info, const Array& values) {
  if (!problem_.c.packed) return stage_tensor(info, values);
  return stage_tensor(info, pack_sequences(values, problem_.mask, &SequenceExtent::queries));
}

attncheck_tensor StagedCall::stage_descales(const TensorInfo& info) {
  if (call_.v_in_k && info.source == &Problem::v_descale) return call_.k_descale;
  return has_descale_per_slot(problem_.c, problem_.c.*info.format_field)
             ? stage_cache(info)
             : stage_tensor(info, problem_.*info.source);
}

attncheck_tensor StagedCall::stage_cache(const TensorInfo& info) {
  if (call_.v_in_k && info.source == &Problem::v) {
    attncheck_tensor view = call_.k;
    view.shape[3] = problem_.c.v_dim;
    return view;
  }
  const Array& values = get_values(info);
  if (call_.cache_batch_idx)
    return stage_tensor(info, fill_indexed_cache(cache_indices_, values, fill_value_));
  if (problem_.c.page_size == 0) {
    return problem_.c.packed
               ? stage_tensor(info, pack_sequences(values, problem_.mask, &SequenceExtent::keys))
               : stage_tensor(info, values);
  }
  const Layout layout = get_staged_layout(problem_.c, info);
  const Array pool = fill_pages(problem_, paging_, values, fill_value_);
  if (paging_.page_number_offset == 0) return stage_tensor(info, pool);
  // With paging, the far layout uses large page numbers. The pool must be sparse even if its rows
  // are short.
  Shape shape = pool.get_shape();
  shape[0] += paging_.page_number_offset;
  Shape strides =
      compute_tensor_strides(info, layout == Layout::kBlhd ? layout : Layout::kBhld, shape);
  strides[0] = shape[1] * shape[2] * std::max(problem_.c.head_dim, problem_.c.v_dim);
  strides[0] = std::max(strides[0], int64_t{2});
  const attncheck_tensor tensor = allocate_tensor(info, pool.get_dtype(), shape, strides);
  for_each_row(pool.get_shape(), [&](int64_t page, int64_t h, int64_t j) {
    copy_row(pool.get_row(page, h, j), row(tensor, paging_.get_page_number(page), h, j));
  });
  return tensor;
}

attncheck_tensor StagedCall::stage_output(const TensorInfo& info) {
  const Layout layout = get_tensor_layout(problem_.c, info);
  Shape shape = get_logical_shape(problem_.c, info);
  // These may be packed.
  if (info.index_space == IndexSpace::kQueryRows) std::copy_n(call_.q.shape, 3, shape.begin());
  if (info.index_space == IndexSpace::kKeySlots) std::copy_n(call_.k.shape, 3, shape.begin());
  attncheck_tensor tensor = allocate_tensor(info, get_tensor_dtype(problem_.c, info), shape,
                                            compute_tensor_strides(info, layout, shape));
  if (info.index_space == IndexSpace::kScoreGrid) tensor.rank = call_.mask.rank;
  if (layout == Layout::kFar) {
    for_each_row(shape, [&](int64_t b, int64_t h, int64_t i) {
      buffers_[info.id].fill_with_canaries(row(tensor, b, h, i));
    });
  }
  return tensor;
}

attncheck_tensor StagedCall::stage_mask(const TensorInfo& info) {
  const Case& c = problem_.c;
  Shape shape = get_mask_tensor_shape(c);
  Shape strides = compute_tensor_strides(info, c.mask_layout, shape);
  if (c.mask_layout == Layout::kExpanded) {
    const Shape full = {c.batch, c.heads, c.q_len, c.kv_len};
    for (int64_t axis = 4 - c.mask_rank; axis < 4; ++axis) {
      if (shape[axis] != full[axis]) strides[axis] = 0;
      shape[axis] = full[axis];
    }
  }
  attncheck_tensor tensor = allocate_tensor(info, get_mask_tensor_dtype(c), shape, strides);
  tensor.rank = static_cast<int32_t>(c.mask_rank);
  write_mask_tensor(problem_, tensor);
  return tensor;
}

// Moves the last q_len unpadded keys or values out of the cache, for the backend to append.
attncheck_tensor StagedCall::extract_new_rows(const TensorInfo& info) {
  const Case& c = problem_.c;
  const TensorInfo& cache_info = get_tensor_info(info.aliases);
  const Array& values = problem_.*cache_info.source;
  const attncheck_tensor& cache = get_tensor(call_, cache_info);
  const Array rows(values.get_dtype(), {c.batch, c.kv_heads(), c.q_len, values.get_shape()[3]});
  for_each_row(rows.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const int64_t j = problem_.mask.sequences[b].keys.end - c.q_len + i;
    copy_row(values.get_row(b, h, j), rows.get_row(b, h, i));
    fill_row(Sequence(call_, b).key_row(cache, h, j), fill_value_);
  });
  return stage_tensor(info, rows);
}

// Resets each checked slot to `fill_value_`, so that the checksum verifies all other slots.
void StagedCall::check_appended_rows(const TensorInfo& cache_info) {
  const Case& c = problem_.c;
  const Array& values = problem_.*cache_info.source;
  const attncheck_tensor& cache = get_tensor(call_, cache_info);
  const bool is_rotated = call_.rotary && cache_info.source == &Problem::k;
  for_each_row({c.batch, c.kv_heads(), c.q_len}, [&](int64_t b, int64_t h, int64_t i) {
    const int64_t j = problem_.mask.sequences[b].keys.end - c.q_len + i;
    const Row stored = Sequence(call_, b).key_row(cache, h, j);
    const Row source = values.get_row(b, h, j);
    const std::vector<double> rotated =
        is_rotated ? rotate_key(problem_, b, h, j) : std::vector<double>();
    for (int64_t d = 0; d < stored.size; ++d) {
      const double expected = is_rotated ? rotated[d] : source[d];
      if (stored[d] == expected || (std::isnan(stored[d]) && std::isnan(expected))) continue;
      if (is_rotated && std::abs(stored[d] - expected) <= get_rotation_bound(c, source, d))
        continue;
      fail_property(FailureType::kAppend,
                    format_string("after the call, {}[b={}, h={}, slot={}, d={}] is {:.6g}, but "
                                  "new row {} has {:.6g}{}",
                                  cache_info.name, b, h, j, d, stored[d], i, expected,
                                  is_rotated ? " after its rotation" : ""));
    }
    fill_row(stored, fill_value_);
  });
}

bool StagedCall::must_be_written(const TensorInfo& info, int64_t b, int64_t h, int64_t i) const {
  if (info.role == TensorRole::kSavedState) return false;
  if (info.index_space == IndexSpace::kKeySlots)
    return !conventions_.any_pad_rows || problem_.mask.sequences[b].keys.contains(i);
  return info.index_space != IndexSpace::kQueryRows || problem_.mask.count_visible(b, h, i) > 0 ||
         is_empty_row_specified(problem_, conventions_, b, i);
}

Array StagedCall::copy_stored_rows(const TensorInfo& info) const {
  Array values(get_tensor(call_, info).dtype, get_logical_shape(problem_.c, info));
  for_each_row(values.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (const std::optional<Row> stored = find_stored_row(call_, info, b, h, i))
      copy_row(*stored, values.get_row(b, h, i));
  });
  return values;
}

// Refills each row with canaries after reading it, so any other value is an out-of-bounds write.
Array StagedCall::read_output(const TensorInfo& info) {
  const GuardedBuffer& buffer = buffers_[info.id];
  const Shape shape = get_logical_shape(problem_.c, info);
  Array values = visit_output_row ? Array() : Array(ATTNCHECK_F64, shape);
  for_each_row(shape, [&](int64_t b, int64_t h, int64_t i) {
    const std::optional<Row> written = find_stored_row(call_, info, b, h, i);
    if (!written) return;
    if (!visit_output_row) written->load(get_row_data(values, b, h, i));
    if (visit_output_row && info.result) visit_output_row(info, b, h, i, *written);
    const int64_t d = buffer.find_canary(*written);
    if (d >= 0 && must_be_written(info, b, h, i)) {
      fail_property(FailureType::kUnwritten,
                    format_element(info, {b, h, i, d}) +
                        " still holds the NaN that was there before the call");
    }
    buffer.fill_with_canaries(*written);
  });
  if (!buffer.has_only_canaries()) {
    fail_property(FailureType::kOverrun,
                  format_string("the backend wrote outside the elements of {}", info.name));
  }
  return values;
}

}  // namespace attncheck
