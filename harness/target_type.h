// The types of test target. Each has its own properties and its own interpretation of a Case.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "attncheck/model.h"
#include "spec/constraint.h"

namespace attncheck {

enum class TargetType : uint8_t { kKernel, kMaskBuilder, kModel };

// "kernel", "mask builder" or "model"
const char* get_target_type_name(TargetType target_type);

// Returns the constraint on cases for a mask builder or model with `takes`. Throws InputError.
Constraint make_target_constraint(TargetType target_type, const std::string& takes,
                                  int64_t local_span);

// Returns the layers of `model`. A descriptor from an older header has none.
std::span<const attncheck_layer> get_model_layers(const attncheck_model& model);
// Returns the largest window or chunk of those layers, or 0.
int64_t get_local_span(const attncheck_model& model);

// Returns a human-readable description of `c` for `target_type`.
std::string describe_case(const Case& c, TargetType target_type);

bool has_word(const std::string& words, std::string_view word);

}  // namespace attncheck
