// Finds the arguments of an attention call in a file, under the names that libraries give them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/tensor_file.h"

namespace attncheck {

// A role is the name of a member of attncheck_call, or one of the few others in saved_names.cc.
class SavedArguments {
 public:
  // Throws InputError for an override of an unknown role, or if a role is ambiguous.
  SavedArguments(TensorFile file, const std::map<std::string, std::string>& overrides);

  // Returns null if the file has no such tensor.
  const SavedTensor* find_tensor(const std::string& role) const;
  // Throws InputError, with the names that were looked for and those of the file.
  const SavedTensor& get_required_tensor(const std::string& role) const;
  // Returns the name that the file gives to `role`.
  const std::string& get_name(const std::string& role) const { return names_.at(role); }
  // Returns a metadata string or an override, or "".
  std::string get_text(const std::string& role) const;
  // Returns the elements of a tensor, or the numbers and booleans in a string. Throws InputError.
  std::vector<double> get_numbers(const std::string& role) const;
  std::optional<double> get_number(const std::string& role) const;

  // The names that have no role, apart from attncheck's own annotations.
  std::vector<std::string> list_ignored_names() const;

  const TensorFile& get_file() const { return file_; }

 private:
  TensorFile file_;
  std::map<std::string, std::string> names_;  // by role
};

}  // namespace attncheck
