#include "properties/user_calls/saved_call.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <optional>

#include "base/strings.h"
#include "harness/call_form.h"
#include "oracles/user_tensors.h"
#include "properties/user_calls/saved_names.h"
#include "spec/select.h"
#include "spec/tensor_table.h"

namespace attncheck {
namespace {

constexpr std::string_view kSuiteAxes = "bhld";
// A layout that implies more heads is used only if no other fits the shapes.
constexpr int64_t kMaxUsualHeads = 256;

std::string format_shape(const std::vector<int64_t>& shape) {
  std::vector<std::string> sizes(shape.size());
  std::ranges::transform(shape, sizes.begin(), [](int64_t size) { return std::to_string(size); });
  return format_string("[{}]", join_strings(sizes, ", "));
}

bool is_valid_layout(const std::string& layout, size_t rank) {
  return layout.size() == rank && std::ranges::all_of(layout, [&](char axis) {
           return kSuiteAxes.find(axis) != std::string::npos &&
                  std::ranges::count(layout, axis) == 1;
         });
}

// Returns a view with the suite's axes of `tensor`, whose own axes are `layout`.
attncheck_tensor make_view(const SavedTensor& tensor, const std::string& layout,
                           const std::vector<int64_t>& strides = {}) {
  attncheck_tensor view{const_cast<char*>(tensor.bytes.data()),
                        tensor.dtype,
                        static_cast<int32_t>(layout.size()),
                        {1, 1, 1, 1}};
  int64_t stride = 1;
  for (size_t axis = layout.size(); axis-- > 0; stride *= tensor.shape[axis]) {
    view.shape[kSuiteAxes.find(layout[axis])] = tensor.shape[axis];
    view.stride[kSuiteAxes.find(layout[axis])] =
        strides.size() == layout.size() ? strides[axis] : stride;
  }
  return view;
}

// Builds an attncheck_call whose tensors are views of the file's.
class CallBuilder {
 public:
  CallBuilder(const SavedArguments& arguments, const std::string& preferred_layout)
      : arguments_(arguments), is_logical_(!arguments.get_text("case").empty()) {
    choose_layouts(is_logical_ ? "bhld" : preferred_layout);
    for (const TensorInfo& info : kTensorTable) {
      const bool has_rows =
          info.index_space == IndexSpace::kQueryRows || info.index_space == IndexSpace::kKeySlots;
      if (has_rows && arguments.find_tensor(info.name))
        get_tensor(call, info) = make_row_view(info);
    }
    if (!call.dout.data) call.dq = call.dk = call.dv = call.dlse = {};
    // A saved output may be a reference in a wider dtype.
    output_dtype = call.dout.data && is_logical_ ? call.dout.dtype : call.q.dtype;
    if (!call.out.data) call.out.dtype = output_dtype;
    const bool is_packed = !is_logical_ && arguments.find_tensor("q_offsets");
    call.batch = static_cast<int32_t>(is_packed ? std::ssize(arguments.get_numbers("q_offsets")) - 1
                                                : call.q.shape[0]);
    if (call.batch < 1) throw InputError("q_offsets needs at least 2 elements");
    read_scalars();
    read_arrays();
    read_masks();
  }

  // Returns the layout of the original tensor, if the file records its strides.
  std::optional<Layout> find_recorded_layout(const TensorInfo& info) const {
    const SavedTensor* tensor = arguments_.find_tensor(info.name);
    if (!tensor || !info.source) return std::nullopt;
    const auto& metadata = arguments_.get_file().metadata;
    const auto entry = metadata.find(arguments_.get_name(info.name) + "_strides");
    if (entry == metadata.end()) return std::nullopt;
    std::vector<int64_t> strides;
    for (const std::string& word : split_string(entry->second, " ,[]()"))
      strides.push_back(parse_integer<int32_t>(word).value_or(0));
    return classify_layout(make_view(*tensor, get_layout(info), strides));
  }

  attncheck_call call{.size = sizeof call};
  attncheck_tensor bias{};
  std::string layout;
  uint32_t output_dtype = 0;

 private:
  const std::string& get_layout(const TensorInfo& info) const {
    return info.index_space == IndexSpace::kKeySlots ? kv_layout_ : layout;
  }

  attncheck_tensor make_row_view(const TensorInfo& info) const {
    const SavedTensor& tensor = *arguments_.find_tensor(info.name);
    const DtypeInfo* dtype = find_dtype_info(tensor.dtype);
    if (!dtype || !dtype->is_float)
      throw InputError(format_string("{} has the dtype {}; expected F16, BF16, F32 or F64",
                                     arguments_.get_name(info.name), tensor.dtype_name));
    if (tensor.shape.size() != get_layout(info).size() || tensor.bytes.empty())
      throw InputError(format_string("{} is {}; expected the nonempty axes {}",
                                     arguments_.get_name(info.name), format_shape(tensor.shape),
                                     get_layout(info)));
    return make_view(tensor, get_layout(info));
  }

  std::vector<std::string> list_layouts(const char* role, size_t rank,
                                        const std::string& preferred) const {
    if (const std::string stated = to_lowercase(arguments_.get_text(role)); !stated.empty()) {
      if (!is_valid_layout(stated, rank))
        throw InputError(format_string("{} is '{}'; expected {} of the letters b, h, l and d", role,
                                       stated, rank));
      return {stated};
    }
    if (rank == 3 && arguments_.find_tensor("q_offsets")) return {"lhd"};
    std::vector<std::string> layouts = {preferred, "bhld", "blhd", "bld",
                                        "hld",     "lhd",  "bhd",  "ld"};
    std::erase_if(layouts,
                  [&](const std::string& candidate) { return !is_valid_layout(candidate, rank); });
    return layouts;
  }

  void choose_layouts(const std::string& preferred) {
    const SavedTensor &q = arguments_.get_required_tensor("q"),
                      &k = arguments_.get_required_tensor("k");
    arguments_.get_required_tensor("v");
    const bool is_paged = arguments_.find_tensor("page_table") != nullptr;
    const bool has_same_axes =
        q.shape.size() == k.shape.size() && arguments_.get_text("kv_layout").empty();
    std::vector<std::string> layouts = list_layouts("layout", q.shape.size(), preferred);
    // A query without a length axis is that of a decoding step.
    if (q.shape.size() == 3 && k.shape.size() == 4 && layouts.size() > 1) layouts = {"bhd"};
    for (const int64_t max_heads : {kMaxUsualHeads, INT64_MAX}) {
      for (const std::string& q_layout : layouts) {
        for (const std::string& k_layout :
             has_same_axes
                 ? std::vector{q_layout}
                 : list_layouts("kv_layout", k.shape.size(), is_paged ? "blhd" : preferred)) {
          const attncheck_tensor q_view = make_view(q, q_layout), k_view = make_view(k, k_layout);
          if (q_view.shape[1] > max_heads || k_view.shape[1] == 0 ||
              q_view.shape[1] % k_view.shape[1] != 0 ||
              (!is_paged && q_view.shape[0] != k_view.shape[0]))
            continue;
          layout = q_layout;
          kv_layout_ = k_layout;
          return;
        }
      }
    }
    throw InputError(format_string(
        "q is {} and k is {}, which fits no known layout; name the axes, as in --set layout=blhd",
        format_shape(q.shape), format_shape(k.shape)));
  }

  void read_scalars() {
    const auto get_integer = [&](const char* role, int64_t fallback) {
      return static_cast<int64_t>(
          arguments_.get_number(role).value_or(static_cast<double>(fallback)));
    };
    std::vector<double> window = arguments_.get_numbers("window_size");
    if (window.empty() || window == std::vector{-1.0} || arguments_.get_number("window_left"))
      window = {-1, -1};
    if (window.size() != 2 || !(std::abs(window[0]) + std::abs(window[1]) <= UINT32_MAX))
      throw InputError(
          format_string("libraries disagree on the meaning of {} unless it is a pair; give the "
                        "number of earlier keys that a query sees, as in --set window_left=127",
                        arguments_.get_name("window_size")));
    call.causal = get_integer("causal", 0) != 0;
    // A call with a KV cache is aligned bottom-right.
    call.bottom_right = get_integer("bottom_right", arguments_.find_tensor("kv_end") &&
                                                        call.q.shape[2] != call.k.shape[2]) != 0;
    call.prefix = get_integer("prefix", 0);
    call.chunk = get_integer("chunk", 0);
    call.window_left =
        std::max<int64_t>(-1, get_integer("window_left", static_cast<int64_t>(window[0])));
    call.window_right =
        std::max<int64_t>(-1, get_integer("window_right", static_cast<int64_t>(window[1])));
    call.softcap = arguments_.get_number("softcap").value_or(0);
    const double default_scale = 1 / std::sqrt(static_cast<double>(call.q.shape[3]));
    call.scale = arguments_.get_number("scale").value_or(default_scale);
    // A scale that was stored as float32, or computed with pow(), is still the default.
    if (std::abs(call.scale / default_scale - 1) <
        (call.q.dtype == ATTNCHECK_F64 ? 0x1p-51 : 0x1p-23))
      call.scale = default_scale;
  }

  void* store_elements(uint32_t dtype, const std::vector<double>& elements) {
    const Row stored =
        storage_.emplace_back(dtype, Shape{1, 1, 1, std::ssize(elements)}).get_row(0, 0, 0);
    stored.store(elements.data());
    return stored.data;
  }

  void read_arrays() {
    const Case sizes{.batch = call.batch,
                     .heads = call.q.shape[1],
                     .q_len = call.q.shape[2],
                     .kv_len = call.k.shape[2]};
    for (const TensorInfo& info : kTensorTable) {
      if (!info.is_array) continue;
      const std::vector<double> elements = arguments_.get_numbers(info.name);
      if (elements.empty()) continue;
      if (info.index_space == IndexSpace::kPages)
        call.pages_per_sequence = std::ssize(elements) / call.batch;
      int64_t count = 1;
      for (const TensorAxis axis : info.shape)
        count *= axis == TensorAxis::kPagesPerSequence ? call.pages_per_sequence
                                                       : get_axis_size(sizes, axis);
      if (std::ssize(elements) != count)
        throw InputError(format_string("{} has {}; expected {}", arguments_.get_name(info.name),
                                       format_count(std::ssize(elements), "element"), count));
      if (info.dtype == ATTNCHECK_I32 &&
          !std::ranges::all_of(elements, [](double value) { return std::abs(value) <= INT32_MAX; }))
        throw InputError(format_string("{} has an element outside the range of int32",
                                       arguments_.get_name(info.name)));
      const void* data = store_elements(info.dtype, elements);
      std::memcpy(reinterpret_cast<char*>(&call) + info.offset, static_cast<const void*>(&data),
                  sizeof data);
    }
    if (!is_logical_) return;
    // attncheck's own files hold the tensors of a packed call in their padded shapes.
    const auto convert_offsets = [&](const int32_t*& offsets, const int32_t*& ends) {
      if (!offsets) return;
      std::vector<double> lengths(call.batch);
      for (int64_t b = 0; b < call.batch; ++b)
        lengths[b] = std::clamp(1.0 * offsets[b + 1] - offsets[b], -1.0, 1.0 * INT32_MAX);
      ends = static_cast<const int32_t*>(store_elements(ATTNCHECK_I32, lengths));
      offsets = nullptr;
    };
    convert_offsets(call.q_offsets, call.q_end);
    convert_offsets(call.kv_offsets, call.kv_end);
  }

  // Returns the axes of a mask, with `l` for the queries and `d` for the keys.
  std::string choose_mask_layout(const std::string& role, const std::vector<int64_t>& shape) const {
    if (shape.empty() || shape.size() > 4 || std::ranges::count(shape, 0) > 0)
      throw InputError(format_string("{} is {}; expected 1 to 4 nonempty axes",
                                     arguments_.get_name(role), format_shape(shape)));
    const bool has_batch_axis = !is_logical_ && shape[0] == call.batch;
    const bool is_key_mask =
        role == "key_padding_mask" || arguments_.get_name(role).ends_with("attention_mask");
    if (shape.size() == 2 && has_batch_axis && (is_key_mask || shape[0] != call.q.shape[2]))
      return "bd";
    if (shape.size() == 3 && has_batch_axis && shape[0] != call.q.shape[1]) return "bld";
    return std::string(kSuiteAxes.substr(4 - shape.size()));
  }

  attncheck_tensor read_mask(const std::string& role) {
    const SavedTensor* tensor = arguments_.find_tensor(role);
    if (!tensor) return {};
    const std::string mask_layout = choose_mask_layout(role, tensor->shape);
    attncheck_tensor view = make_view(*tensor, mask_layout);
    if (mask_layout[0] == 'b') view.rank = 4;
    const DtypeInfo* dtype = find_dtype_info(tensor->dtype);
    const bool is_float = dtype && dtype->is_float;
    if (is_float && (mask_layout != "bd" || role == "bias")) return view;
    std::vector<double> elements = tensor->list_elements();
    if (is_float &&
        !std::ranges::all_of(elements, [](double value) { return value == 0 || value == 1; }))
      return view;
    if (is_float && std::ranges::count(elements, 1) == 0) return view;
    for (double& element : elements) element = (element != 0) != (role == "key_padding_mask");
    view.data = store_elements(ATTNCHECK_BOOL, elements);
    view.dtype = ATTNCHECK_BOOL;
    return view;
  }

  void read_masks() {
    std::vector<attncheck_tensor> masks = {read_mask("mask"), read_mask("key_padding_mask"),
                                           read_mask("bias")};
    std::erase_if(masks, [](const attncheck_tensor& mask) { return !mask.data; });
    if (masks.size() > 2)
      throw InputError("it has three masks; combine two of them, or omit one as in --set bias=");
    if (masks.size() == 2 && masks[1].dtype == ATTNCHECK_BOOL) std::swap(masks[0], masks[1]);
    if (!masks.empty()) call.mask = masks[0];
    if (masks.size() == 2) bias = masks[1];
  }

  const SavedArguments& arguments_;
  const bool is_logical_;  // attncheck wrote the file, so its tensors have the suite's axes
  std::string kv_layout_;
  std::list<Array> storage_;
};

void restore_form(Problem& problem, const std::string& form) {
  Case& c = problem.c;
  apply_form_fields(c, form);
  // The file of a training step's forward pass has no dout.
  if (!c.backward) c = remove_backward_pass(c);
  update_case_from_mask(problem);
  if (!has_finite_fill(c)) return;
  const Array& dense = problem.mask.dense;
  for_each_row(dense.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Row values = dense.get_row(b, h, i);
    for (int64_t j = 0; j < values.size; ++j) {
      if (values[j] < get_mask_fill(c) / 2) values.set(j, kHidden);
    }
  });
}

Array convert_array(const Array& array, uint32_t dtype,
                    double (*convert_element)(double) = nullptr) {
  Array converted(dtype, array.get_shape());
  std::vector<double> elements(array.get_shape()[3]);
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    array.get_row(b, h, i).load(elements.data());
    if (convert_element) std::ranges::transform(elements, elements.begin(), convert_element);
    converted.get_row(b, h, i).store(elements.data());
  });
  return converted;
}

void add_mask(TensorFile& file, const Problem& problem) {
  const Case& c = problem.c;
  const Mask& mask = problem.mask;
  if (!mask.dense.empty()) {
    file.add_tensor("mask", c.bias != Bias::kNone
                                ? mask.dense
                                : convert_array(mask.dense, ATTNCHECK_BOOL, [](double bias) {
                                    return bias == kHidden ? 0.0 : 1.0;
                                  }));
  }
  const auto add_bounds = [&](const char* name, Span SequenceExtent::* axis, int64_t Span::* side,
                              int64_t pad_count) {
    std::vector<int32_t> bounds;
    bounds.reserve(mask.sequences.size());
    for (const SequenceExtent& extent : mask.sequences)
      bounds.push_back(static_cast<int32_t>(extent.*axis.*side));
    if (pad_count > 0) file.add_tensor(name, ATTNCHECK_I32, {c.batch}, bounds.data());
  };
  add_bounds("kv_begin", &SequenceExtent::keys, &Span::begin, c.pad_left);
  add_bounds("kv_end", &SequenceExtent::keys, &Span::end, c.pad_right);
  add_bounds("q_begin", &SequenceExtent::queries, &Span::begin, c.q_pad_left);
  add_bounds("q_end", &SequenceExtent::queries, &Span::end, c.q_pad_right);
  const auto add_vector = [&](const char* name, const auto& values,
                              const std::vector<int64_t>& shape) {
    if (!values.empty()) file.add_tensor(name, get_tensor_info(name).dtype, shape, values.data());
  };
  add_vector("kv_hole", mask.holes, {c.batch, c.kv_len});
  add_vector("q_document", mask.q_document, {c.batch, c.q_len});
  add_vector("kv_document", mask.kv_document, {c.batch, c.kv_len});
  add_vector("alibi_slopes", problem.slopes, {c.heads});
  add_vector("sinks", problem.sinks, {c.heads});
}

}  // namespace

SavedCall interpret_saved_call(TensorFile file, const SavedCallOptions& options,
                               const Conventions& conventions) {
  const SavedArguments arguments(std::move(file), options.overrides);
  const CallBuilder builder(arguments, options.preferred_layout);
  SavedCall saved{.layout = builder.layout,
                  .ignored_names = arguments.list_ignored_names(),
                  .states_causal = arguments.get_number("causal").has_value(),
                  .states_alignment = arguments.get_number("bottom_right").has_value(),
                  .had_dropout = arguments.get_number("dropout").value_or(0) > 0};
  try {
    saved.problem = make_problem_from_call(builder.call, builder.bias, conventions);
  } catch (const std::invalid_argument& error) {
    throw InputError(format_string("with the axes {}, {}", builder.layout, error.what()));
  }
  if (!saved.had_dropout) saved.output = make_output_from_call(builder.call, saved.problem);
  saved.output.precision = conventions.precision;
  Problem& problem = saved.problem;
  problem.c.grads = Gradients::kQkv;
  problem.c.out_dtype = to_dtype(builder.output_dtype);
  // Autograd converts dout to the output's dtype.
  if (problem.c.backward) problem.dout = convert_array(problem.dout, builder.output_dtype);
  for (const TensorInfo& info : kTensorTable) {
    const std::optional<Layout> layout =
        info.layout_field ? builder.find_recorded_layout(info) : std::nullopt;
    if (layout) saved.problem.c.*info.layout_field = *layout;
  }
  if (const std::string form = arguments.get_text("form"); !form.empty())
    restore_form(saved.problem, form);
  return saved;
}

TensorFile make_saved_call(const Problem& problem, const Output& output) {
  const Case& c = problem.c;
  TensorFile file;
  for (const TensorInfo& info : kTensorTable) {
    if (info.source) file.add_tensor(info.name, problem.*info.source);
    if (info.result && info.result != &Output::lse && info.result != &Output::weights)
      file.add_tensor(info.name, convert_array(output.*info.result, get_tensor_dtype(c, info)));
  }
  add_mask(file, problem);
  const PositionRules& rules = problem.mask.rules;
  file.add_call_metadata(c, {.scale = c.scale,
                             .bottom_right = rules.bottom_right,
                             .causal = rules.causal,
                             .prefix = rules.prefix,
                             .window_left = rules.window_left,
                             .window_right = rules.window_right,
                             .chunk = rules.chunk,
                             .softcap = c.softcap});
  return file;
}

}  // namespace attncheck
