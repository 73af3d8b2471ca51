// Saves a problem as a safetensors file, and interprets a file of named tensors as a problem.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness/tensor_file.h"
#include "spec/conventions.h"
#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck {

struct SavedCallOptions {
  // NAME=VALUE: a scalar argument, a layout, or the file's name for a tensor.
  std::map<std::string, std::string> overrides;
  // The axes in which the target takes Q, such as "blhd". It is used if the shapes allow it.
  std::string preferred_layout;
};

struct SavedCall {
  Problem problem;
  Output output;       // the results that the file has; `out` may be empty
  std::string layout;  // of the file's q
  std::vector<std::string> ignored_names;
  bool states_causal = false;
  bool states_alignment = false;
  bool had_dropout = false;
};

// Throws InputError, with the names that were looked for if q, k or v is missing.
SavedCall interpret_saved_call(TensorFile file, const SavedCallOptions& options,
                               const Conventions& conventions);

// Returns the file from which interpret_saved_call() restores `problem`, and `output` if not empty.
TensorFile make_saved_call(const Problem& problem, const Output& output = {});

}  // namespace attncheck
