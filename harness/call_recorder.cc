#include "harness/call_recorder.h"

#include <nlohmann/json.hpp>

#include "attncheck/kernel.h"
#include "base/files.h"
#include "base/strings.h"
#include "harness/tensor_file.h"
#include "oracles/gradient_oracle.h"
#include "oracles/oracle.h"
#include "spec/encoded_inputs.h"
#include "spec/fields.h"
#include "spec/tensor_table.h"

namespace attncheck {
namespace {

// Of the recorded tensors, only spec_mask grows with q_len * kv_len.
constexpr int64_t kMaxMaskElements = 1 << 24;

// One property deliberately passes inconsistent shapes. Such a call has no expected output.
bool is_consistent(const attncheck_call& call) {
  try {
    require_consistent(call);
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

Array make_spec_mask(const Case& c, const Mask& mask) {
  if (c.batch * c.heads * c.q_len * c.kv_len > kMaxMaskElements) return {};
  Array bias(ATTNCHECK_F64, {c.batch, c.heads, c.q_len, c.kv_len});
  for_each_row(bias.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    mask.write_bias(b, h, i, {0, c.kv_len}, static_cast<double*>(bias.get_row(b, h, i).data));
  });
  return bias;
}

void add_mask_tensor(TensorFile& file, const char* name, const attncheck_tensor& mask) {
  if (!mask.data) return;
  const Array copy(mask.dtype, {mask.shape[0], mask.shape[1], mask.shape[2], mask.shape[3]});
  for_each_row(copy.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Row from = row(mask, b, h, i);
    for (int64_t j = 0; j < from.size; ++j) copy.get_row(b, h, i).set(j, from[j]);
  });
  file.add_tensor(name, copy, mask.rank);
}

// Inputs are saved in the logical shapes of `problem`, without page tables or appended rows. A
// replay derives those again from the case's form.
void add_input(TensorFile& file, const Problem& problem, const attncheck_call& call,
               const TensorInfo& info) {
  if (info.index_space == IndexSpace::kPages || info.aliases) return;
  if (info.is_array) {
    std::vector<int64_t> shape;
    for (const TensorAxis axis : info.shape) shape.push_back(get_axis_size(problem.c, axis));
    file.add_tensor(info.name, info.dtype, shape, get_tensor_data(call, info));
  } else if (!info.source) {
    add_mask_tensor(file, info.name, get_tensor(call, info));
  } else if (info.source == &Problem::k) {
    file.add_tensor(info.name, make_stored_keys(problem));
  } else if (get_tensor_data(call, info)) {
    file.add_tensor(info.name, problem.*info.source);
  }
}

void add_inputs(TensorFile& file, const Problem& problem, const attncheck_call& call) {
  const Case& c = problem.c;
  for (const TensorInfo& info : kTensorTable) {
    if (info.role == TensorRole::kInput || info.role == TensorRole::kOutputGradient)
      add_input(file, problem, call, info);
  }
  if (is_consistent(call)) file.add_tensor("spec_mask", make_spec_mask(c, problem.mask));

  file.add_call_metadata(c, call);
  for (const char* name : {"k_format", "v_format", "latent", "q_block", "kv_block", "rotary"}) {
    const Field& f = get_field(name);
    if (f.get_value(c) != 0) file.add_metadata(name, f.format_value(f.get_value(c)));
  }
  if (call.dropout > 0) {
    file.add_metadata("dropout", call.dropout);
    file.add_metadata("dropout_seed", call.dropout_seed);
    file.add_metadata("dropout_call", call.dropout_call);
  }
  if (!problem.keep.empty()) file.add_tensor("dropout_keep", problem.keep);
  for (const TensorInfo& info : kTensorTable) {
    if (!info.layout_field || !get_tensor_data(call, info)) continue;
    file.add_metadata(format_string("{}_strides", info.name),
                      nlohmann::json(get_tensor(call, info).stride).dump());
  }
}

// Copies an output into the padded shape, even if the call was packed.
Array copy_output(const Case& c, const attncheck_call& call, const TensorInfo& info,
                  uint32_t dtype) {
  if (!get_tensor_data(call, info)) return {};
  Array values(dtype, get_logical_shape(c, info));
  std::vector<double> elements(values.get_shape()[3]);
  for_each_row(values.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const std::optional<Row> stored = find_stored_row(call, info, b, h, i);
    if (!stored) return;
    stored->load(elements.data());
    values.get_row(b, h, i).store(elements.data());
  });
  return values;
}

void add_expected_gradients(TensorFile& file, const Problem& problem, const attncheck_call& call,
                            uint32_t precision) {
  const GradientReference exact = compute_gradient_reference(
      problem, copy_output(problem.c, call, get_tensor_info("out"), ATTNCHECK_F64), precision);
  for (const TensorInfo& info : kTensorTable) {
    if (info.role != TensorRole::kInputGradient) continue;
    file.add_tensor(format_string("expected_{}", info.name), exact.value.*info.result);
    file.add_tensor(format_string("{}_bound", info.name), exact.bound.*info.result);
  }
}

void add_outputs(TensorFile& file, const Problem& problem, const attncheck_call& call,
                 uint32_t precision) {
  for (const TensorInfo& info : kTensorTable) {
    if (info.result)
      file.add_tensor(info.name, copy_output(problem.c, call, info, get_tensor(call, info).dtype));
  }
  // The expected values depend on which weights the backend dropped.
  if (call.dropout > 0 && problem.keep.empty()) return;
  if (call.is_backward) add_expected_gradients(file, problem, call, precision);
  if (!is_consistent(call)) return;
  const Reference exact = compute_reference(problem, precision);
  file.add_tensor("expected", exact.out);
  file.add_tensor("bound", exact.bound);
  if (call.lse.data) file.add_tensor("expected_lse", exact.lse);
}

}  // namespace

void record_calls(Backend& backend, const std::string& output_directory) {
  backend.on_arguments = [output_directory, calls = 0](
                             const Problem& problem, const attncheck_call& call,
                             std::optional<int32_t> status, uint32_t precision) mutable {
    if (!status) ++calls;
    TensorFile file;
    add_inputs(file, problem, call);
    if (status == ATTNCHECK_OK) add_outputs(file, problem, call, precision);
    write_file(format_string("{}/call-{:03}.safetensors", output_directory, calls),
               file.serialize_file());
  };
}

}  // namespace attncheck
