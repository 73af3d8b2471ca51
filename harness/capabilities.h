// The capabilities that a backend declares in its descriptor.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "attncheck/backend.h"
#include "harness/target_type.h"
#include "spec/constraint.h"
#include "spec/conventions.h"

namespace attncheck {

// How an adapter calls a Python kernel, such as layout=blhd.
using Interface = std::map<std::string, std::string>;
// The key of the constraint that an adapter inferred from the kernel's assertions.
inline constexpr const char* kInferredLimitsKey = "limits";

// A copy of the descriptor's fields that can be serialized between processes.
struct BackendDescription {
  std::string version;
  std::string takes;
  std::string supports;
  std::string declares;
  std::string variants;
  std::string unavailable;
  std::string catalog;
  double effort = 1;
  double timeout = 0;
  bool runnable = false;
  TargetType target_type = TargetType::kKernel;
  std::string unpassed_parameters;
  uint32_t copies = 0;  // ATTNCHECK_COPIES_INPUTS and ATTNCHECK_COPIES_OUTPUT
  Interface interface;
  int64_t local_span = 0;  // of a model: the largest window or chunk of its layers, or 0
};

// What a backend must do, stated by its user. It replaces the backend's own statement.
struct Contract {
  std::string takes;
  std::string supports;
  std::string declares;
  Interface interface;

  BackendDescription override_description(BackendDescription description) const;
};

// Throws InputError for a descriptor of another ABI version.
BackendDescription read_description(const attncheck_backend& backend);

// The calls that a property may derive from its case.
struct CallLimits {
  const Constraint& supported;
  const Constraint& allowed;
};

struct BackendCapabilities {
  // `declarations` come from the user, and override the backend's. Throws InputError.
  explicit BackendCapabilities(BackendDescription description,
                               const std::string& declarations = "");

  BackendDescription description;
  Conventions conventions;
  std::vector<std::string> variants;
  std::vector<std::string> unsupported_arguments;  // argument names absent from `takes`
  Constraint supported;                            // the well-formed cases that the backend accepts
  Constraint distinct;  // excludes cases with options that the backend ignores
};

}  // namespace attncheck
