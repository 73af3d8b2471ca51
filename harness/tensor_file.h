// A safetensors file: named tensors and string metadata.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/strings.h"
#include "spec/array.h"
#include "spec/case.h"

namespace attncheck {

struct SavedTensor {
  std::string dtype_name;  // as in the file, such as "BF16"
  uint32_t dtype = 0;      // a code from backend.h, or 0 if there is none for `dtype_name`
  std::vector<int64_t> shape;
  std::string bytes;

  // Also reads the integer dtypes that have no code. Throws InputError for any other.
  std::vector<double> list_elements() const;
};

struct TensorFile {
  std::map<std::string, SavedTensor> tensors;
  std::map<std::string, std::string> metadata;

  // A tensor without data is omitted.
  void add_tensor(const std::string& name, uint32_t dtype, const std::vector<int64_t>& shape,
                  const void* data);
  // Keeps the last `rank` axes.
  void add_tensor(const std::string& name, const Array& array, int rank = 4);
  template <class Value>
  void add_metadata(const std::string& name, const Value& value) {
    metadata[name] = format_string("{}", value);
  }
  // Adds the scalar arguments of `call`, and the fields of `c` that describe its form.
  void add_call_metadata(const Case& c, const attncheck_call& call);

  std::string serialize_file() const;
};

// Throws InputError if the file cannot be read, or is not a safetensors file.
TensorFile read_tensor_file(const std::string& path);

}  // namespace attncheck
