// The dtype table and the tensor table as JSON, so that the Python package keeps no copy of them.
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "spec/fields.h"
#include "spec/tensor_table.h"

namespace attncheck {
namespace {

using Json = nlohmann::json;

const char* get_axis_name(TensorAxis axis) {
  switch (axis) {
    case TensorAxis::kOne:
      return "1";
    case TensorAxis::kBatch:
      return "batch";
    case TensorAxis::kBatchPlusOne:
      return "batch+1";
    case TensorAxis::kHeads:
      return "heads";
    case TensorAxis::kKvHeads:
      return "kv_heads";
    case TensorAxis::kQLen:
      return "q_len";
    case TensorAxis::kKvLen:
      return "kv_len";
    case TensorAxis::kHeadDim:
      return "head_dim";
    case TensorAxis::kVDim:
      return "v_dim";
    case TensorAxis::kPagesPerSequence:
      return "pages_per_sequence";
    case TensorAxis::kDescaleColumns:
      return "descale_columns";
    case TensorAxis::kTopK:
      return "top_k";
    case TensorAxis::kQBlocks:
      return "q_blocks";
    case TensorAxis::kKvBlocks:
      return "kv_blocks";
    case TensorAxis::kRotaryRows:
      return "rotary_rows";
    case TensorAxis::kRotaryPairs:
      return "rotary_pairs";
  }
  throw std::invalid_argument("unknown tensor axis");
}

const char* get_index_space_name(IndexSpace index_space) {
  switch (index_space) {
    case IndexSpace::kPlain:
      return "plain";
    case IndexSpace::kQueryRows:
      return "query_rows";
    case IndexSpace::kKeySlots:
      return "key_slots";
    case IndexSpace::kNewKeySlots:
      return "new_key_slots";
    case IndexSpace::kScoreGrid:
      return "score_grid";
    case IndexSpace::kPages:
      return "pages";
    case IndexSpace::kDescales:
      return "descales";
    case IndexSpace::kSparsePattern:
      return "sparse_pattern";
  }
  throw std::invalid_argument("unknown index space");
}

// A Field has no member pointer, so the field of `member` is the one that changes with it.
template <class Enum>
Json find_field_name(Enum Case::* member) {
  if (!member) return nullptr;
  Case changed;
  changed.*member = static_cast<Enum>(1);
  for (const Field& f : get_fields()) {
    if (f.is_stored() && f.get_value(changed) != f.get_value(Case{})) return f.name;
  }
  throw std::invalid_argument("a member of Case in the tensor table is not a stored field");
}

Json describe_dtype(const DtypeInfo& info) {
  return {{"name", info.name},
          {"code", info.code},
          {"aliases", split_string(info.aliases)},
          {"safetensors_name", info.safetensors_name},
          {"array_library_name", info.array_library_name},
          {"bit_count", info.bit_count},
          {"is_float", info.is_float},
          {"has_nan", info.has_nan},
          {"has_infinity", info.has_infinity},
          {"roundoff", info.roundoff},
          {"underflow", info.underflow},
          {"largest", info.largest}};
}

Json describe_tensor(const TensorInfo& info) {
  constexpr const char* kRoleNames[] = {"input", "output", "saved_state", "output_gradient",
                                        "input_gradient"};
  Json shape = Json::array();
  for (const TensorAxis axis : info.shape) shape.push_back(get_axis_name(axis));
  return {{"name", info.name},
          {"id", info.id},
          {"offset", info.offset},
          {"is_array", info.is_array},
          {"role", kRoleNames[static_cast<int>(info.role)]},
          {"shape", shape},
          {"index_space", get_index_space_name(info.index_space)},
          {"dtype", info.dtype != 0 ? Json(get_dtype_info(info.dtype).name) : Json()},
          {"dtype_field", find_field_name(info.dtype_field)},
          {"layout_field", find_field_name(info.layout_field)},
          {"format_field", find_field_name(info.format_field)},
          {"takes", split_string(info.takes)},
          {"aliases", info.aliases ? Json(info.aliases) : Json()},
          {"gradient_of", info.gradient_of ? Json(info.gradient_of) : Json()},
          {"gradient_bit", info.gradient_bit}};
}

std::string describe_tables() {
  Json tables;
  for (const DtypeInfo& info : kDtypeTable) tables["dtypes"].push_back(describe_dtype(info));
  for (const TensorInfo& info : kTensorTable) {
    const bool is_serving_input = info.id >= get_tensor_info("q_descale").id;
    const char* forward_list = is_serving_input ? "serving_tensors" : "tensors";
    tables[is_forward_role(info.role) ? forward_list : "backward_tensors"].push_back(
        describe_tensor(info));
  }
  return tables.dump();
}

}  // namespace
}  // namespace attncheck

// Returns a JSON object with the lists "dtypes", "tensors", "backward_tensors" and
// "serving_tensors". The string is valid until the library is unloaded.
extern "C" __attribute__((visibility("default"))) const char* attncheck_describe_tables() {
  static const std::string description = attncheck::describe_tables();
  return description.c_str();
}
