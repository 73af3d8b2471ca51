#include "harness/tensor_file.h"

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "harness/call_form.h"
#include "spec/fields.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors are little-endian");

template <class Integer>
std::vector<double> decode_integers(const std::string& bytes) {
  std::vector<Integer> integers(bytes.size() / sizeof(Integer));
  std::memcpy(integers.data(), bytes.data(), bytes.size());
  return {integers.begin(), integers.end()};
}

struct IntegerDtype {
  int64_t byte_count;
  std::vector<double> (*decode_elements)(const std::string&);
};

// Lengths and masks are often stored in these dtypes, which no backend receives.
const IntegerDtype* find_integer_dtype(const std::string& name) {
  static const std::map<std::string, IntegerDtype> dtypes = {
      {"I64", {8, decode_integers<int64_t>}},  {"U64", {8, decode_integers<uint64_t>}},
      {"U32", {4, decode_integers<uint32_t>}}, {"I16", {2, decode_integers<int16_t>}},
      {"U16", {2, decode_integers<uint16_t>}}, {"I8", {1, decode_integers<int8_t>}},
      {"U8", {1, decode_integers<uint8_t>}}};
  const auto found = dtypes.find(name);
  return found == dtypes.end() ? nullptr : &found->second;
}

SavedTensor parse_tensor(const std::string& name, const nlohmann::json& entry,
                         std::string_view data) {
  SavedTensor tensor{.dtype_name = entry.at("dtype"), .shape = entry.at("shape")};
  const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
  if (begin > end || end > data.size())
    throw InputError(format_string("it is truncated: the data of {} lies outside the file", name));
  tensor.bytes = data.substr(begin, end - begin);
  for (const DtypeInfo& info : kDtypeTable) {
    if (tensor.dtype_name == info.safetensors_name) tensor.dtype = info.code;
  }
  const IntegerDtype* integer_dtype = find_integer_dtype(tensor.dtype_name);
  // A double cannot overflow, and is exact for every size that the file can hold.
  auto byte_count =
      static_cast<double>(integer_dtype ? integer_dtype->byte_count : element_bytes(tensor.dtype));
  const bool is_known_dtype = byte_count > 0;
  for (const int64_t size : tensor.shape) byte_count *= size < 0 ? NAN : static_cast<double>(size);
  if (is_known_dtype && byte_count != static_cast<double>(tensor.bytes.size()))
    throw InputError(format_string("the shape of {} does not match the size of its data", name));
  return tensor;
}

}  // namespace

std::vector<double> SavedTensor::list_elements() const {
  if (const IntegerDtype* integer_dtype = find_integer_dtype(dtype_name))
    return integer_dtype->decode_elements(bytes);
  if (dtype == 0) throw InputError(format_string("the dtype {} is unsupported", dtype_name));
  std::vector<double> elements(bytes.size() / element_bytes(dtype));
  Row{const_cast<char*>(bytes.data()), dtype, std::ssize(elements), 1}.load(elements.data());
  return elements;
}

void TensorFile::add_tensor(const std::string& name, uint32_t dtype,
                            const std::vector<int64_t>& shape, const void* data) {
  if (!data) return;
  size_t byte_count = element_bytes(dtype);
  for (const int64_t size : shape) byte_count *= size;
  tensors[name] = {get_dtype_info(dtype).safetensors_name,
                   dtype,
                   shape,
                   {static_cast<const char*>(data), byte_count}};
}

void TensorFile::add_tensor(const std::string& name, const Array& array, int rank) {
  if (array.empty()) return;
  add_tensor(name, array.get_dtype(), {array.get_shape().end() - rank, array.get_shape().end()},
             array.get_bytes().data());
}

void TensorFile::add_call_metadata(const Case& c, const attncheck_call& call) {
  add_metadata("case", describe_case(c));
  add_metadata("form", format_form_fields(c));
  add_metadata("scale", call.scale);
  add_metadata("softcap", call.softcap);
  add_metadata("causal", call.causal);
  add_metadata("bottom_right", call.bottom_right);
  add_metadata("prefix", call.prefix);
  add_metadata("window_left", call.window_left);
  add_metadata("window_right", call.window_right);
  add_metadata("chunk", call.chunk);
}

std::string TensorFile::serialize_file() const {
  nlohmann::json entries = nlohmann::json::object();
  if (!metadata.empty()) entries["__metadata__"] = metadata;
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    entries[name] = {{"dtype", tensor.dtype_name},
                     {"shape", tensor.shape},
                     {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  std::string header = entries.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t header_size = header.size();
  std::string contents =
      std::string(reinterpret_cast<const char*>(&header_size), sizeof header_size) + header;
  contents.reserve(contents.size() + offset);
  for (const auto& entry : tensors) contents += entry.second.bytes;
  return contents;
}

TensorFile read_tensor_file(const std::string& path) {
  const std::string contents = read_file(path, static_cast<size_t>(kMemoryLimit));
  uint64_t header_size = 0;
  contents.copy(reinterpret_cast<char*>(&header_size), sizeof header_size);
  if (contents.size() < sizeof header_size || header_size > contents.size() - sizeof header_size)
    throw InputError("it is not a safetensors file, or is truncated");
  const std::string_view body = std::string_view(contents).substr(sizeof header_size);
  TensorFile file;
  try {
    const nlohmann::json header = nlohmann::json::parse(body.substr(0, header_size));
    for (const auto& [name, entry] : header.get_ref<const nlohmann::json::object_t&>()) {
      if (name != "__metadata__") {
        file.tensors[name] = parse_tensor(name, entry, body.substr(header_size));
      } else if (!entry.is_null()) {
        file.metadata = entry;
      }
    }
  } catch (const nlohmann::json::exception& error) {
    throw InputError(format_string("its safetensors header is invalid: {}", error.what()));
  }
  return file;
}

}  // namespace attncheck
